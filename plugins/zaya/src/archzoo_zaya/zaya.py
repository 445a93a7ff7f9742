"""ZAYA1: convolutional attention, a router MLP whose state goes down the stack, and scaled adds."""

from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from archzoo import (
    Architecture,
    ByLayer,
    Carry,
    CausalLM,
    Config,
    Module,
    Stored,
    Stream,
    WeightMap,
)
from archzoo.layers import (
    ColumnLinear,
    Embedding,
    Experts,
    Head,
    RMSNorm,
    RopeKeys,
    RopeSpec,
    Rotary,
    Router,
    Routing,
)
from archzoo_deepseek.decoder import DOWN, GATE_UP
from archzoo_zaya import examples
from archzoo_zaya.attention import ConvolvedAttention

FULL, SLIDING = (
    RopeKeys(theta=None, scaling=None, layer_type=kind) for kind in ("hybrid", "hybrid_sliding")
)
_ROPES = {
    "hybrid": {"rope_theta": 5e6, "partial_rotary_factor": 0.5},
    "hybrid_sliding": {"partial_rotary_factor": 0.5},
}


class ZayaConfig(Config):
    vocab_size: int = 262272
    hidden_size: int = 2048
    moe_intermediate_size: int = 2048
    router_hidden_size: int = 256
    num_hidden_layers: int = 40
    layer_types: ByLayer[Literal["hybrid", "hybrid_sliding"]] = None
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    head_dim: int = 128
    sliding_window: int | None = None
    cca_time0: Annotated[int, Field(ge=2)] = 2
    cca_time1: Literal[2] = 2
    num_experts: PositiveInt = 16
    num_experts_per_tok: Literal[1] = 1
    hidden_act: str = "silu"
    attention_bias: Literal[False] = False
    lm_head_bias: bool = False
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    rope_scaling: None = None
    full_rope: Annotated[RopeSpec, FULL] = RopeSpec(partial=1)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec(partial=1)

    @model_validator(mode="before")
    @classmethod
    def _with_tables(cls, raw: Any) -> Any:
        return raw if raw.get("rope_parameters") is not None else raw | {"rope_parameters": _ROPES}

    def attention(self, i: int) -> Module:
        slides = self.layer_types is not None and self.layer_types[i] == "hybrid_sliding"
        sizes = self.hidden_size, self.num_attention_heads, self.num_key_value_heads, self.head_dim
        rotary = Rotary(self.sliding_rope if slides else self.full_rope)
        return ConvolvedAttention(
            *sizes, self.cca_time0, rotary, self.sliding_window if slides else None
        )


class Affine(Module):
    """`(x + bias) * scale`, in fp32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias, self.weight = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(width))

    def exact(self, x: Stream) -> Tensor:
        return (x.tensor().float() + self.bias) * self.weight

    def forward(self, x: Stream) -> Stream:
        return x.like(self.exact(x))


class SkippingRouter(Router):
    """Chooses one by `softmax + selection_bias`. The last choice is to skip the experts.

    That choice's bias is -1 whatever is stored, as it is once transformers has loaded it.
    """

    keep_fp32 = ("selection_bias",)

    def __init__(self, hidden: int, experts: int) -> None:
        super().__init__(hidden, experts + 1, 1)
        self.selection_bias = nn.Parameter(torch.empty(experts + 1))

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        shares = logits.softmax(-1)
        bias = torch.cat([self.selection_bias[:-1], self.selection_bias.new_full((1,), -1)])
        ids = (shares + bias).argmax(1, keepdim=True)
        real = ids < self.outputs - 1
        return Routing(ids * real, shares.gather(1, ids) * real)


class ZayaMLP(Module):
    def __init__(self, c: ZayaConfig, i: int, state: Carry) -> None:
        super().__init__()
        d, width, count = c.hidden_size, c.router_hidden_size, c.num_experts
        self.state, self.narrow = state, ColumnLinear(d, width, bias=True)
        self.state_scale = nn.Parameter(torch.empty(width)) if i else None
        self.norm = RMSNorm(width, c.rms_norm_eps)
        self.fc1, self.fc2 = (ColumnLinear(width, width, bias=True, act="gelu") for _ in range(2))
        router = SkippingRouter(width, count)
        self.experts = Experts(d, c.moe_intermediate_size, router, count=count, act=c.hidden_act)

    def forward(self, x: Stream) -> Stream:
        state = self.narrow(x)
        if self.state_scale is not None:
            state = state + self.state.get(x) * self.state_scale
        self.state.put(state)
        return self.experts(x, route=self.fc2(self.fc1(self.norm(state))))


class ZayaBlock(Module):
    def __init__(self, c: ZayaConfig, i: int, state: Carry) -> None:
        super().__init__()
        d = c.hidden_size
        self.attn_norm, self.attn = RMSNorm(d, c.rms_norm_eps), c.attention(i)
        self.mlp_norm, self.mlp = RMSNorm(d, c.rms_norm_eps), ZayaMLP(c, i, state)
        self.attn_out, self.attn_skip, self.mlp_out, self.mlp_skip = (Affine(d) for _ in range(4))

    def forward(self, h: Stream) -> Stream:
        h = h.like(self.attn_skip.exact(h) + self.attn_out.exact(self.attn(self.attn_norm(h))))
        return h.like(self.mlp_skip.exact(h) + self.mlp_out.exact(self.mlp(self.mlp_norm(h))))


class ZayaForCausalLM(CausalLM):
    def __init__(self, c: ZayaConfig) -> None:
        d, state = c.hidden_size, Carry(c.router_hidden_size)
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            enter=Affine(d),
            blocks=[ZayaBlock(c, i, state) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, bias=c.lm_head_bias),
        )


AFFINE = partial(Stored, weight="_scale", bias="_bias")
WEIGHTS = WeightMap(
    {
        "embed": "model.embed_tokens",
        "enter": AFFINE("model.input_hidden_states"),
        "norm": "model.norm",
        "head": "lm_head",
    },
    blocks="model.layers.{i}",
    block={
        "{attn,mlp}_norm": "{input,post_attention}_layernorm",
        "{attn,mlp}_out": AFFINE("post_{attention,mlp}_residual_scale.hidden_states"),
        "{attn,mlp}_skip": AFFINE("post_{attention,mlp}_residual_scale.residual"),
        "attn.{q,k}": "self_attn.qkv_proj.{}_proj",
        "attn.{current,delayed}": "self_attn.qkv_proj.v_proj_{}",
        "attn.by_channel": "self_attn.qkv_proj.conv_qk_depthwise",
        "attn.by_head": "self_attn.qkv_proj.conv_qk_grouped",
        "attn.{temperature,o}": "self_attn.{qk_norm.temp,o_proj}",
        "mlp.{narrow,state_scale}": "mlp.gate.{down_proj,router_states_scale}",
        "mlp.{norm,fc1,fc2}": "mlp.gate.router_mlp.{}",
        "mlp.experts.router.weight": "mlp.gate.router_mlp.out_proj.weight",
        "mlp.experts.router.selection_bias": "mlp.gate.balancing_biases",
        "mlp.experts.{gate,up}": GATE_UP,
        "mlp.experts.down": DOWN,
    },
)

ZAYA = Architecture(
    entry_class=ZayaForCausalLM,
    config=ZayaConfig,
    weights=WEIGHTS,
    model_type="zaya",
    examples=examples.ZAYA,
)
