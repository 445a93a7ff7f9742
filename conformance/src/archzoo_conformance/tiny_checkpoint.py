"""A tiny checkpoint on disk, with its reference."""

import json
import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import archzoo
from archzoo import Architecture, ArchzooError, Draft, Model, testing
from archzoo_conformance import random_weights, tolerance
from archzoo_conformance.comparison import Target, compare
from archzoo_conformance.errors import Mismatch, Skip, one_line
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.oracles.select import Reference
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens

MAX_PARAMETERS = 5_000_000
SHORT = 48
"""Tokens that are enough to judge a config, since examples have small windows and lengths."""
_MAX_LENGTH = 256
# A family's default ids lie outside a tiny vocabulary.
_NO_SPECIAL_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
_layouts: dict[object, dict[str, tuple[int, ...]]] = {}


class Refused(ArchzooError):
    """The plugin declines a config, as it may any but its examples."""


class Crashed(Mismatch):
    """The plugin's code raises an error that is no refusal, as it builds a model."""


def full_config(architecture: Architecture, config: Mapping[str, Any]) -> dict[str, Any]:
    """An example as a whole config.json."""
    names = {"model_type": architecture.model_type, "architectures": [architecture.names[0]]}
    return dict(json.loads(json.dumps(names | _NO_SPECIAL_TOKENS | dict(config))))


class TinyCheckpoint:
    """Where the reference is transformers' own class, that class says which tensors are stored."""

    def __init__(
        self,
        architecture: Architecture,
        config: Mapping[str, Any],
        seed: int,
        tensors: Mapping[str, Tensor] | None = None,
        max_length: int = _MAX_LENGTH,
    ) -> None:
        self.architecture, self.seed = architecture, seed
        self.config: dict[str, Any] = json.loads(json.dumps(dict(config)))
        self.raw = full_config(architecture, config)
        try:
            self.plan = testing.blueprint(architecture, self.raw)
        except ArchzooError as error:
            raise Refused(f"the plugin refuses the config: {error}") from error
        except Exception as error:
            raise Crashed(one_line(error)) from error
        self._require_tiny()
        self._max_length = min(self.plan.max_positions or max_length, max_length)
        self.tensors = random_weights.weights(self.plan, seed) if tensors is None else dict(tensors)
        if tensors is None and self.is_native:
            shapes = _layout(self.reference.parsed)
            if shapes != {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}:
                self.tensors = random_weights.weights(self.plan, seed, shapes)
        self._models: dict[object, Model] = {}
        self._folder = TemporaryDirectory(prefix="archzoo-", ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name)
        (self.folder / "config.json").write_text(json.dumps(self.raw))
        save_file(self._stored(), self.folder / "model.safetensors")

    def variant(
        self, config: Mapping[str, Any], tensors: Mapping[str, Tensor] | None = None, **more: int
    ) -> Self:
        return type(self)(self.architecture, config, self.seed, tensors, **more)

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.architecture, self.raw, self.tensors)

    @cached_property
    def oracle(self) -> Oracle:
        return self.reference.open(self.tensors, stray_head=not self.plan.module.head.tied)

    @property
    def is_native(self) -> bool:
        """Whether the reference is transformers' own class, as it is."""
        return self.reference.given is None

    @property
    def native(self) -> Any:
        """The config as transformers holds it, if the reference is the family's own class."""
        given = self.reference.given
        same = given is None or self.reference.config.get("model_type") == self.raw["model_type"]
        return self.reference.parsed if same else None

    def tokens(self, label: object, length: int) -> tuple[int, ...]:
        """The same ids for the same seed and label."""
        count = testing.vocabulary(self.plan)
        if not isinstance(self.architecture, Draft):  # decoding is forced to these ids
            count = min(count, self.plan.module.head.outputs)
        vocabulary = range(count)
        return tuple(random.Random(f"{self.seed} {label}").choices(vocabulary, k=length))

    def room(self, wanted: int) -> int:
        """The longest sequence, up to `wanted`, that both sides can take and continue."""
        length = min(wanted, self._max_length - 1)
        stated = self.plan.config.max_position_embeddings
        if length > stated:  # dynamic rotary begins only here, but a table of positions ends
            try:
                self.oracle.logits(Tokens((0,) * length))
            except (IndexError, RuntimeError):
                return stated
        return length

    def options(self, target: Target, scenario: Scenario) -> dict[str, Any]:
        """The arguments of `archzoo.load`."""
        return {
            "source": self.folder,
            "device": target.device,
            "dtype": target.dtype,
            "plugin": self.architecture,
            "backend": target.backend,
            "max_batch_tokens": scenario.max_batch_tokens,
            "cache_tokens": scenario.cache_tokens or 4 * self._max_length,
            "max_length": self._max_length,
            "deterministic": scenario.deterministic,
        }

    def load(self, target: Target, scenario: Scenario | None = None) -> Model:
        """One model for each set of options, kept until `unload`."""
        scenario = scenario or Scenario([])
        key = target, scenario.max_batch_tokens, scenario.cache_tokens, scenario.deterministic
        if key not in self._models:
            self._models[key] = model = archzoo.load(**self.options(target, scenario))
            testing.poison_cache(model)
        return self._models[key]

    def compare(self, target: Target, scenario: Scenario, trace: bool | None = None) -> Result:
        result = self._compare(target, scenario, trace)
        tolerance.require_meaningful(result.verdict)
        return result

    def greedy(self, target: Target, prompt: Sequence[int], count: int) -> list[int]:
        with testing.skipping_rows(model := self.load(target)):
            return model.generate([prompt], count, ignore_eos=True)[0].token_ids

    def unload(self) -> None:
        while self._models:
            self._models.popitem()[1].close()

    def _compare(self, target: Target, scenario: Scenario, trace: bool | None) -> Result:
        for tokens in scenario.sequences:  # first, so that nothing is run that cannot be judged
            self.oracle.logits(tokens)
        return compare(self.load(target, scenario), self.oracle, scenario, trace)

    def _stored(self) -> dict[str, Tensor]:
        return self.tensors

    def _require_tiny(self) -> None:
        """A plugin that is large where transformers' class is tiny has misread a size."""
        try:
            require_tiny(self.plan.module)
        except Skip as large:
            try:
                reference = Reference(self.architecture, self.raw, {})
            except Mismatch:  # the plugin's own, which wants tensors
                raise large from None
            if reference.given is not None:
                raise
            require_tiny(theirs := library.skeleton(reference.parsed))
            counts = (
                f"{_count(self.plan.module):,} parameters, and the reference {_count(theirs):,}"
            )
            raise Mismatch(f"the plugin has {counts}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unload()
        self._folder.cleanup()


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def require_tiny(model: nn.Module) -> None:
    if (count := _count(model)) > MAX_PARAMETERS:
        raise Skip(f"{count:,} parameters are not tiny; the most is {MAX_PARAMETERS:,}")


def _layout(parsed: Any) -> dict[str, tuple[int, ...]]:
    """The names and shapes that transformers saves."""
    model = library.skeleton(parsed)
    require_tiny(model)
    shapes = tuple(
        (name, t.shape) for name, t in chain(model.named_parameters(), model.named_buffers())
    )
    if (key := (type(parsed), shapes)) not in _layouts:
        with library.quiet(), torch.no_grad():
            model.to_empty(device="cpu").tie_weights()
        _layouts[key] = {name: tuple(t.shape) for name, t in library.saved(model).items()}
    return _layouts[key]
