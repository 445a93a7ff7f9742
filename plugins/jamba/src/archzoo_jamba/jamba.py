"""Jamba: Mamba in most blocks, attention without RoPE in the rest, and experts in every other."""

from functools import partial
from typing import Literal

from pydantic import PositiveInt

from archzoo import Architecture, Module, Stored, WeightMap, key
from archzoo.layers import Attention, RMSNorm, Router
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM, MoeDecoderConfig
from archzoo_jamba import examples
from archzoo_mamba.scan import Mamba, mamba_weights


class JambaConfig(MoeDecoderConfig):
    vocab_size: int = 65536
    hidden_size: int = 4096
    intermediate_size: int = 14336
    moe_intermediate_size: int = key(14336, "intermediate_size")
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int | None = None
    attn_layer_period: PositiveInt = 8
    attn_layer_offset: int = 4
    num_experts: int = key(16, "num_local_experts")
    num_experts_per_tok: int = 2
    expert_layer_period: PositiveInt = 2
    expert_layer_offset: int = 1
    mamba_d_state: PositiveInt = 16
    mamba_d_conv: int = 4
    mamba_expand: PositiveInt = 2
    mamba_dt_rank: PositiveInt | Literal["auto"] = "auto"
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    sliding_window: None = None
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-6

    def attention(self, i: int) -> Module:
        if i % self.attn_layer_period == self.attn_layer_offset:
            return Attention(
                self.hidden_size,
                self.num_attention_heads,
                kv_heads=self.num_key_value_heads,
                head_dim=self.head_dim,
            )
        return Mamba(
            self.hidden_size,
            self.mamba_expand * self.hidden_size,
            state_size=self.mamba_d_state,
            rank=self.mamba_dt_rank,
            taps=self.mamba_d_conv,
            act=self.hidden_act,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
            norm=partial(RMSNorm, eps=self.rms_norm_eps),
        )

    def has_experts(self, i: int) -> bool:
        return self.num_experts > 1 and i % self.expert_layer_period == self.expert_layer_offset

    def router(self) -> Router:
        return Router(self.hidden_size, self.num_experts, self.num_experts_per_tok)

    def shared_width(self) -> None:
        return None


class JambaForCausalLM(DeepseekMoeForCausalLM):
    pass


GATE_UP, DOWN = (Stored(f"feed_forward.experts.{n}_proj", weight="") for n in ("gate_up", "down"))
WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.final_layernorm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "{attn,mlp}_norm": "{input,pre_ff}_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        **mamba_weights("attn", "mamba"),
        "dense.{gate,up,down}": "feed_forward.{}_proj",
        "mlp.router": "feed_forward.router",
        "mlp.{gate,up}": ["feed_forward.experts.{e}.{}_proj", GATE_UP],
        "mlp.down": ["feed_forward.experts.{e}.down_proj", DOWN],
    },
)

JAMBA = Architecture(
    entry_class=JambaForCausalLM,
    config=JambaConfig,
    weights=WEIGHTS,
    model_type="jamba",
    examples=examples.JAMBA,
)
