"""Nemotron-H's config.json, which lists its blocks by name or as a pattern of letters."""

from math import inf
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, PositiveInt, model_validator

from archzoo import Config, key
from archzoo_nemotron.mamba2 import StepLimit

Kind = Literal["linear_attention", "full_attention", "moe", "mlp", "mamba", "attention"]
_LETTERS: dict[str, Kind] = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_MAX_BLOCKS = 4096
_Kinds = Annotated[list[Kind], Field(max_length=_MAX_BLOCKS)]


class NemotronHConfig(Config):
    section = "text_config"

    vocab_size: int = 131072
    hidden_size: int = 4096
    layers_block_type: Annotated[_Kinds, Field(min_length=1)] | None = key(None, "layer_types")
    hybrid_override_pattern: str = Field("ME*-", pattern=r"^[ME*-]+$", max_length=_MAX_BLOCKS)
    mtp_layers_block_type: _Kinds | None = None
    mtp_hybrid_override_pattern: str | None = Field(
        "*E", pattern=r"^[ME*-]*$", max_length=_MAX_BLOCKS
    )
    max_position_embeddings: PositiveInt = 4096
    layer_norm_epsilon: Annotated[FiniteFloat, Field(ge=0)] = 1e-5
    tie_word_embeddings: Literal[False] = False

    num_attention_heads: int = 32
    num_key_value_heads: int | None = 8
    head_dim: int = 128
    attention_bias: Literal[False] = False
    sliding_window: None = None

    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = key(8, "mamba_n_groups")
    conv_kernel: int = key(4, "mamba_d_conv")
    mamba_hidden_act: str = "silu"
    time_step_limit: StepLimit = key((0.0, inf), "mamba_dt_limit")
    use_bias: bool = False
    use_conv_bias: bool = key(True, "mamba_conv_bias")

    intermediate_size: int = 21504
    mlp_hidden_act: str = "relu2"
    mlp_bias: bool = False

    n_routed_experts: int = key(8, "num_local_experts")
    num_experts_per_tok: int = 2
    moe_intermediate_size: int = 7688
    moe_shared_expert_intermediate_size: int = 7688
    moe_latent_size: PositiveInt | None = None
    n_group: int = 1
    topk_group: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: FiniteFloat = 1.0

    @model_validator(mode="before")
    @classmethod
    def _inside_omni(cls, raw: Any) -> Any:
        """Nemotron Omni is published with `llm_config` in place of `text_config`."""
        inner = raw.get("llm_config")
        return raw if inner is None else raw | {"text_config": inner}

    def kinds(self) -> list[Kind]:
        """transformers ignores `num_hidden_layers`, and prefers the list to the pattern."""
        return self.layers_block_type or [_LETTERS[c] for c in self.hybrid_override_pattern]

    def mtp_kinds(self) -> list[Kind]:
        pattern = self.mtp_hybrid_override_pattern or ""
        return self.mtp_layers_block_type or [_LETTERS[c] for c in pattern]
