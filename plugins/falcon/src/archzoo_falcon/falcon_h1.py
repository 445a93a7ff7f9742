"""Falcon-H1: Mamba-2 and attention side by side in each block, with a multiplier on most values."""

import math
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from archzoo import Architecture, CausalLM, Module, Stream, Unsupported, WeightMap
from archzoo.layers import Activation, Attention, Embedding, GatedMLP, Head, Rotary, Scoring
from archzoo_falcon import examples
from archzoo_llama.llama import LlamaConfig
from archzoo_nemotron.mamba2 import Mamba2, StepLimit, mamba2_weights


class FalconH1Config(LlamaConfig):
    vocab_size: int = 128000
    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    hidden_act: Literal["silu", "swish"] = "silu"
    mamba_d_ssm: PositiveInt | None = 1024
    mamba_expand: PositiveInt = 2
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: int = 4
    mamba_conv_bias: bool = True
    mamba_rms_norm: bool = False
    mamba_norm_before_gate: bool = True
    time_step_limit: StepLimit = (0.0, math.inf)
    embedding_multiplier: float = 1.0
    lm_head_multiplier: float = 1.0
    key_multiplier: float = 1.0
    attention_in_multiplier: float = 1.0
    attention_out_multiplier: float = 1.0
    ssm_in_multiplier: float = 1.0
    ssm_out_multiplier: float = 1.0
    ssm_multipliers: tuple[float, float, float, float, float] | None = None
    mlp_multipliers: tuple[float, float] | None = None
    # The multipliers move past the projections, which a bias would not allow.
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    mamba_proj_bias: Literal[False] = False
    projectors_bias: Literal[False] = False

    def attention(self, i: int) -> Attention:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        scale = self.key_multiplier * self.attention_in_multiplier**2 / math.sqrt(abs(size))
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rotary=Rotary(self.rope),
            scoring=Scoring(scale=scale),
        )


class ScaledMamba2(Mamba2):
    xbc_scale: Tensor
    zdt_scale: Tensor

    def __init__(self, c: FalconH1Config) -> None:
        if c.mamba_rms_norm and c.mamba_norm_before_gate:
            raise Unsupported("mamba_rms_norm needs mamba_norm_before_gate=false")
        super().__init__(
            c.hidden_size,
            c.mamba_n_heads,
            head_dim=(c.mamba_d_ssm or c.mamba_expand * c.hidden_size) // c.mamba_n_heads,
            state_size=c.mamba_d_state,
            groups=c.mamba_n_groups,
            taps=c.mamba_d_conv,
            act=c.hidden_act,
            eps=c.rms_norm_eps,
            limit=c.time_step_limit,
            bias=False,
            conv_bias=c.mamba_conv_bias,
        )
        self.normed = c.mamba_rms_norm
        if not self.normed:
            del self.norm
        scales = dict(zip(("z", "x", "b", "c", "dt"), c.ssm_multipliers or [1.0] * 5, strict=True))
        for name, linear in ("xbc_scale", self.xbc), ("zdt_scale", self.zdt):
            parts = [torch.full([size], scales[part]) for part, size in linear.parts.items()]
            self.register_buffer(name, c.ssm_in_multiplier * torch.cat(parts), persistent=False)

    def forward(self, x: Stream) -> Stream:
        y = self.ssm(self.conv(self.xbc(x) * self.xbc_scale), self.zdt(x) * self.zdt_scale)
        return self.out(self.norm(y) if self.normed else y)


class FalconH1Block(Module):
    def __init__(self, c: FalconH1Config, i: int) -> None:
        super().__init__()
        gate, down = c.mlp_multipliers or (1.0, 1.0)
        self.mixer_norm = c.norm()
        self.mamba, self.mamba_scale = ScaledMamba2(c), c.ssm_out_multiplier
        self.attn = c.attention(i)
        self.attn_scale = c.attention_in_multiplier * c.attention_out_multiplier
        self.mlp_norm = c.norm()
        # silu(gate * x) is gate * x * sigmoid(gate * x).
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=Activation("silu", alpha=gate))
        self.mlp_scale = gate * down

    def forward(self, h: Stream) -> Stream:
        x = self.mixer_norm(h)
        h = h + self.mamba_scale * self.mamba(x) + self.attn_scale * self.attn(x)
        return h + self.mlp_scale * self.mlp(self.mlp_norm(h))


class FalconH1ForCausalLM(CausalLM):
    def __init__(self, c: FalconH1Config) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=c.embedding_multiplier),
            blocks=[FalconH1Block(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, scale=c.lm_head_multiplier),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.final_layernorm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "{mixer,mlp}_norm": "{input,pre_ff}_layernorm",
        **mamba2_weights("mamba", "mamba"),
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "mlp.{gate,up,down}": "feed_forward.{}_proj",
    },
)

FALCON_H1 = Architecture(
    entry_class=FalconH1ForCausalLM,
    config=FalconH1Config,
    weights=WEIGHTS,
    model_type="falcon_h1",
    examples=examples.FALCON_H1,
)
