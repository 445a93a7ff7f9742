"""Hunyuan: Llama with a QK norm that comes after RoPE, whose base `alpha` stretches."""

from typing import Annotated, Literal

from pydantic import PositiveFloat

from archzoo import Architecture, Unsupported, WeightMap, key
from archzoo.layers import Attention, RMSNorm, RopeKeys, RopeSpec, Rotary
from archzoo_hunyuan import examples
from archzoo_hunyuan.rope import RotateFirstAttention
from archzoo_llama import llama


class HunYuanDenseV1Config(llama.LlamaConfig):
    vocab_size: int = 290943
    rms_norm_eps: float = 1e-5
    rope: Annotated[RopeSpec, RopeKeys(inert=("alpha",))] = RopeSpec()
    alpha: PositiveFloat | None = key(None, "rope_scaling.alpha", "rope_parameters.alpha")
    # Published configs state these, and transformers assumes these values.
    mlp_bias: Literal[False] = False
    use_qk_norm: Literal[True] = True
    use_cla: Literal[False] = False
    rope_is_neox_style: Literal[True] | None = None

    def rotary(self) -> Rotary:
        if self.rope.kind != "dynamic" or self.alpha is None:
            return Rotary(self.rope)
        if (size := self.head_dim or self.hidden_size // self.num_attention_heads) < 4:
            raise Unsupported("RoPE with alpha needs a head_dim of 4 or more")
        return Rotary(RopeSpec(theta=self.rope.theta * self.alpha ** (size / (size - 2))))

    def attention(self, i: int) -> Attention:
        return RotateFirstAttention(
            self.hidden_size,
            self.num_attention_heads,
            self.rotary(),
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
        )


class HunYuanDenseV1ForCausalLM(llama.LlamaForCausalLM):
    pass


QK_NORMS = {"attn.{q,k}_norm": "self_attn.{query,key}_layernorm"}
WEIGHTS = WeightMap(
    llama.WEIGHTS.model, blocks="model.layers.{i}", block=llama.WEIGHTS.block | QK_NORMS
)

HUNYUAN_V1_DENSE = Architecture(
    entry_class=HunYuanDenseV1ForCausalLM,
    config=HunYuanDenseV1Config,
    weights=WEIGHTS,
    model_type="hunyuan_v1_dense",
    examples=examples.HUNYUAN_V1_DENSE,
)
