"""Step 3.5, which is Step 3.7's language model: a gate for each head, and limits in the MLPs."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from archzoo import Architecture, ByLayer, CausalLM, Module, Stream, Unsupported, WeightMap, key
from archzoo.layers import (
    Activation,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    RMSNorm,
    RopeSpec,
    Scoring,
    SigmoidRouter,
)
from archzoo_deepseek.decoder import ATTENTION, DOWN, FEED_FORWARD, GATE_UP, ROUTER
from archzoo_llama.gated import HeadGatedAttention
from archzoo_llama.layer_rope import FULL, SLIDING, LayerRopeConfig
from archzoo_step import examples

_LISTS = "layer_types", "mlp_layer_types", "swiglu_limits", "swiglu_limits_shared", "moe_layer_freq"
_ROPE_LISTS = {"rope_theta": "rope_theta", "partial_rotary_factors": "partial_rotary_factor"}


class Step3p5Config(LayerRopeConfig):
    section = "text_config"
    per_layer = ("num_attention_heads",)

    vocab_size: int = 128815
    hidden_size: int = 4096
    intermediate_size: int = 11264
    moe_intermediate_size: int = 1280
    share_expert_dim: int = key(1280, "share_expert_dims")
    num_hidden_layers: int = 45
    num_nextn_predict_layers: int | None = Field(0, ge=0, le=64)
    num_attention_heads: int = 64
    num_sliding_attention_heads: int | None = None
    other_heads: int | None = key(None, "attention_other_setting.num_attention_heads")
    num_key_value_heads: int = key(8, "num_attention_groups")
    head_dim: PositiveInt = 128
    query_pre_attn_scalar: PositiveFloat | None = None
    sliding_window: int | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    mlp_layer_types: ByLayer[Literal["dense", "sparse"]] = None
    moe_layers_enum: list[int] | None = None
    moe_layer_freq: ByLayer[int] = None
    n_routed_experts: int = key(288, "moe_num_experts")
    num_experts_per_tok: int = key(8, "moe_top_k")
    moe_router_scaling_factor: float = 1.0
    swiglu_limits: ByLayer[NonNegativeFloat | None] = None
    swiglu_limits_shared: ByLayer[NonNegativeFloat | None] = None
    max_position_embeddings: int = 128000
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    full_rope: Annotated[RopeSpec, FULL] = RopeSpec(partial=1)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec(partial=1)
    gating: Literal[True, "per-head"] = True

    @model_validator(mode="before")
    @classmethod
    def _as_published(cls, raw: Any) -> Any:
        """Its lists go on over the MTP layers, and RoPE's settings are listed by layer."""
        if type(count := raw.get("num_hidden_layers", 45)) is not int:
            return raw
        lists = (name for name in (*_LISTS, *_ROPE_LISTS) if isinstance(raw.get(name), list))
        raw = raw | {name: raw[name][:count] or None for name in lists}
        if isinstance(listed := raw.get("moe_layers_enum"), str):
            raw["moe_layers_enum"] = [item for item in listed.split(",") if item.strip()]
        tables = raw.get("rope_parameters") or _rope_tables(raw)
        return raw | {"rope_parameters": tables, "rope_scaling": None}

    def slides(self, i: int) -> bool:
        return False

    def heads(self, i: int) -> int:
        slides = self.layer_types is not None and self.layer_types[i] == "sliding_attention"
        if slides and self.sliding_window is None:
            raise Unsupported("layer_types has sliding layers, but there is no sliding_window")
        own = self.num_sliding_attention_heads or self.other_heads
        listed = self.layer(i).num_attention_heads
        return own if own and slides and not self.has_per_layer_config else listed

    def has_experts(self, i: int) -> bool:
        if self.mlp_layer_types is not None:
            return self.mlp_layer_types[i] == "sparse"
        if self.moe_layers_enum is not None:
            return i in self.moe_layers_enum
        return i >= 3 if self.moe_layer_freq is None else bool(self.moe_layer_freq[i])

    def norm(self) -> RMSNorm:
        return RMSNorm(self.hidden_size, self.rms_norm_eps, offset=1)


def _rope_tables(raw: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """`rope_scaling` is for the layers with full attention."""
    types = listed if isinstance(listed := raw.get("layer_types"), list) else None
    tables: dict[str, dict[str, Any]] = {"full_attention": {}, "sliding_attention": {}}
    for name, entry in _ROPE_LISTS.items():
        for kind, table in tables.items():
            if isinstance(value := raw.get(name), list):
                pairs = zip(value, types or ["full_attention"] * len(value), strict=False)
                value, *others = [item for item, own in pairs if own == kind] or [None]
                if any(other != value for other in others):
                    raise ValueError(
                        f"{name} must be the same for layers of one of the layer_types"
                    )
            table[entry] = value
    if not isinstance(scaling := raw.get("rope_scaling") or {}, dict):
        raise ValueError(f"rope_scaling must be an object or null, not {scaling!r}")
    return tables | {"full_attention": tables["full_attention"] | scaling}


def _activation(limits: list[float | None] | None, i: int) -> Activation:
    limit = limits[i] if limits else None
    return Activation("silu", limit=limit, limit_after=True) if limit else Activation("silu")


class Step3p5Block(Module):
    def __init__(self, c: Step3p5Config, i: int) -> None:
        super().__init__()
        d, sparse = c.hidden_size, c.has_experts(i)
        self.attn_norm, self.mlp_norm = c.norm(), c.norm()
        self.attn = HeadGatedAttention(
            d,
            c.heads(i),
            per_head=True,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            qk_norm=RMSNorm.per_head(c.rms_norm_eps, offset=1),
            rotary=c.rotary(i),
            window=c.window(i),
            scoring=Scoring(scale=(c.query_pre_attn_scalar or c.head_dim) ** -0.5),
        )
        act = _activation(c.swiglu_limits_shared, i)
        width = c.share_expert_dim if sparse else c.intermediate_size
        mlp = GatedMLP(d, width, act=act, bias=c.mlp_bias)
        self.dense = None if sparse else mlp
        self.shared = mlp if sparse else None
        self.mlp = None
        if sparse:
            sizes = d, c.n_routed_experts, c.num_experts_per_tok
            router = SigmoidRouter(*sizes, normalize=True, scale=c.moe_router_scaling_factor)
            act = _activation(c.swiglu_limits, i)
            self.mlp = Experts(d, c.moe_intermediate_size, router, act=act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        x = self.mlp_norm(h)
        return sum((part(x) for part in (self.dense, self.mlp, self.shared) if part is not None), h)


class Step3p5ForCausalLM(CausalLM):
    def __init__(self, c: Step3p5Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[Step3p5Block(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: Step3p5Config) -> WeightMap:
    """Each list has the published name, and then the one that transformers holds."""
    mtp = range(c.num_hidden_layers, c.num_hidden_layers + (c.num_nextn_predict_layers or 0))
    text = "model", "model.language_model"
    return WeightMap(
        {"{embed,norm}": [at + ".{embed_tokens,norm}" for at in text], "head": "lm_head"},
        blocks=[at + ".layers.{i}" for at in text],
        block={
            **ATTENTION,
            "attn.gate": "self_attn.g_proj",
            "{attn,mlp}_norm": "{input,post_attention}_layernorm",
            "dense.{gate,up,down}": "mlp.{}_proj",
            ROUTER: ["moe.{gate.weight,router_bias}", FEED_FORWARD[ROUTER]],
            "mlp.{gate,up}": ["moe.{}_proj", GATE_UP],
            "mlp.down": ["moe.down_proj", DOWN],
            "shared.{gate,up,down}": ["share_expert.{}_proj", "mlp.shared_experts.{}_proj"],
        },
        ignore=[*(f"model*.layers.{i}.*" for i in mtp), "vision_model.*", "vit_large_projector.*"],
    )


STEP3P5 = Architecture(
    entry_class=Step3p5ForCausalLM,
    config=Step3p5Config,
    weights=weights,
    model_type="step3p5",
    model_types=["step3p7"],
    class_names=["Step3p7ForConditionalGeneration"],
    examples=examples.STEP3P5,
)
