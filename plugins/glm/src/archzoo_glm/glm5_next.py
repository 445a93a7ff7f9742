"""GLM-5-Next's language model: KDA, and MLA over chosen blocks of keys, on several streams."""

from itertools import pairwise
from typing import Any, Literal

from pydantic import Field, NegativeFloat, PositiveFloat, PositiveInt

from archzoo import (
    Architecture,
    ByLayer,
    Carry,
    CausalLM,
    Module,
    Stream,
    Unsupported,
    WeightMap,
    key,
)
from archzoo.layers import (
    Activation,
    ColumnLinear,
    Embedding,
    GatedMLP,
    Head,
    LatentAttention,
    LayerNorm,
    RMSNorm,
    TokenCache,
)
from archzoo_deepseek.compressed import Pool
from archzoo_deepseek.decoder import DeepseekMoeBlock, weight_map
from archzoo_deepseek.hyper import HyperRead, HyperWrite, connect
from archzoo_deepseek.indexer import LightningIndexer
from archzoo_glm import examples
from archzoo_glm.glm_moe_dsa import GlmMoeDsaConfig, Reuse
from archzoo_kimi.kda import KDA

Kind = Literal["linear_attention", "indexed_attention", "full_attention"]


class Glm5NextConfig(GlmMoeDsaConfig):
    section = "text_config"

    hidden_size: int = 4096
    num_hidden_layers: int = 45
    layer_types: ByLayer[Kind] = None  # type: ignore[assignment]
    n_routed_experts: int = key(288, "num_local_experts")
    hidden_act: Literal["silu", "swish"] = "silu"
    swiglu_limit: PositiveFloat = 10.0
    q_lora_rank: int = 1536
    qk_nope_head_dim: PositiveInt = 256
    qk_rope_head_dim: Literal[0] = 0
    index_kpool: PositiveInt = 16
    index_kpool_always_select_tail: Literal[True] = True
    linear_num_heads: int = key(64, "linear_attn_config.num_heads")
    linear_head_dim: int = key(128, "linear_attn_config.head_dim")
    linear_conv_kernel_dim: int = key(4, "linear_attn_config.short_conv_kernel_size")
    linear_lower_bound: NegativeFloat | None = key(-5.0, "linear_attn_config.gate_lower_bound")
    linear_attn_config: dict[str, object] | None = None
    hc_mult: int = Field(4, ge=1, le=8)
    hc_eps: float = 1e-6
    hc_sinkhorn_iters: PositiveInt = 20
    max_position_embeddings: int = 1048576

    def is_linear(self, i: int) -> bool:
        return i % 4 != 3 if self.layer_types is None else self.layer_types[i] == "linear_attention"

    def attention(self, i: int) -> Module:
        if self.is_linear(i):
            table = self.linear_attn_config
            safe = table is not None and table.get("safe_gate", True)
            return KDA(
                self.hidden_size,
                self.linear_num_heads,
                head_dim=self.linear_head_dim,
                taps=self.linear_conv_kernel_dim,
                act=self.hidden_act,
                eps=self.rms_norm_eps,
                rank=self.linear_head_dim,
                lower_bound=self.linear_lower_bound or (-5.0 if safe else None),
            )
        return LatentAttention(
            self.hidden_size,
            self.num_attention_heads,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            rotary_dim=0,
            value_dim=self.v_head_dim,
            rotary=None,
            eps=self.rms_norm_eps,
            bias=self.attention_bias,
            indexer=Reuse() if self.reuses(i) else PooledIndexer(self),
        )

    def activations(self, i: int) -> tuple[Activation, Activation]:
        limited = Activation(self.hidden_act, limit=self.swiglu_limit)
        return limited, limited


class PooledIndexer(Module):
    """A block's key is the mean of its tokens' keys, under a softmax of their gates."""

    def __init__(self, c: Glm5NextConfig) -> None:
        super().__init__()
        heads, size, block = c.index_n_heads, c.index_head_dim, c.index_kpool
        if c.index_topk % block:
            raise Unsupported(f"index_topk={c.index_topk} is no multiple of index_kpool={block}")
        self.q = ColumnLinear(c.q_lora_rank, heads * size)
        self.inputs = ColumnLinear(c.hidden_size, {"k": size, "gate": size, "weights": heads})
        self.k_norm, self.pool = LayerNorm(size, 1e-6), Pool(size, block, overlap=False)
        self.keys = TokenCache(size, every=block)
        self.choose = LightningIndexer(c.index_topk // block, heads, size, block=block)
        self.chosen: Carry | None = None

    def forward(self, x: Stream, latent: Stream) -> Stream:
        k, gate, weights = self.inputs(x).split(*self.inputs.parts.values())
        keys = self.keys(self.pool(self.k_norm(k).concat(gate)))
        chosen = self.choose(self.q(latent), keys, weights)
        if self.chosen is not None:
            self.chosen.put(chosen)
        return chosen


class Glm5NextBlock(DeepseekMoeBlock):
    def __init__(self, c: Glm5NextConfig, i: int) -> None:
        super().__init__(c, i)
        if not self.sparse:
            self.dense = GatedMLP(c.hidden_size, c.intermediate_size, act=c.activations(i)[0])
        rule = c.hidden_size, c.hc_mult, c.rms_norm_eps, c.hc_eps, c.hc_sinkhorn_iters
        self.attn_read, self.mlp_read, self.write = HyperRead(*rule), HyperRead(*rule), HyperWrite()

    def forward(self, h: Stream) -> Stream:
        h = connect(h, self.attn_read, self.write, lambda x: self.attn(self.attn_norm(x)))
        return connect(h, self.mlp_read, self.write, self.mlp_output)

    def mlp_output(self, x: Stream) -> Stream:
        first, *others = self.feed_forward(self.mlp_norm(x))
        return sum(others, first)


class MeanOfStreams(Module):
    def __init__(self, streams: int) -> None:
        super().__init__()
        self.streams = streams

    def forward(self, h: Stream) -> Stream:
        return h.like(h.tensor().unflatten(1, (self.streams, -1)).mean(1))


class Glm5NextForCausalLM(CausalLM):
    def __init__(self, c: Glm5NextConfig) -> None:
        blocks: list[Any] = [Glm5NextBlock(c, i) for i in range(c.num_hidden_layers)]
        for i, (before, block) in enumerate(pairwise(blocks), 1):
            if c.reuses(i) and not c.is_linear(i):
                if c.reuses(i - 1) or c.is_linear(i - 1):
                    raise Unsupported(
                        f"by indexer_types or index_topk_freq, block {i} reuses a choice of keys, "
                        "but the block before it makes none"
                    )
                source = before.attn.indexer
                block.attn.indexer.chosen = source.chosen = source.choose.carry()
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            streams=c.hc_mult,
            blocks=blocks,
            leave=MeanOfStreams(c.hc_mult),
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: Glm5NextConfig) -> WeightMap:
    """Each list has the published name, and then the one that transformers holds."""
    attn, pool = ("self_attn", "self_attn.forget_gate"), "self_attn.indexer.index_kpool_compress"
    own = {
        "attn_read.{fn,base,scale}": ["hc_attn_{}", "attn_hc.{}"],
        "mlp_read.{fn,base,scale}": ["hc_ffn_{}", "ffn_hc.{}"],
        "attn.{q,k,v,b,g_a,q_a,q_b,kv_b,o}": "self_attn.{}_proj",
        "attn.kv_a": "self_attn.kv_a_proj_with_mqa",
        "attn.{q,kv}_norm": "self_attn.{}_a_layernorm",
        "attn.{q,k,v}_conv": ["self_attn.{}_conv1d", "self_attn.conv1d"],
        "attn.{f_a,f}": [at + ".{f_a,f_b}_proj" for at in attn],
        "attn.g": "self_attn.g_b_proj",
        "attn.rule.{A_log,dt_bias}": [at + ".{}" for at in attn],
        "attn.rule.gain": "self_attn.o_norm.weight",
        "attn.indexer.{q,k,weights,k_norm}": "self_attn.indexer.{wq_b,wk,weights_proj,k_norm}",
        "attn.indexer.{gate.weight,pool.bias}": pool + "_{gate,ape}",
    }
    base, text = weight_map(c, own), "model.language_model"
    return WeightMap(
        {"embed": f"{text}.embed_tokens", "norm": f"{text}.norm", "head": "lm_head"},
        blocks=text + ".layers.{i}",
        block=base.block,
        ignore=[f"*.layers.{c.num_hidden_layers}.*", "*.shared_head.*", "*visual.*"],  # MTP, images
    )


GLM5_NEXT = Architecture(
    entry_class=Glm5NextForCausalLM,
    config=Glm5NextConfig,
    weights=weights,
    model_type="glm5_next_text",
    model_types=["glm5_next"],
    class_names=["Glm5NextForConditionalGeneration"],
    examples=examples.GLM5_NEXT,
)
