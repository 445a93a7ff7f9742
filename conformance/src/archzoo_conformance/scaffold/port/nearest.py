"""Choosing the installed family to start from, and the constants that its model then needs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice, product

from archzoo import Architecture, ArchzooError
from archzoo_conformance.scaffold.port import adaptations, pairing, roles
from archzoo_conformance.scaffold.port.candidate import Candidate
from archzoo_conformance.scaffold.port.config_source import ConfigSource, Keys
from archzoo_conformance.scaffold.port.excerpt import Entangled, Excerpt
from archzoo_conformance.scaffold.port.samples import Sample

_TUNED = 8
"""How many of the nearest families get their constants fitted, and their logits compared."""
_ADAPTED = 4
"""How many of those are edited too."""
_MOST_VARIANTS = 12
_SHAPELESS = "activation", "epsilon", "routing scale"


def choose(keys: Keys, samples: Sequence[Sample], installed: Sequence[Architecture]) -> Candidate:
    """The one that has the reference's logits for the most samples, or else fits best."""
    ranked = sorted(_candidates(keys, samples, installed), key=lambda c: -c.score)
    tuned = sorted(map(_fitted, ranked[:_TUNED]), key=lambda c: -c.score)
    tuned = sorted([*map(_adapted, tuned[:_ADAPTED]), *tuned[_ADAPTED:]], key=lambda c: -c.score)
    if not tuned or tuned[0].score < 0:
        raise ArchzooError(
            f"no installed family can be built at the sizes of {keys.family.model_type}; "
            "install more plugins, or leave out --from to start from a Llama-style model"
        )
    best = tuned[0]
    for candidate in tuned:
        for variant in islice(_variants(candidate), _MOST_VARIANTS):
            if variant.matched > best.matched:
                best = variant
            if best.matched == len(samples):
                return best
    return best


def _candidates(
    keys: Keys, samples: Sequence[Sample], installed: Sequence[Architecture]
) -> Iterator[Candidate]:
    packages = frozenset(item.entry_class.__module__.partition(".")[0] for item in installed)
    names: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for architecture in installed:
        for ours, stored in pairing.stored_names(architecture, usual=False).items():
            names[ours] |= stored
    window = keys.find("sliding_window")
    removed = adaptations.without(*["window"] * (not window), *["rotary"] * (not keys.has_rope))
    norms = adaptations.layer_norms() if samples[0].norms == {"LayerNorm"} else []
    for origin in installed:
        with suppress(Entangled, SyntaxError):
            excerpt = _excerpt(origin, packages, removed)
            config = ConfigSource(keys, excerpt)
            start = Candidate(keys.family, samples, origin, excerpt, config, names)
            edits = list(norms)
            if window and window not in config.read and "layer_types" not in keys.used:
                edits += adaptations.with_window(window)
            start = replace(start, interleaved=keys.family.interleaves and config.has_rope)
            edited = replace(start, edits=edits)
            yield start if edited.model == start.model else edited


@cache
def _excerpt(
    architecture: Architecture, packages: frozenset[str], edits: tuple[adaptations.Edit, ...]
) -> Excerpt:
    return Excerpt(architecture, packages, edits)


def _fitted(candidate: Candidate) -> Candidate:
    """With the constants under which its tensors fit best, such as those for biases."""
    for name, choices in candidate.config.choices.items():
        for expression in choices[1:]:
            if min(candidate.fits) < 1 and roles.role_of(name).name not in _SHAPELESS:
                other = candidate.choosing(name, expression)
                candidate = other if sum(other.fits) > sum(candidate.fits) else candidate
    return candidate


def _adapted(candidate: Candidate) -> Candidate:
    for alternatives in adaptations.for_tensors(candidate.config.switches):
        before = candidate
        for edits in alternatives:
            other = replace(before, edits=(*before.edits, *edits))
            if min(candidate.fits) < 1 and other.model != before.model:
                candidate = other if sum(other.fits) > sum(candidate.fits) else candidate
    return candidate


def _variants(candidate: Candidate) -> Iterator[Candidate]:
    """What no shape shows: RoPE's layout, a fused tensor's order, and the other constants."""
    if candidate.fits[0] < 1:
        return
    config = candidate.config
    free = {
        name: choices
        for name, choices in config.choices.items()
        if name not in candidate.chosen and not name.endswith("bias")
    }
    groups: list[str | None] = [None]
    if any(len(rule.ours) > 2 for rule in candidate.map.rules):
        groups += [f"c.{name}" for name in map(config.field_of, ("KV heads", "heads")) if name]
    layouts = [candidate.interleaved, not candidate.interleaved] if config.has_rope else [False]
    for values, interleaved, group in product(product(*free.values()), layouts, groups):
        chosen = {**candidate.chosen, **dict(zip(free, values, strict=True))}
        yield replace(candidate, chosen=chosen, interleaved=interleaved, groups=group)
