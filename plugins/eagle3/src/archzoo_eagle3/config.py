"""EAGLE-3's config.json: a flat Llama config with more keys, or the `speculators` package's."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from archzoo import WindowedConfig, key
from archzoo.layers import RopeSpec

CLASS_NAMES = (
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "Eagle3Qwen3ForCausalLM",
    "Eagle3Speculator",
    "Eagle3DraftModel",
)
_LAYER = "transformer_layer_config"


def claims(raw: Mapping[str, Any]) -> bool:
    """The first checkpoints call themselves Llama, and differ only in `draft_vocab_size`."""
    if (kind := raw.get("speculators_model_type")) is not None:
        return bool(kind == "eagle3")
    names = raw.get("architectures") or []
    if not isinstance(names, list):
        return False
    unmarked = names in ([], ["LlamaForCausalLM"]) and raw.get("draft_vocab_size") is not None
    return unmarked or any(name in CLASS_NAMES for name in names)


class Eagle3Config(WindowedConfig):
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 1
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rms_norm_eps: float = 1e-6
    rope: RopeSpec = RopeSpec()
    block_type: Literal["llama", "qwen3"] = Field("llama", validation_alias=f"{_LAYER}.model_type")

    draft_vocab_size: int | None = None
    target_hidden_size: int | None = None
    logit_scale: PositiveFloat = 1.0
    layer_inputs: list[NonNegativeInt] | None = key(None, "eagle_aux_hidden_state_layer_ids")
    layer_outputs: list[int] | None = key(None, "eagle_config.eagle_aux_hidden_state_layer_ids")
    norm_before_residual: bool = key(False, "eagle_config.norm_before_residual")
    norm_before_fc: bool = key(False, "eagle_config.norm_before_fc")
    fc_norm: bool = key(False, "eagle_config.fc_norm")
    norm_output: bool = key(False, "eagle_config.norm_output")

    use_aux_hidden_state: Literal[True] = key(True, "eagle_config.use_aux_hidden_state")
    use_input_layernorm_in_first_layer: Literal[True] = key(
        True, "eagle_config.use_input_layernorm_in_first_layer"
    )
    use_last_layernorm: Literal[True] = key(True, "eagle_config.use_last_layernorm")
    use_mtp_layernorm: Literal[False] = key(False, "eagle_config.use_mtp_layernorm")
    parallel_draft_step: Literal[1] = key(1, "eagle_config.parallel_draft_step")

    def slides(self, i: int) -> bool:
        return False

    @property
    def layers(self) -> list[int] | None:
        """The target's blocks whose inputs the draft reads, if the config says."""
        if self.layer_outputs:
            return [layer + 1 for layer in self.layer_outputs]
        return self.layer_inputs or None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        if (inner := raw.get(_LAYER)) is None:
            qwen = "Eagle3Qwen3ForCausalLM" in (raw.get("architectures") or ())
            return raw | {f"{_LAYER}.model_type": "qwen3" if qwen else "llama"}
        if not isinstance(inner, dict):
            raise ValueError(f"{_LAYER} must be an object, not {inner!r}")
        flat = raw | {name: value for name, value in inner.items() if name != "architectures"}
        return flat | {f"{_LAYER}.model_type": inner.get("model_type", "qwen3")}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.norm_before_fc and self.fc_norm:
            raise ValueError("norm_before_fc and fc_norm cannot both be set")
        if self.layer_inputs and self.layer_inputs != self.layers:
            raise ValueError(
                f"eagle_aux_hidden_state_layer_ids names the inputs of blocks {self.layer_inputs}, "
                f"but eagle_config's names the outputs of {self.layer_outputs}, which are other "
                "streams; remove the wrong one"
            )
        return self
