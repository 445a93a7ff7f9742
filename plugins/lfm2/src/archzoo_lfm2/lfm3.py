"""LFM3: LFM2 with sliding windows, a gate for each head, and a norm after each branch too."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from archzoo import Architecture, ByLayer, Stream, WeightMap, key
from archzoo.layers import Attention, RMSNorm, RopeSpec
from archzoo_lfm2 import examples, lfm2
from archzoo_llama.gated import HeadGatedAttention
from archzoo_llama.layer_rope import FULL, SLIDING, LayerRopeConfig

Kind = Literal["full_attention", "sliding_attention", "conv"]


class Lfm3Config(lfm2.Lfm2Config, LayerRopeConfig):
    assumed_rope: ClassVar[dict[str, Any]] = {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 1e4},
    }

    vocab_size: int = 128000
    hidden_size: int = 2048
    intermediate_size: int = 7680
    num_hidden_layers: int = 24
    layer_types: ByLayer[Kind] = None  # type: ignore[assignment]
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 128
    attention_bias: bool = False
    sliding_window: int | None = 256
    use_attention_gate: bool = True
    use_sandwich_norm: bool = True
    conv_L_cache: int = 7
    norm_eps: float = key(1e-5, "rms_norm_eps")
    block_auto_adjust_ff_dim: bool = False
    rope: None = None  # type: ignore[assignment]
    full_rope: Annotated[RopeSpec, FULL] = RopeSpec(kind="proportional", theta=1e6, partial=1)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec(theta=1e6)

    @model_validator(mode="after")
    def _only_proportional_is_partial(self) -> Self:
        if self.full_rope.kind != "proportional" and self.full_rope.partial != 1:
            raise ValueError("partial_rotary_factor needs the rope_type 'proportional'")
        return self

    def has_attention(self, i: int) -> bool:
        return i % 2 == 0 and i > 0 if self.layer_types is None else self.layer_types[i] != "conv"

    def slides(self, i: int) -> bool:
        return i % 4 == 0

    def attention(self, i: int) -> Attention:
        kind = partial(HeadGatedAttention, per_head=True) if self.use_attention_gate else Attention
        return kind(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.norm_eps),
            rotary=self.rotary(i),
            window=self.window(i),
        )


class Lfm3Block(lfm2.Lfm2Block):
    def __init__(self, c: Lfm3Config, i: int) -> None:
        super().__init__(c, i)
        self.mixer_out_norm = RMSNorm(c.hidden_size, c.norm_eps)
        self.mlp_out_norm = RMSNorm(c.hidden_size, c.norm_eps)

    def forward(self, h: Stream) -> Stream:
        h = h + self.mixer_out_norm(self.mixer(self.mixer_norm(h)))
        return h + self.mlp_out_norm(self.mlp(self.mlp_norm(h)))


class Lfm3ForCausalLM(lfm2.Lfm2ForCausalLM):
    def __init__(self, c: Lfm3Config) -> None:
        super().__init__(c, Lfm3Block if c.use_sandwich_norm else lfm2.Lfm2Block)


WEIGHTS = WeightMap(
    lfm2.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        **lfm2.WEIGHTS.block,
        "mixer.{q,k,v,o}": "self_attn.{}_proj",
        "mixer.{q,k}_norm": "self_attn.{}_norm",
        "mixer.gate": ["self_attn.gate_proj", "self_attn.g_proj"],
        "{mixer,mlp}_out_norm": "post_{operator,ffn}_norm",
    },
)

LFM3 = Architecture(
    entry_class=Lfm3ForCausalLM,
    config=Lfm3Config,
    weights=WEIGHTS,
    model_type="lfm3",
    examples=examples.LFM3,
)
