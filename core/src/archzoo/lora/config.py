"""PEFT's adapter_config.json: the keys that change what an adapter's tensors mean."""

import re
from typing import Any

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError

from archzoo.checkpoint.source import Source
from archzoo.errors import BadCheckpoint, Unsupported, describe, some
from archzoo.quant.stored import matches

CONFIG = "adapter_config.json"
MERGE_IT = "merge it into its base with PEFT's merge_and_unload"
_UNSUPPORTED_KEYS = "lora_bias", "layer_replication", "alora_invocation_tokens"
_VARIANT = re.compile(r"use_\w+|\w+_config")
"""How PEFT and its forks name a variant of LoRA. One that is not listed below is refused."""
_KNOWN_VARIANTS = (
    "use_rslora",
    "use_dora",
    # These only steer initialisation or training.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "monteclora_config",
    "runtime_config",
    "velora_config",
)
_PLAIN_INITS = "true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"
"""The others, such as PiSSA and LoftQ, train the adapter on changed base weights."""


class AdapterConfig(BaseModel):
    """Keys that only choose modules or steer training are left out: the tensors say the rest."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    peft_version: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, source: Source) -> "AdapterConfig":
        raw = source.json(CONFIG)
        if raw is None:
            raise BadCheckpoint(f"{source.name} is not an adapter: it has no {CONFIG}")
        return cls.parse(raw, source.name)

    @classmethod
    def parse(cls, raw: dict[str, Any], name: str) -> "AdapterConfig":
        if unsupported := _unsupported(raw):
            raise Unsupported(
                f"the adapter {name} has {some(unsupported)}, which is not supported; " + MERGE_IT
            )
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise BadCheckpoint(f"{CONFIG} of {name}: {describe(error)}") from None

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        """For the path of a module, or of one of `target_parameters`."""
        rank = int(_first_match(self.rank_pattern, target, self.r))
        alpha = _first_match(self.alpha_pattern, target, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)

    def parameters_of(self, module: str) -> list[str]:
        """The paths that `target_parameters` would select, if the module had such parameters."""
        paths = {t: f"{module}.{t.rpartition('.')[2]}" for t in self.target_parameters or ()}
        return sorted({path for t, path in paths.items() if f".{path}".endswith(f".{t}")})

    def trained_tokens(self, module: str) -> list[int]:
        indices = self.trainable_token_indices or []
        if isinstance(indices, list):
            return indices
        return next((ids for name, ids in indices.items() if module.endswith(name)), [])

    def a_spans_last_axis(self, transposed: bool) -> bool | None:
        """Whether lora_A of stacked experts multiplies the stack's last axis, or its middle one.

        `transposed` stacks are [experts, in, out]. PEFT changed the rule in 0.19.0 and again in
        0.19.1, so the result is None for a development version that may lie on either side.
        """
        stated = self.peft_version or "0"  # written since 0.18
        version = tuple(map(int, re.findall(r"\d{1,6}", stated)[:3]))
        if "dev" in stated and (0, 18, 1) < version <= (0, 19, 1):
            return None
        if version < (0, 19):
            return False
        return transposed if version == (0, 19, 0) else not transposed


def _unsupported(raw: dict[str, Any]) -> list[str]:
    if (method := raw.get("peft_type") or "LORA") != "LORA":
        return [f"peft_type={method!r:.40}"]
    variants = [key for key in raw if _VARIANT.fullmatch(key) and key not in _KNOWN_VARIANTS]
    found = [key[:40] for key in (*variants, *_UNSUPPORTED_KEYS) if raw.get(key)]
    if str(init := raw.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        found.append(f"init_lora_weights={init!r:.40}")
    return found


def _first_match(
    patterns: dict[str, int] | dict[str, float] | None, path: str, default: float
) -> float:
    """A pattern must match the end of the path, from just after a dot."""
    found = (v for key, v in (patterns or {}).items() if matches(rf"(.*\.)?({key})$", path))
    return next(found, default)
