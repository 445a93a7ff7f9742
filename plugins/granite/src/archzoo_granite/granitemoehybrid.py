"""Granite 4: Granite with Mamba-2 in most blocks, optional RoPE, and experts beside each MLP."""

from math import inf
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from archzoo import Architecture, Module, Stored, Stream, WeightMap, key
from archzoo.layers import Attention, Experts, GatedMLP, RMSNorm, Rotary, Router, Scoring
from archzoo_granite import examples
from archzoo_llama.granite import GraniteConfig, GraniteForCausalLM
from archzoo_nemotron.mamba2 import Mamba2, StepLimit, mamba2_weights

Kind = Literal["linear_attention", "full_attention", "mamba", "attention"]


class GraniteMoeHybridConfig(GraniteConfig):
    layer_types: list[Kind] | None = key(None, "layers_block_type")
    position_embedding_type: Literal["rope", "nope"] | None = None
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: int = 2
    shared_intermediate_size: int = 1024
    mlp_bias: Literal[False] = False
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_head: int | Literal["auto"] = "auto"
    mamba_d_conv: int = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimit = (0.0, inf)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have {self.num_hidden_layers} entries")
        size, rest = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", size):
            raise ValueError("mamba_n_heads * mamba_d_head must be mamba_expand * hidden_size")
        return self

    def mixer(self, i: int) -> Module:
        if self.layer_types is not None and self.layer_types[i] in ("attention", "full_attention"):
            return Attention(
                self.hidden_size,
                self.num_attention_heads,
                kv_heads=self.num_key_value_heads,
                head_dim=self.head_dim,
                bias=self.attention_bias,
                rotary=Rotary(self.rope) if self.position_embedding_type == "rope" else None,
                scoring=Scoring(scale=self.attention_multiplier),
            )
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


class GraniteMoeHybridBlock(Module):
    def __init__(self, c: GraniteMoeHybridConfig, i: int) -> None:
        super().__init__()
        d, self.scale = c.hidden_size, c.residual_multiplier
        self.mixer_norm = RMSNorm(d, c.rms_norm_eps)
        self.mixer = c.mixer(i)
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        self.shared = GatedMLP(d, c.shared_intermediate_size, act=c.hidden_act)
        self.experts: Experts | None = None
        if c.num_local_experts:
            router = Router(d, c.num_local_experts, c.num_experts_per_tok, normalize=True)
            self.experts = Experts(d, c.intermediate_size, router, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.scale * self.mixer(self.mixer_norm(h))
        x = self.mlp_norm(h)
        h = h + self.scale * self.shared(x)
        return h if self.experts is None else h + self.scale * self.experts(x)


class GraniteMoeHybridForCausalLM(GraniteForCausalLM):
    def __init__(self, c: GraniteMoeHybridConfig) -> None:
        super().__init__(c, GraniteMoeHybridBlock)


MOE = "block_sparse_moe"
GATE_UP, DOWN = (Stored(f"{MOE}.experts.{name}_proj", weight="") for name in ("gate_up", "down"))
WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "mixer_norm": "input_layernorm",
        "mixer.{q,k,v,o}": "self_attn.{}_proj",
        **mamba2_weights("mixer", "mamba"),
        "mlp_norm": "post_attention_layernorm",
        "shared.{gate,up}": "shared_mlp.input_linear",
        "shared.down": "shared_mlp.output_linear",
        "experts.router": [f"{MOE}.router.layer", f"{MOE}.router"],
        "experts.{gate,up}": [f"{MOE}.input_linear", GATE_UP],
        "experts.down": [f"{MOE}.output_linear", DOWN],
    },
)

GRANITEMOEHYBRID = Architecture(
    entry_class=GraniteMoeHybridForCausalLM,
    config=GraniteMoeHybridConfig,
    weights=WEIGHTS,
    model_type="granitemoehybrid",
    examples=examples.GRANITEMOEHYBRID,
)
