"""The weight map in both directions, and in each of its layouts."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from archzoo import testing
from archzoo.testing import some
from archzoo_conformance.checks import variants
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.errors import Missing, Skip
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.transformers_model import TransformersOracle
from archzoo_conformance.results import Result
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint


def cases(examples: Sequence[tuple[str, TinyCheckpoint]]) -> variants.Cases:
    seen = set()
    for label, tiny in examples:
        yield f"{label}, loaded and exported", partial(_round_trip, tiny)
        roles = testing.roles(tiny.plan)
        if (names := frozenset(roles)) in seen:
            continue
        seen.add(names)
        first = int(names == tiny.tensors.keys())  # transformers may save another than the first
        for way in range(first, max(len(ways) for ways in testing.rules(tiny.plan))):
            yield f"{label}, layout {way + 1} of the map", partial(_other_layout, tiny, way)
        if tiny.native is not None and isinstance(oracle := tiny.oracle, TransformersOracle):
            tensors = library.saved(oracle.model, original_format=False)
            if tensors.keys() != tiny.tensors.keys():
                yield f"{label}, as transformers holds it", partial(_in_memory, tiny, tensors)


def _round_trip(tiny: TinyCheckpoint) -> Result:
    """What comes back out is what went in, to the bit; a `transform` cannot be undone."""
    model, changed = tiny.load(PLAIN), testing.transformed(tiny.plan)
    unmatched = set(tiny.tensors)
    for way in range(max(len(ways) for ways in testing.rules(tiny.plan))):
        for name, tensor in testing.exported(model, way).items():
            stored = tiny.tensors.get(name)
            if name in changed or (stored is not None and torch.equal(tensor, stored.to(tensor))):
                unmatched.discard(name)
    if unmatched:
        reason = f"these tensors do not come back as stored: {some(sorted(unmatched))}"
        return Result(status="failed", reason=reason, reference=tiny.oracle.name)
    return Result(status="passed", reference=tiny.oracle.name)


def _other_layout(tiny: TinyCheckpoint, way: int) -> Result:
    exported = testing.exported(tiny.load(PLAIN), way)
    stored = {name: t.bfloat16() if t.is_floating_point() else t for name, t in exported.items()}
    try:
        return variants.compare(tiny, tiny.config, stored)
    except Missing as error:
        raise Skip(f"the reference does not read this layout: {error}") from error


def _in_memory(tiny: TinyCheckpoint, tensors: Mapping[str, Tensor]) -> Result:
    """The names of `state_dict()`, which some trainers save."""
    known = {b.name for ways in testing.rules(tiny.plan) for way in ways for b in way}
    if unknown := sorted(tensors.keys() - known):
        raise Skip(f"the weight map has no layout with {some(unknown, 2)}")
    return variants.compare(tiny, tiny.config, tensors)
