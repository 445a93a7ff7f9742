"""DeepSeek-V4: compressed KV, hyper-connections, and first blocks that route by the token's id."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Architecture, CausalLM, Module, Mtp, Stored, Stream, TokenIds, WeightMap
from archzoo.layers import Activation, Embedding, Experts, GatedMLP, Head, RMSNorm, Router, Routing
from archzoo_deepseek import examples
from archzoo_deepseek.hyper import HyperRead, HyperWrite, connect
from archzoo_deepseek.v4_attention import DeepseekV4Attention
from archzoo_deepseek.v4_config import SLIDING, DeepseekV4Config
from archzoo_deepseek.wide_mtp import WideMtp


class DeepseekV4Router(Router):
    """Chooses from a table of tokens, or by score plus a bias. The scores alone mix."""

    keep_fp32 = ("selection_bias",)

    def __init__(self, c: DeepseekV4Config, by_token: bool) -> None:
        super().__init__(c.hidden_size, c.n_routed_experts, c.num_experts_per_tok)
        self.sigmoid, self.scale = c.scoring_func == "sigmoid", c.routed_scaling_factor
        self.token_ids = TokenIds() if by_token else None
        if by_token:
            self.table = nn.Parameter(torch.empty(c.vocab_size, self.top_k))
            self.integers = {"table": range(c.n_routed_experts)}
        else:
            self.selection_bias = nn.Parameter(torch.empty(c.n_routed_experts))

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        scores = logits.sigmoid() if self.sigmoid else F.softplus(logits).sqrt()
        if self.token_ids is None:
            ids = (scores + self.selection_bias).topk(self.top_k).indices
            weights = scores.gather(1, ids)
        else:  # a table may name an expert twice, but a row's experts must be distinct
            listed = self.table[self.token_ids(x).tensor()]
            summed = torch.zeros_like(scores).scatter_add_(1, listed, scores.gather(1, listed))
            weights, ids = summed.topk(self.top_k)
        return Routing(ids, weights * self.scale / (weights.sum(1, keepdim=True) + 1e-20))


class DeepseekV4Block(Module):
    def __init__(self, c: DeepseekV4Config, i: int) -> None:
        super().__init__()
        d, width = c.hidden_size, c.moe_intermediate_size
        act = Activation(c.hidden_act, limit=c.swiglu_limit)
        rule = d, c.hc_mult, c.rms_norm_eps, c.hc_eps, c.hc_sinkhorn_iters
        self.attn_read, self.mlp_read, self.write = HyperRead(*rule), HyperRead(*rule), HyperWrite()
        self.attn_norm = RMSNorm(d, c.rms_norm_eps)
        self.attn = DeepseekV4Attention(c, i)
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        self.mlp = Experts(d, width, DeepseekV4Router(c, c.routes_by_token(i)), act=act)
        self.shared = GatedMLP(d, width, act=act, bias=c.mlp_bias)

    def forward(self, h: Stream) -> Stream:
        h = connect(h, self.attn_read, self.write, lambda x: self.attn(self.attn_norm(x)))
        return connect(h, self.mlp_read, self.write, self.feed_forward)

    def feed_forward(self, h: Stream) -> Stream:
        x = self.mlp_norm(h)
        return self.mlp(x) + self.shared(x)


class DeepseekV4ForCausalLM(CausalLM):
    def __init__(self, c: DeepseekV4Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            streams=c.hc_mult,
            blocks=[DeepseekV4Block(c, i) for i in range(c.num_hidden_layers)],
            leave=HyperRead(c.hidden_size, c.hc_mult, c.rms_norm_eps, c.hc_eps),
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


class EachStream(Module):
    def __init__(self, c: DeepseekV4Config) -> None:
        super().__init__()
        self.norm, self.hidden = RMSNorm(c.hidden_size, c.rms_norm_eps), c.hidden_size

    def forward(self, h: Stream) -> Stream:
        return h.like(self.norm(h.like(h.tensor().view(-1, self.hidden))).tensor().view(h.shape))


class OneStream(Module):
    def __init__(self, c: DeepseekV4Config) -> None:
        super().__init__()
        self.read = HyperRead(c.hidden_size, c.hc_mult, c.rms_norm_eps, c.hc_eps)
        self.norm = RMSNorm(c.hidden_size, c.rms_norm_eps)

    def forward(self, h: Stream) -> Stream:
        return self.norm(self.read(h))


class DeepseekV4Mtp(WideMtp):
    def __init__(self, c: DeepseekV4Config) -> None:
        own = c.model_copy(update={"layer_types": [SLIDING], "mlp_layer_types": ["moe"]})
        super().__init__(
            vocab=c.vocab_size,
            hidden=c.hidden_size,
            streams=c.hc_mult,
            block=DeepseekV4Block(own, 0),
            embed_norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            state_norm=EachStream(c),
            norm=OneStream(c),
        )


def _compressor(ours: str, published: str, held: str) -> dict[str, list[str]]:
    return {
        ours + ".{kv,gate}": [published + ".w{}", held + ".{}_proj"],
        ours + ".pool.bias": [published + ".ape", held + ".position_bias"],
        ours + ".rotate.norm": [published + ".norm", held + ".kv_norm"],
    }


def weights(c: DeepseekV4Config) -> WeightMap:
    """Each entry has the published name, and then the one that transformers holds."""
    groups = "{" + ",".join(map(str, range(c.o_groups))) + "}" if c.o_groups > 1 else "0"
    gate_up, down = (Stored(f"mlp.experts.{name}_proj", weight="") for name in ("gate_up", "down"))
    indexer = "self_attn.compressor.indexer"
    return WeightMap(
        {
            "embed": ["model.embed_tokens", "embed"],
            "leave.{fn,base,scale}": ["model.hc_head.hc_{}", "hc_head_{}"],
            "norm": "model.norm",
            "head": ["head", "lm_head"],
        },
        blocks="model.layers.{i}",
        block={
            "attn_read.{fn,base,scale}": ["hc_attn_{}", "attn_hc.{}"],
            "mlp_read.{fn,base,scale}": ["hc_ffn_{}", "ffn_hc.{}"],
            "{attn,mlp}_norm": ["{attn,ffn}_norm", "{input,post_attention}_layernorm"],
            "attn.{q_a,q_b,kv,o_b}": ["attn.w{}", "self_attn.{}_proj"],
            f"attn.o_a.{groups}": ["attn.wo_a", "self_attn.o_a_proj"],
            "attn.q_norm": ["attn.q_norm", "self_attn.q_a_norm"],
            "attn.rotate_kv.norm": ["attn.norm", "attn.kv_norm", "self_attn.kv_norm"],
            "attn.attend.sinks": ["attn.attn_sink", "self_attn.sinks"],
            **_compressor("attn.compressor", "attn.compressor", "self_attn.compressor"),
            **_compressor("attn.indexer.compressor", "attn.indexer.compressor", indexer),
            "attn.indexer.q": ["attn.indexer.wq_b", f"{indexer}.q_b_proj"],
            "attn.indexer.weights": ["attn.indexer.weights_proj", f"{indexer}.scorer.weights_proj"],
            "mlp.router.weight": ["ffn.gate.weight", "mlp.gate.weight"],
            "mlp.router.selection_bias": ["ffn.gate.bias", "mlp.gate.e_score_correction_bias"],
            "mlp.router.table": ["ffn.gate.tid2eid", "mlp.gate.tid2eid"],
            "mlp.{gate,up}": ["ffn.experts.{e}.w{1,3}", gate_up],
            "mlp.down": ["ffn.experts.{e}.w2", down],
            "shared.{gate,up,down}": ["ffn.shared_experts.w{1,3,2}", "mlp.shared_experts.{}_proj"],
        },
        ignore=["mtp.*", "model.mtp.*"],
    )


def mtp_weights(c: DeepseekV4Config) -> WeightMap:
    names = {
        "{embed_norm,state_norm.norm,norm.norm}": "mtp.0.{enorm,hnorm,norm}",
        "{embed,state}_proj": "mtp.0.{e,h}_proj",
        "norm.read.{fn,base,scale}": "mtp.0.hc_head_{}",
    }
    copies = ["mtp.0.emb*", "mtp.0.head.*"]
    return WeightMap(names, blocks="mtp.{i}", block=weights(c).block, ignore=copies)


DEEPSEEK_V4 = Architecture(
    entry_class=DeepseekV4ForCausalLM,
    config=DeepseekV4Config,
    weights=weights,
    model_type="deepseek_v4",
    examples=examples.DEEPSEEK_V4,
    mtp=Mtp(
        entry_class=DeepseekV4Mtp,
        weights=mtp_weights,
        reference="archzoo_deepseek.mtp_references:deepseek_v4",
    ),
)
