"""What a plugin registers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from archzoo.errors import ArchzooError, BadCheckpoint, BadRequest, Unsupported, describe
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.draft_lm import DraftLM
from archzoo.registry import wrappers
from archzoo.registry.config import Config
from archzoo.registry.limits import check_limits
from archzoo.registry.reader import StoredTensor
from archzoo.registry.weight_map import WeightMap

API_VERSION = 1
"""The newest plugin API that this core speaks. It speaks all earlier ones too."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Mtp:
    """The multi-token prediction layer in a family's checkpoints, for `draft="mtp"`."""

    entry_class: type[DraftLM]
    """Built from the family's config. Its embedding and its head are the model's own."""
    weights: WeightMap | Callable[[Any], WeightMap]
    reference: str | None = None
    """`module:function`, unless transformers reads the layer. Only conformance imports it."""

    def __post_init__(self) -> None:
        if not (isinstance(self.entry_class, type) and issubclass(self.entry_class, DraftLM)):
            raise BadRequest(f"entry_class must be a subclass of DraftLM, not {self.entry_class}")
        if not (isinstance(self.weights, WeightMap) or callable(self.weights)):
            raise BadRequest(f"weights must be a WeightMap, not {self.weights!r}")


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    """One family of checkpoints and the code that runs it."""

    entry_class: type[CausalLM]
    """Built from the config. Its name is the one in config.json's `architectures`."""
    config: type[Config]
    weights: WeightMap | Callable[[Any], WeightMap]
    """The weight map, or a function from the config to it."""
    model_type: str
    examples: Sequence[Mapping[str, Any]] = ()
    """Tiny configs, as config.json would hold them, from which conformance builds its models."""
    class_names: Sequence[str] = ()
    """Further names under which `architectures` lists this family."""
    model_types: Sequence[str] = ()
    """Further values of `model_type`, such as a multimodal wrapper's.

    One that the entry class is not named after counts only along with one of the class names.
    """
    reference: str | None = None
    """`module:function`, for a family that transformers lacks. Only conformance imports it."""
    mtp: Mtp | None = None
    checked_on: Sequence[str] = ()
    """Published checkpoints on which `archzoo check` has passed. `archzoo list` shows them."""
    api_version: int = 1
    """The plugin API that this was written against."""
    plugin: str = ""
    """The name of the plugin that registered it; the registry fills this in."""

    def __post_init__(self) -> None:
        if self.api_version > API_VERSION:
            raise Unsupported(
                f"{self.model_type} needs plugin API {self.api_version}, but this archzoo-core "
                f"speaks {API_VERSION}; upgrade archzoo-core"
            )
        for name, base in ("entry_class", CausalLM), ("config", Config):
            value = getattr(self, name)
            if not (isinstance(value, type) and issubclass(value, base)):
                raise BadRequest(f"{name} must be a subclass of {base.__name__}, not {value!r}")
        if not (isinstance(self.weights, WeightMap) or callable(self.weights)):
            raise BadRequest(f"weights must be a WeightMap, not {self.weights!r}")
        if not (isinstance(self.model_type, str) and self.model_type):
            raise BadRequest(f"model_type must be a name, not {self.model_type!r}")
        if any(isinstance(n, str) for n in (self.class_names, self.model_types, self.checked_on)):
            raise BadRequest("class_names, model_types and checked_on take lists of names")
        if not isinstance(self.mtp, Mtp | None):
            raise BadRequest(f"mtp must be an Mtp, not {self.mtp!r}")

    @property
    def names(self) -> tuple[str, ...]:
        """Every class name that it answers to, its own first."""
        return (self.entry_class.__name__, *self.class_names)

    def _parse(self, raw: Mapping[str, Any]) -> Config:
        """Core takes the language model out of a wrapper that the plugin does not claim."""
        claimed = raw.get("model_type") in (self.model_type, *self.model_types)
        return self.config._parse(raw, None if claimed else wrappers.known(raw))

    def _build(self, config: Config) -> CausalLM:
        """The model's structure, with no memory for weights."""
        construct: Callable[..., CausalLM] = self.entry_class
        try:
            for own in config, *config._layers.values():
                check_limits(dict(own))
            model = construct(config)
            if config._wrapper is not None:
                config._wrapper.check_head(self.model_type, model.head)
            return model
        except ValidationError as error:
            raise BadCheckpoint(
                f"config.json does not fit {self.names[0]}: {describe(error)}"
            ) from error
        except (ArchzooError, ArithmeticError, RuntimeError) as error:  # torch raises the last
            specific = isinstance(error, ArchzooError) and type(error) is not ArchzooError
            kind = type(error) if specific else BadCheckpoint
            raise kind(f"config.json does not fit {self.names[0]}: {error}") from error

    def _weight_map(self, config: Config) -> WeightMap:
        own = self.weights if isinstance(self.weights, WeightMap) else self.weights(config)
        return (
            own
            if (wrapper := config._wrapper) is None
            else own._within(wrapper.towers, wrapper.renames)
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Draft(Architecture):
    """One family of drafts that read a target's hidden states. Its entry class is a `DraftLM`."""

    claims: Callable[[Mapping[str, Any]], bool]
    """Whether a config.json is this family's. Drafts often bear their target's names."""
    token_ids: Callable[[Any, Mapping[str, StoredTensor]], Tensor | None] | None = None
    """From the config and the stored tensors, the target's id for each of the head's outputs.

    None means that they are the same ids.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if not issubclass(self.entry_class, DraftLM):
            raise BadRequest(f"entry_class must be a subclass of DraftLM, not {self.entry_class}")
        if not callable(self.claims) or not (self.token_ids is None or callable(self.token_ids)):
            raise BadRequest("a Draft's claims and token_ids must be functions")
