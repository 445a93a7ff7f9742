"""Tencent's Hy4 (`hy_v4`): GLM-5's sparse MLA with a gate and sinks, on several streams."""

from functools import reduce
from operator import add
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from archzoo import Architecture, CausalLM, Module, Stream, WeightMap, key
from archzoo.layers import Activation, Embedding, Head, RMSNorm
from archzoo_deepseek.decoder import DeepseekMoeBlock, weight_map
from archzoo_deepseek.deepseek_v3 import ATTENTION
from archzoo_deepseek.deepseek_v32 import INDEXER
from archzoo_deepseek.gated import GatedLatentAttention
from archzoo_deepseek.hyper import HyperRead, HyperWrite, connect
from archzoo_deepseek.mtp import mtp
from archzoo_glm.glm_moe_dsa import (
    GlmMoeDsaConfig,
    Reuse,
    SharingIndexer,
    mtp_block,
    sharing_choices,
)
from archzoo_hunyuan import examples


class HYV4Config(GlmMoeDsaConfig):
    vocab_size: int = 120832
    hidden_size: int = 2816
    intermediate_size: int = 6912
    moe_intermediate_size: int = 768
    num_hidden_layers: int = 34
    first_k_dense_replace: int = 1
    n_routed_experts: int = key(256, "num_local_experts")
    routed_scaling_factor: float = 2.827
    swiglu_limit: PositiveFloat = 10.0
    max_position_embeddings: int = 262144
    num_attention_heads: int = 32
    q_lora_rank: int = 1536
    index_n_heads: PositiveInt = 16
    index_topk_freq: int = 4
    hc_mult: int = Field(4, ge=1, le=16)
    hc_magnitude: float = 2.0
    hc_eps: float = 1e-6
    # Other engines read these; transformers assumes these values.
    enable_ihc: Literal[True] = True
    gated_mla: Literal[True] = True
    gating_type: Literal["elementwise"] = "elementwise"
    learnable_sink: Literal[True] = True

    def activations(self, i: int) -> tuple[Activation, str]:
        return Activation("silu", limit=self.swiglu_limit), self.hidden_act

    def indexer(self, i: int) -> Module:
        return Reuse() if self.reuses(i) else SharingIndexer(self, self.rms_norm_eps, trailing=True)

    def attention(self, i: int) -> Module:
        eps = self.rms_norm_eps if self.model_type == "hy_v4_vl" else 1e-6  # as in transformers
        return self.latent_attention(i, HYV4Attention, eps, gate_dim=self.v_head_dim, sinks=True)


class HYV4Attention(GatedLatentAttention):
    keep_fp32 = ("sinks",)


class HYV4Block(DeepseekMoeBlock):
    def __init__(self, c: HYV4Config, i: int) -> None:
        super().__init__(c, i)
        rule = c.hidden_size, c.hc_mult, c.rms_norm_eps, c.hc_eps
        self.attn_read = HyperRead(*rule, magnitude=c.hc_magnitude)
        self.mlp_read = HyperRead(*rule, magnitude=c.hc_magnitude)
        self.write = HyperWrite()

    def forward(self, h: Stream) -> Stream:
        h = connect(h, self.attn_read, self.write, lambda x: self.attn(self.attn_norm(x)))
        return connect(h, self.mlp_read, self.write, self.whole_mlp)

    def whole_mlp(self, x: Stream) -> Stream:
        return reduce(add, self.feed_forward(self.mlp_norm(x)))


class HYV4ForCausalLM(CausalLM):
    def __init__(self, c: HYV4Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            streams=c.hc_mult,
            blocks=sharing_choices(c, [HYV4Block(c, i) for i in range(c.num_hidden_layers)]),
            leave=HyperRead(c.hidden_size, c.hc_mult, c.rms_norm_eps, c.hc_eps),
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: HYV4Config) -> WeightMap:
    """Each list has the published name, then any that transformers saves, then the one it holds."""
    mlps = ("{}_proj", "{linear_gate,up_proj,down_proj}", "{}_proj")
    own = {
        "attn.g": ["self_attn.linear_gate", "self_attn.gate_proj"],
        "attn.sinks": ["self_attn.learnable_sink_param", "self_attn.sinks"],
        "dense.{gate,up,down}": [f"mlp.{names}" for names in mlps],
        "shared.{gate,up,down}": [f"mlp.shared_experts.{names}" for names in mlps],
    }
    for ours, held in ("attn", "attn_hc"), ("mlp", "ffn_hc"):
        places = f"hc_{ours}_layer.hc_pre.hc_", f"hc_pre.hc_{ours}_layer.hc_", f"{held}."
        own[ours + "_read.{fn,base,scale}"] = [place + "{}" for place in places]
    usual = weight_map(c, ATTENTION | INDEXER | own)
    heads = "hc_head.hc_head_", "hc_pre.hc_head.hc_head_", "hc_head.hc_pre.hc_head_", "hc_head.hc_"
    ends = usual.model | {"leave.{fn,base,scale}": [f"model.{head}{{}}" for head in heads]}
    return WeightMap(ends, blocks=usual.blocks, block=usual.block, ignore=usual.ignore)


HY_V4 = Architecture(
    entry_class=HYV4ForCausalLM,
    config=HYV4Config,
    weights=weights,
    model_type="hy_v4",
    examples=examples.HY_V4,
    mtp=mtp(
        weights,
        block=mtp_block,
        norm="final_layernorm",
        stored="model.mtp_layers",
        reference="archzoo_hunyuan.references:mtp",
    ),
)
