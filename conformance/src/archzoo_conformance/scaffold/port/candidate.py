"""A port of a family that starts from the model of one installed family."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from archzoo import Architecture, WeightMap, testing
from archzoo_conformance.scaffold.port import pairing
from archzoo_conformance.scaffold.port.adaptations import Edit
from archzoo_conformance.scaffold.port.config_source import ConfigSource
from archzoo_conformance.scaffold.port.excerpt import CONFIG, ENTRY, PREFIX, Excerpt
from archzoo_conformance.scaffold.port.family import Family
from archzoo_conformance.scaffold.port.map_source import MapSource
from archzoo_conformance.scaffold.port.pairing import Modules, Names, Pair
from archzoo_conformance.scaffold.port.samples import Sample
from archzoo_conformance.scaffold.port.tensors import Path

_IMPORTS = """\
from typing import Annotated, Any, ClassVar, Literal
from pydantic import Field, model_validator
from archzoo import Architecture, Config, Stored, WeightMap, WindowedConfig, key
from archzoo.layers import MLP, LayerNorm, RopeKeys, RopeSpec
"""
"""All that the config and the map may need. Formatting removes the rest."""
_UNBUILT: tuple[Modules, dict[Path, Pair]] = Modules({}, []), {}
_NO_MAP = WeightMap({}, blocks="{i}", block={})


@dataclass(frozen=True)
class Candidate:
    family: Family
    samples: Sequence[Sample]
    origin: Architecture
    excerpt: Excerpt
    config: ConfigSource
    names: Names
    """What any installed family calls each module."""
    chosen: Mapping[str, str] = field(default_factory=dict)
    """Among `config.choices`; by default the first."""
    edits: Sequence[Edit] = ()
    interleaved: bool = False
    groups: str | None = None

    def choosing(self, name: str, expression: str) -> "Candidate":
        return replace(self, chosen={**self.chosen, name: expression})

    @cached_property
    def fits(self) -> list[float]:
        """How well the tensors of each sample fit; 0 where the model cannot be built."""
        return [
            0.0 if found is None else pairing.fit(found[0], sample.checkpoint.published, found[1])
            for sample, found in zip(self.samples, self._paired, strict=True)
        ]

    @cached_property
    def score(self) -> float:
        """Tensors count most, and the kinds of layers. Then come descent, names and brevity."""
        if (first := self._paired[0]) is None:
            return -1.0
        config, pairs = self.config, first[1].values()
        known = sum(pair.known for pair in pairs) / max(len(pairs), 1)
        keys = len(config.read) - len(config.choices) + 4 * config.rope_agrees
        fit = (self.fits[0] + sum(self.fits) / len(self.fits)) / 2
        descent = self.origin.model_type.removesuffix("_text") in self.family.parents
        original = "__init__" in vars(self.origin.entry_class)
        return (
            fit
            - 0.2 * self._strange_layers
            + 0.04 * descent
            + 0.005 * original
            + 0.1 * known
            + 0.015 * keys
            - 2e-5 * len(self.model)
            - 0.01 * len(self.edits)
        )

    @property
    def _strange_layers(self) -> int:
        """Where few tensors pair up, their fit cannot tell that a model has the wrong layers."""
        sample = self.samples[0]
        norms = {kind for kind in ("LayerNorm", "RMSNorm") if re.search(rf"{kind}[(.]", self.model)}
        experts = ("Experts(" in self.model) != sample.has_experts
        return experts + bool(sample.norms and norms - sample.norms)

    @cached_property
    def matched(self) -> int:
        """How many of the samples have the reference's logits, given that the first does."""
        if self.fits[0] < 1:
            return 0
        try:
            scope = _run(self.source)
        except Exception:  # a map that the pairs make no sense in
            return 0
        first, *rest = self.samples
        architecture = self._architecture(scope, scope[self.weights[1]])
        if not first.is_matched_by(architecture):
            return 0
        return 1 + sum(sample.is_matched_by(architecture) for sample in rest)

    @cached_property
    def map(self) -> MapSource:
        source = MapSource(self.groups)
        for sample, found in zip(self.samples, self._paired, strict=True):
            source.add(sample.checkpoint, *(found or _UNBUILT))
        return source

    @property
    def disagreements(self) -> tuple[list[str], list[str]]:
        """The modules that are wrong about having a bias, and those in the wrong blocks."""
        biases: dict[str, None] = {}
        blocks: dict[str, None] = {}
        for sample, found in zip(self.samples, self._paired, strict=True):
            modules, pairs = found or _UNBUILT
            for path, pair in pairs.items():
                ours = modules.parts[path._replace(name=pair.ours[0])]
                theirs = sample.checkpoint.published.parts[path]
                biases |= dict.fromkeys(pair.ours * ((ours.bias is None) != (theirs.bias is None)))
                blocks |= dict.fromkeys(pair.ours * (ours.blocks != theirs.blocks))
        return list(biases), list(blocks)

    @cached_property
    def weights(self) -> tuple[str, str]:
        return self.map.text(self.config_class, self.family.ignored)

    @property
    def config_class(self) -> str:
        return f"{self.family.prefix}Config"

    @property
    def source(self) -> str:
        """The imports, the config, the model and the weight map, not yet formatted."""
        return f"{self.model}\n\n\n{self.weights[0]}"

    @cached_property
    def model(self) -> str:
        chosen = {name: choices[0] for name, choices in self.config.choices.items()}
        parts = self.config.text(
            self.config_class, chosen | dict(self.chosen), self.edits, self.interleaved
        )
        text = "\n\n\n".join([_IMPORTS + "\n".join(sorted(self.excerpt.imports)), *parts])
        text = text.replace(CONFIG, self.config_class).replace(PREFIX, self.family.prefix)
        return text.replace(ENTRY, self.family.entry)

    @cached_property
    def _paired(self) -> list[tuple[Modules, dict[Path, Pair]] | None]:
        found: list[tuple[Modules, dict[Path, Pair]] | None] = [None] * len(self.samples)
        own, architecture = pairing.stored_names(self.origin, usual=True), None
        for index, sample in enumerate(self.samples):
            try:
                architecture = architecture or self._architecture(_run(self.model), _NO_MAP)
                modules = Modules.of(testing.blueprint(architecture, sample.config).module)
            except Exception:  # any plugin's code, on another family's config
                if index == 0:
                    break
                continue
            stored = sample.checkpoint.published
            found[index] = modules, pairing.pair(modules, stored, own, self.names)
        return found

    def _architecture(self, scope: Mapping[str, Any], weights: Any) -> Architecture:
        return Architecture(
            entry_class=scope[self.family.entry],
            config=scope[self.config_class],
            weights=weights,
            model_type=self.family.model_type,
        )


def _run(source: str) -> dict[str, Any]:
    scope: dict[str, Any] = {"__name__": __name__}
    exec(source, scope)
    return scope
