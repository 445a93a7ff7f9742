"""Hunyuan: Llama with a QK norm that comes after RoPE, whose base `alpha` stretches."""

from typing import Annotated, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from archzoo import Architecture, Stream, Unsupported, WeightMap, key
from archzoo.layers import Attention, PagedAttention, RMSNorm, RopeKeys, RopeSpec
from archzoo_hunyuan import examples
from archzoo_llama import llama


class RotateFirstAttention(Attention):
    """The fused path norms before it rotates, so this rotates in torch and leaves it the norm."""

    frequencies: Tensor

    def __init__(self, c: "HunYuanDenseV1Config") -> None:
        super().__init__(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            qk_norm=RMSNorm.per_head(c.rms_norm_eps),
        )
        size, stretch = self.head_dim, c.alpha if c.rope.kind == "dynamic" else 1.0
        if c.rope.kind not in ("default", "dynamic") or not stretch or size % 2 or size < 4:
            raise Unsupported(
                "RoPE needs an even head_dim, and a rope_type of default, or dynamic with alpha"
            )
        base = c.rope.theta * stretch ** (size / (size - 2))
        frequencies = base ** -(torch.arange(0, size, 2) / size)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, x: Stream) -> Stream:
        heads = self.qkv(x).tensor().unflatten(1, (-1, self.head_dim))
        qk, v = heads.split([self.heads + self.kv_heads, self.kv_heads], 1)
        angles = x.positions[:, None, None] * self.frequencies
        (a, b), cos, sin = qk.chunk(2, -1), angles.cos(), angles.sin()
        qk = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(v.dtype)
        return self.o(PagedAttention.forward(self, x.like(torch.cat([qk, v], 1).flatten(1))))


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

    def attention(self, i: int) -> Attention:
        return RotateFirstAttention(self)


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
