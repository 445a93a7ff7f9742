"""Bamba: Llama with Mamba-2 in all but the listed blocks, and RoPE on half of each head."""

import math
from typing import Annotated

from pydantic import PositiveInt

from archzoo import Architecture, Module, WeightMap
from archzoo.layers import RopeKeys, RopeSpec
from archzoo_granite import examples
from archzoo_llama.llama import LlamaConfig, LlamaForCausalLM
from archzoo_nemotron.mamba2 import Mamba2, StepLimit, mamba2_weights


class BambaConfig(LlamaConfig):
    vocab_size: int = 128000
    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    rope: Annotated[RopeSpec, RopeKeys(partial=None)] = RopeSpec(partial=0.5)
    attn_layer_indices: list[int] | None = None
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: int = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimit = (0.0, math.inf)

    def attention(self, i: int) -> Module:
        if i in (self.attn_layer_indices or ()):
            return LlamaConfig.attention(self, i)
        return Mamba2(
            self.hidden_size,
            self.mamba_n_heads,
            head_dim=self.mamba_expand * self.hidden_size // self.mamba_n_heads,
            state_size=self.mamba_d_state,
            groups=self.mamba_n_groups,
            taps=self.mamba_d_conv,
            act=self.hidden_act,
            eps=self.rms_norm_eps,
            limit=self.time_step_limit,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
        )


class BambaForCausalLM(LlamaForCausalLM):
    pass


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.final_layernorm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "{attn,mlp}_norm": "{input,pre_ff}_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        **mamba2_weights("attn", "mamba"),
        "mlp.{gate,up,down}": "feed_forward.{}_proj",
    },
)

BAMBA = Architecture(
    entry_class=BambaForCausalLM,
    config=BambaConfig,
    weights=WEIGHTS,
    model_type="bamba",
    examples=examples.BAMBA,
)
