"""Xiaomi's MiMo-V2-Flash: values smaller than keys, and short windows with sinks in most blocks."""

from typing import Annotated, Any, Literal, Self

from pydantic import field_validator, model_validator

from archzoo import Architecture, Module, Stream, WeightMap, WindowedConfig, key
from archzoo.layers import Attention, RopeKeys, RopeSpec, Rotary
from archzoo_deepseek.decoder import (
    DeepseekMoeBlock,
    DeepseekMoeForCausalLM,
    ListedMoeConfig,
    weight_map,
)
from archzoo_deepseek.mtp import mtp
from archzoo_mimo import examples

FULL, SLIDING = (
    RopeKeys(layer_type=kind, theta=None, partial=None, scaling=None)
    for kind in ("full_attention", "sliding_attention")
)


class MiMoV2FlashConfig(ListedMoeConfig, WindowedConfig):
    vocab_size: int = 152576
    hidden_size: int = 4096
    intermediate_size: int = 16384
    moe_intermediate_size: int = 2048
    num_hidden_layers: int = 48
    first_k_dense_replace: Literal[1] = 1
    num_attention_heads: int = 64
    num_key_value_heads: int = 4
    head_dim: int = 192
    v_head_dim: int = 128
    attention_bias: bool = False
    attention_value_scale: float | None = 0.707
    sliding_window: int = 129
    sliding_window_size: int | None = None
    n_routed_experts: int = key(256, "num_local_experts")
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope_scaling: None = None
    rope: Annotated[RopeSpec, FULL] = RopeSpec(theta=5e6, partial=0.334)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec(partial=0.334)
    # Published configs state these. transformers ignores them, so they must say what it assumes.
    n_shared_experts: None = None  # type: ignore[assignment]
    scoring_func: Literal["sigmoid"] = "sigmoid"
    add_swa_attention_sink_bias: Literal[True] = True
    add_full_attention_sink_bias: Literal[False] = False
    hybrid_layer_pattern: list[int] | None = None
    moe_layer_freq: list[int] | None = None
    layernorm_epsilon: float | None = None
    rope_theta: float | None = None
    swa_rope_theta: float | None = None
    partial_rotary_factor: float | None = None

    def slides(self, i: int) -> bool:
        return i > 0 and (i + 1) % 6 != 0

    def window(self, i: int) -> int | None:
        """`sliding_window_size` does not count the query's own token."""
        window, earlier = super().window(i), self.sliding_window_size
        return window if window is None or earlier is None else earlier + 1

    def shared_width(self) -> None:
        return None

    def attention(self, i: int) -> Attention:
        return MiMoAttention(self, self.window(i))

    @field_validator("routed_scaling_factor", mode="before")
    @classmethod
    def _null_is_one(cls, value: Any) -> Any:
        return 1.0 if value is None else value

    @model_validator(mode="after")
    def _published_keys_agree(self) -> Self:
        blocks = range(min(self.num_hidden_layers, 4096))
        assumed = {
            "hybrid_layer_pattern": [int(self.window(i) is not None) for i in blocks],
            "moe_layer_freq": [int(self.has_experts(i)) for i in blocks],
            "layernorm_epsilon": self.rms_norm_eps,
            "rope_theta": self.rope.theta,
            "swa_rope_theta": self.sliding_rope.theta,
            "partial_rotary_factor": self.rope.partial,
        }
        for name, value in assumed.items():
            if getattr(self, name) not in (None, value):
                raise ValueError(f"{name} differs from what the other keys give: {value!s:.60}")
        return self


class MiMoAttention(Attention):
    """A block with a window has twice the KV heads, and sinks."""

    def __init__(self, c: MiMoV2FlashConfig, window: int | None) -> None:
        super().__init__(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads * (1 if window is None else 2),
            head_dim=c.head_dim,
            value_dim=c.v_head_dim,
            bias=c.attention_bias,
            out_bias=False,
            rotary=Rotary(c.rope if window is None else c.sliding_rope),
            window=window,
            sinks=window is not None,
        )
        self.value_scale = 1.0 if c.attention_value_scale is None else c.attention_value_scale

    def forward(self, x: Stream) -> Stream:
        return super().forward(x) * self.value_scale  # here it fuses with the residual add


class MiMoV2FlashForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: MiMoV2FlashConfig, mlp_norm: str = "post_attention_layernorm") -> WeightMap:
    own = {
        "mlp_norm": mlp_norm,
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.sinks": ["self_attn.attention_sink_bias", "self_attn.sinks"],
    }
    return weight_map(c, own)


def mtp_block(c: MiMoV2FlashConfig) -> Module:
    kinds = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]}
    return DeepseekMoeBlock(c.model_copy(update=kinds), 0)


MIMO_V2_FLASH = Architecture(
    entry_class=MiMoV2FlashForCausalLM,
    config=MiMoV2FlashConfig,
    weights=weights,
    model_type="mimo_v2_flash",
    examples=examples.MIMO_V2_FLASH,
    mtp=mtp(
        lambda c: weights(c, "pre_mlp_layernorm"),
        block=mtp_block,
        norm="final_layernorm",
        stored="model.mtp.layers",
        reference="archzoo_mimo.references:mtp",
    ),
)
