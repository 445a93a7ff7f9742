"""Running a reference on edited configs, to see what moves its logits.

The weights here depend on a tensor's name and shape alone: not on the seed, nor on what the plugin
takes it for. So a plugin cannot hide a key, and every seed tries the same configs.
"""

import json
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from functools import cached_property, lru_cache
from math import prod, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archzoo import Architecture, ArchzooError, testing
from archzoo_conformance import tolerance
from archzoo_conformance.errors import Mismatch, one_line
from archzoo_conformance.keys import catalog, recording
from archzoo_conformance.keys.catalog import Key
from archzoo_conformance.keys.edits import DELETED, Changes, Config, edited
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.select import Reference
from archzoo_conformance.oracles.transformers_model import TransformersOracle
from archzoo_conformance.scenarios import Tokens
from archzoo_conformance.tiny_checkpoint import (
    MAX_PARAMETERS,
    SHORT,
    TinyCheckpoint,
    full_config,
    require_tiny,
)

_MOVED = 2e-3
"""The relative change in some token's logits that counts: far above what fp32 lets pass."""
_VOCABULARY = 24
DECODED = 3
"""Tokens that follow a prompt, where the reference's KV cache is in question."""
_TWIN = "twin."
"""Marks what a twin's class reads. That counts only if transformers has the family itself."""


class Run(NamedTuple):
    """What a reference made of a config that it accepts."""

    logits: Tensor | None
    """None if it is the plugin's own, and wants other tensors than the plugin has."""
    keys: dict[str, Key]
    reads: frozenset[str]
    shapes: dict[str, tuple[int, ...]]
    tables: dict[str, Any]
    """The dicts of transformers' config, such as `rope_parameters`, with their defaults."""
    rope_pairs: tuple[int, ...] = ()
    """How many frequencies its RoPE layers have, or else may have."""
    crashed: bool = False
    """It has no logits since torch raised an error, which may just be for a senseless value."""
    refused: bool = False
    """The plugin refuses the config, so its own reference ran on the example's tensors."""

    def named_in(self, message: str) -> list[str]:
        """Those of its keys that an error names."""
        words = set(re.findall(r"\w+", message))
        return [name for name in self.keys if name in words]

    def differs(self, other: "Run") -> bool:
        if self.logits is None or other.logits is None or self.logits.shape != other.logits.shape:
            return self.logits is not other.logits
        return _differ(self.logits, other.logits)


def _differ(logits: Tensor, others: Tensor) -> bool:
    return bool(tolerance.relative_errors(logits, others).max() > _MOVED)


class Weights(dict[tuple[str, tuple[int, ...]], Tensor]):
    """Random values for each name and shape. The small ones are kept."""

    def __missing__(self, key: tuple[str, tuple[int, ...]]) -> Tensor:
        name, shape = key
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {shape}".encode()))
        if len(shape) > 1:
            values = torch.randn(shape, generator=generator) * 1.2 / sqrt(shape[-1])
        else:
            values = torch.rand(shape, generator=generator) + (-0.5 if "bias" in name else 0.5)
        if prod(shape) <= 2**15:
            self[key] = values
        return values

    def like(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: self[name, tuple(t.shape)].to(t.dtype) if t.is_floating_point() else t
            for name, t in tensors.items()
        }


@lru_cache(1)
def _memory(architecture: Architecture) -> dict[str, Run | str]:
    """Kept for the next search, since pytest runs each check by itself."""
    return {}


class Runs:
    """One architecture's reference, which remembers each config's run."""

    def __init__(self, base: TinyCheckpoint) -> None:
        self._base = base
        self._runs = _memory(base.architecture)
        self._weights = Weights()
        self.accepted: set[str] = set()
        """The valid configs that this search has asked for, as JSON."""

    @cached_property
    def _tokens(self) -> Tokens:
        vocabulary = min(_VOCABULARY, testing.vocabulary(self._base.plan))
        return Tokens(tuple(i % vocabulary for i in _ids(self._base.room(SHORT))))

    def __call__(self, config: Config) -> Run | None:
        """None if the reference refuses the config, fails on it, or is no longer tiny."""
        run = self.attempt(config)
        return run if isinstance(run, Run) else None

    def attempt(self, config: Config) -> Run | str:
        """The run, or why there is none."""
        if (key := json.dumps(config, sort_keys=True)) not in self._runs:
            try:
                self._runs[key] = self._run(full_config(self._base.architecture, config))
            except Exception as error:  # the reference's code, on a config that may make no sense
                self._runs[key] = one_line(error)
        if isinstance(run := self._runs[key], Run):
            self.accepted.add(key)
        return run

    def decodes_otherwise(self, config: Config) -> bool | None:
        """Whether the KV cache moves the logits of transformers' class. None if it is not known."""
        base, ids = self._base, self._tokens.ids
        if not base.is_native:
            return None
        raw = full_config(base.architecture, config)
        parsed = Reference(base.architecture, raw, base.tensors).parsed
        oracle = TransformersOracle(native_model(parsed, self._weights), "", [])
        oracle.decodes_stepwise, tokens = True, Tokens(ids, len(ids) - DECODED)
        try:
            return _differ(oracle.logits(tokens), oracle.logits(Tokens(ids))[tokens.first :])
        except Exception:  # the reference's code, on a config that may make no sense
            return None

    def edit(self, config: Config, changes: Changes) -> Config:
        """Under no second spelling, and with the rest of a dict as the reference had it."""
        if (run := self(config)) is None:
            return edited(config, changes)
        result = dict(config)
        for name, value in changes.items():
            top = name.partition(".")[0]
            if top == "rope_parameters" and top in run.tables and result.pop("rope_scaling", None):
                result[top] = run.tables[top]
            if top != name and top in run.tables and not result.get(top) and value is not DELETED:
                result[top] = run.tables[top]
            aliases = run.keys[name].aliases if name in run.keys else ()
            result = edited(result, dict.fromkeys(aliases, DELETED) | {name: value})
        return result

    def _run(self, raw: Config) -> Run | str:
        with recording.recorded() as reads, warnings.catch_warnings(action="ignore"):
            run = (self._native if self._base.is_native else self._own)(raw, reads)
        finite = run.logits is None or run.logits.amax(-1).isfinite().all()
        return run if finite else "its logits are not finite"

    def _native(self, raw: Config, reads: recording.Reads) -> Run:
        base = self._base
        reference = Reference(base.architecture, raw, base.tensors)
        reads.clear()
        for fault in reference.faults:  # once it is mended, the keys that it turns on may matter
            if fault.mend is not None and fault.model_type in (None, raw["model_type"]):
                fault.when(recording.RecordingDict.of(raw))
        return native_run(
            reference.parsed, reference.config, self._tokens.ids, self._weights, reads
        )

    def _own(self, raw: Config, reads: recording.Reads) -> Run:
        """Only the plugin knows the tensors' shapes. If it refuses, the example's may do."""
        base, declined = self._base, False
        try:
            plan = testing.blueprint(base.architecture, raw)
        except Exception as error:  # a crash must not pass for the reference's refusal
            plan, declined = base.plan, isinstance(error, ArchzooError)
        require_tiny(plan.module)
        shapes = {name: role.shape for name, role in testing.roles(plan).items()}
        tensors = {name: self._weights[name, shape] for name, shape in shapes.items()}
        logits = reference = None
        crashed = False
        try:
            reference = Reference(base.architecture, raw, tensors, recording.RecordingDict.of)
            if reference.parsed is not None and reference.stands_in:
                recording.record(reference.parsed, _TWIN)
            oracle = reference.open(tensors, stray_head=not plan.module.head.tied)
            logits = oracle.logits(self._tokens)
        except Mismatch:
            if declined:
                raise
        except RuntimeError:  # plain torch checks no shapes, so this may be a mismatch too
            if plan is base.plan:
                raise
            crashed = True
        keys, tables = {}, {}
        theirs = {n.removeprefix(_TWIN): reads.pop(n) for n in list(reads) if n.startswith(_TWIN)}
        if reference is not None and reference.parsed is not None:
            recording.stop(reference.parsed)
            keys, tables = _keys_of_a_twin(reference, raw, theirs), _tables(reference.parsed)
        for name, key in catalog.of_function(base.reference.function, raw, reads).items():
            twin = keys.get(name, key)
            value = twin.value if key.value is None else key.value
            scaling = name.startswith("rope_scaling.") and "rope_parameters" in tables
            if not scaling and (name.partition(".")[0] not in tables or name not in keys):
                keys[name] = key._replace(value=value, hint=twin.hint)
        for table in tables.keys() & keys.keys():
            del keys[table]
        read = frozenset(reads | theirs)
        return Run(logits, keys, read, shapes, tables, (4, 8, 16), crashed, plan is base.plan)


def _keys_of_a_twin(reference: Reference, raw: Config, reads: recording.Reads) -> dict[str, Key]:
    """They are the family's own only where transformers' class for the family has them."""
    own = catalog.of_class(library.parse(raw), raw, reads) if reference.stands_in else {}
    passed_on = catalog.of_class(reference.parsed, reference.config, reads)
    return {
        n: own.get(n, key)._replace(value=key.value, default=MISSING, inherited=n not in own)
        for n, key in passed_on.items()
    }


def native_model(parsed: Any, weights: Weights) -> Any:
    """transformers' own class, unless it would not be tiny."""
    model = library.uninitialised(library.causal_class(parsed), parsed, MAX_PARAMETERS)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = weights[name, tuple(tensor.shape)].clone()
    return model


def native_run(
    parsed: Any, raw: Config, ids: Sequence[int], weights: Weights, reads: recording.Reads
) -> Run:
    """`reads` is the recording under way."""
    tables = _tables(parsed)
    recording.record(parsed)
    model = native_model(parsed, weights)
    with library.quiet(), torch.no_grad():
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    recording.stop(parsed)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    keys = catalog.of_class(parsed, raw, reads)
    return Run(logits, keys, frozenset(reads), shapes, tables, _rope_pairs(model))


def _ids(count: int) -> list[int]:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()


def _tables(parsed: Any) -> dict[str, Any]:
    held: Mapping[str, Any] = vars(parsed)
    tables = {k: v for k, v in held.items() if isinstance(v, dict) and not k.startswith("_")}
    return dict(json.loads(json.dumps(tables)))


def _rope_pairs(model: torch.nn.Module) -> tuple[int, ...]:
    return tuple({len(b): None for name, b in model.named_buffers() if name.endswith("inv_freq")})
