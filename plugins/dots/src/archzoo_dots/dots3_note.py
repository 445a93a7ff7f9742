"""dots3-note's language model: gated MLA, with an indexer or else a window and sizes of its own."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from archzoo import Architecture, ByLayer, Module, Stored, Stream, Unsupported, WeightMap, key
from archzoo.layers import ColumnLinear, LatentAttention, RMSNorm, RopeKeys, RopeSpec
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM, weight_map
from archzoo_deepseek.deepseek_v3 import ATTENTION
from archzoo_deepseek.deepseek_v32 import INDEXER, DeepseekV32Config, DsaIndexer
from archzoo_dots import examples

Kind = Literal["indexed_attention", "full_attention", "sliding_attention"]
KINDS = INDEXED, FULL, SLIDING = "indexed_attention", "full_attention", "sliding_attention"
_INDEXED_ROPE, _FULL_ROPE, _SLIDING_ROPE = (
    RopeKeys(partial=None, scaling=None, layer_type=kind, inert=("partial_rotary_factor",))
    for kind in KINDS
)
_SIZES = "num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"


class Dots3NoteConfig(DeepseekV32Config):
    section = "text_config"
    per_layer = *_SIZES, "qk_rope_head_dim", "num_key_value_heads", "head_dim"

    vocab_size: int = 152064
    hidden_size: PositiveInt = 5120
    intermediate_size: int = 13824
    moe_intermediate_size: int = 1536
    shared_experts_intermediate_size: int = key(1536, "moe_shared_expert_intermediate_size")
    num_hidden_layers: int = 46
    first_k_dense_replace: int = 1
    moe_layer_freq: PositiveInt | list[NonNegativeInt] = 1  # type: ignore[assignment]
    n_routed_experts: int = key(256, "num_local_experts")
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0
    num_key_value_heads: int | None = None  # it only repeats the heads
    head_dim: int | None = None
    q_lora_rank: PositiveInt = 1024
    swa_num_attention_heads: int = 64
    swa_q_lora_rank: PositiveInt = 1024
    swa_kv_lora_rank: int = 1024
    swa_head_dim: int = 256
    swa_qk_nope_head_dim: int = 192
    swa_qk_rope_head_dim: int | None = None
    swa_v_head_dim: int = 128
    sliding_window: PositiveInt | None = None
    sliding_window_size: PositiveInt = 512
    use_sliding_window: bool | None = True
    use_dsa: bool | None = None
    layer_types: ByLayer[Kind] = None  # type: ignore[assignment]
    max_position_embeddings: int = 524288
    rms_norm_eps: float = 1e-5
    swa_rope_theta: float = 5e4
    rope: Annotated[RopeSpec, _INDEXED_ROPE] = RopeSpec(theta=8e7)
    full_rope: Annotated[RopeSpec, _FULL_ROPE] = RopeSpec(theta=8e7)
    sliding_rope: Annotated[RopeSpec, _SLIDING_ROPE] = RopeSpec(theta=8e7)
    indexer_rope_interleave: Literal[True] = True  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _a_table_for_each_kind(cls, raw: Any) -> Any:
        """A flat table serves all layers. `swa_rope_theta` counts only where there is none."""
        tables = raw.get("rope_scaling") or raw.get("rope_parameters")
        if tables is None:
            tables = {SLIDING: {"rope_theta": raw.get("swa_rope_theta", 5e4)}}
        elif isinstance(tables, dict) and not tables.keys() & set(KINDS):
            tables = dict.fromkeys(KINDS, tables)
        return raw | {"rope_parameters": tables}

    def kind(self, i: int) -> str:
        """`use_dsa` overrules `layer_types`. It is true unless the sizes are listed by layer."""
        slides = self.use_sliding_window and i >= 2 and i % 4 != 1
        kind = (SLIDING if slides else INDEXED) if self.layer_types is None else self.layer_types[i]
        stated = "use_dsa" in self.model_fields_set
        indexed = self.use_dsa if stated or self.has_per_layer_config else True
        return kind if kind == SLIDING or indexed is None else INDEXED if indexed else FULL

    def sized(self, i: int) -> Self:
        """With block `i`'s sizes and RoPE under DeepSeek's names."""
        own, kind = self.layer(i), self.kind(i)
        ropes = {INDEXED: own.rope, FULL: own.full_rope, SLIDING: own.sliding_rope}
        changes: dict[str, Any] = {"rope": ropes[kind]}
        if kind == SLIDING and not self.has_per_layer_config:
            changes |= {name: getattr(self, f"swa_{name}") for name in _SIZES}
            rest = self.swa_head_dim - self.swa_qk_nope_head_dim
            changes["qk_rope_head_dim"] = self.swa_qk_rope_head_dim or rest
        return own.model_copy(update=changes)

    def softmax_scale(self) -> float:
        """Includes the factor on the query latent."""
        size = self.qk_nope_head_dim + self.qk_rope_head_dim
        return math.sqrt(self.hidden_size / self.q_lora_rank / max(size, 1))

    def indexer(self, i: int) -> Module | None:  # type: ignore[override]
        return DsaIndexer(self) if self.kind(i) == INDEXED else None

    def attention(self, i: int) -> Module:
        window = self.sliding_window or self.sliding_window_size
        return self.sized(i).latent_attention(
            i, Dots3Attention, self.rms_norm_eps, window=window if self.kind(i) == SLIDING else None
        )

    def has_experts(self, i: int) -> bool:
        usual, freq = DeepseekV32Config.has_experts(self, i), self.moe_layer_freq
        if self.mlp_layer_types is not None or not usual:
            return usual
        if isinstance(freq, list) and i >= len(freq):
            raise Unsupported(f"moe_layer_freq has no entry for block {i}")
        return freq[i] > 0 if isinstance(freq, list) else i % freq == 0

    def shared_width(self) -> int:
        return self.shared_experts_intermediate_size * self.n_shared_experts


class Dots3Attention(LatentAttention):
    """The RoPE key has a norm too, and each head has a gate."""

    def __init__(self, hidden: int, heads: int, *, eps: float, **options: Any) -> None:
        super().__init__(hidden, heads, eps=eps, **options)
        self.key_norm = RMSNorm(self.rotary_dim, eps)
        self.g = ColumnLinear(hidden, heads, act="sigmoid")

    def forward(self, x: Stream) -> Stream:  # type: ignore[override]
        q, kv, key = self.qkv_a(x).split(self.q_b.inputs, self.kv_rank, self.rotary_dim)
        q, kv = self.q_norm(q), kv.concat(self.key_norm(key))
        return self.o(self.attend(self.q_b(q), kv, gate=self.g(x), index=(x, q)))


class Dots3NoteForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: Dots3NoteConfig) -> WeightMap:
    def scaled(gain: Tensor) -> Tensor:
        """The factor on the KV latent goes into its norm."""
        return gain * math.sqrt(c.hidden_size / len(gain))

    own = {ours: theirs for ours, theirs in ATTENTION.items() if not ours.endswith("_norm")} | {
        "attn.{q,key}_norm": "self_attn.{q_a,k_rope_only}_layernorm",
        "attn.kv_norm": Stored("self_attn.kv_a_layernorm", transform=scaled),
        "attn.g": "self_attn.g_proj",
    }
    base = weight_map(c, own | INDEXER)
    towers = "vision_encoder.*", "audio_encoder.*", "model.audio_tower.*"
    return WeightMap(
        base.model, blocks=base.blocks, block=base.block, ignore=[*base.ignore, *towers]
    )


DOTS3_NOTE = Architecture(
    entry_class=Dots3NoteForCausalLM,
    config=Dots3NoteConfig,
    weights=weights,
    model_type="dots3_note_text",
    model_types=["dots3_note"],
    class_names=["Dots3NoteForConditionalGeneration"],
    examples=examples.DOTS3_NOTE,
)
