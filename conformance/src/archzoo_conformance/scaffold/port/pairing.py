"""Which stored tensors fill which of a model's modules: by shape, and then by name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from typing import NamedTuple

from archzoo import Architecture, CausalLM, testing
from archzoo_conformance.keys.edits import last_name
from archzoo_conformance.scaffold.port.tensors import Layout, Part, Path

Names = Mapping[tuple[str, ...], set[str]]
"""For some of our modules, the names under which they are stored together."""

_SYNONYMS = {
    r"self_attn|self_attention|attention|attn": "attn",
    r"feed_?forward|ffn|block_sparse_moe|moe": "mlp",
    r"layer_?norm|\bln": "norm",
    r"experts\.fc1": "experts.gate_up",
    r"input_linear": "experts.gate_up",
    r"output_linear": "experts.down",
    r"router\.layer": "gate",
    r"^fc": "mlp.fc",
    r"fc_?1|fc_in|c_fc": "up",
    r"fc_?2|fc_out": "down",
    r"query_key_value|wqkv": "qkv",
    r"out_proj|attn_out$": "o",
    r"att_proj": "qkv",
    r"(mlp\.)?ff_proj": "mlp.gate_up",
    r"(mlp\.)?ff_out": "mlp.down",
    r"\bw1\b": "gate",
    r"\bw3\b": "up",
    r"\bw2\b": "down",
    r"^share_expert": "mlp.shared_experts",
    r"_proj": "",
}
_ALIKE, _VERY_ALIKE = 0.4, 0.8
"""How similar two names must be for their shapes to pair them; more if they are transposed, or in
other blocks."""


class Pair(NamedTuple):
    ours: tuple[str, ...]
    """Several if they are fused."""
    transposed: bool
    known: bool
    """Whether the family that the model is from has that name for them too."""
    seen: bool
    """Whether any installed family has."""


@dataclass(frozen=True)
class Modules:
    """A model's parts, and those that are one matrix."""

    parts: dict[Path, Part]
    fused: list[tuple[Path, ...]]

    @classmethod
    def of(cls, model: CausalLM) -> "Modules":
        slots = list(testing.slices_of(model))
        layout = Layout.of({slot.name: slot.shape() for slot in slots}, "blocks")
        matrices = defaultdict(list)
        for slot in slots:
            if slot.attribute == "weight":
                matrices[slot.module].append(layout.locate(slot.name.removesuffix(".weight"))[0])
        fused = dict.fromkeys(tuple(paths) for paths in matrices.values() if len(paths) > 1)
        return cls(layout.parts, list(fused))

    def units(self) -> Iterator[tuple[tuple[Path, ...], tuple[int, ...]]]:
        """Whatever may be one stored tensor, with its shape."""
        for path, part in self.parts.items():
            yield (path,), part.shape
        for paths in self.fused:
            *stack, _, inputs = self.parts[paths[0]].shape
            yield paths, (*stack, sum(self.parts[path].shape[-2] for path in paths), inputs)


@cache
def stored_names(architecture: Architecture, usual: bool) -> Names:
    """In the usual layout, or in all."""
    names = defaultdict(set)
    for example in architecture.examples:
        try:
            rules = testing.rules(testing.blueprint(architecture, example))
        except Exception:  # a port that is under way, say
            continue
        for binding in (
            b for ways in rules for way in ways[: 1 if usual else None] for b in way if not b.expert
        ):
            ours = tuple(_within_block(slot.name) for slot in binding.slots)
            names[ours].add(_within_block(re.sub(r"experts\.0\.", "experts.{e}.", binding.name)))
    return names


def pair(modules: Modules, stored: Layout, own: Names, others: Names) -> dict[Path, Pair]:
    """`own` are the names in the family that the model is from, and `others` those in any."""
    ranked = []
    for paths, shape in modules.units():
        ours = tuple(path.name for path in paths)
        turned = (*shape[:-2], *shape[:-3:-1]) if len(shape) > 1 else shape
        for path, part in stored.parts.items():
            if path.in_block != paths[0].in_block or part.shape not in (shape, turned):
                continue
            known = path.name in own.get(ours, ())
            hints = (*own.get(ours, ()), ours[0] + "".join(n.rpartition(".")[2] for n in ours[1:]))
            score = max(similarity(path.name, hint) for hint in hints)
            seen = any(_same_name(path, name) for name in others.get(ours, ()))
            together = part.blocks == modules.parts[paths[0]].blocks
            alike = score >= (_ALIKE if part.shape == shape else _VERY_ALIKE)
            if seen or (alike and (together or score >= _VERY_ALIKE)):
                score += 2 * known + seen + 0.2 * (part.shape == shape) + 0.2 * together
                ranked.append((score, path, paths, Pair(ours, part.shape != shape, known, seen)))
    pairs: dict[Path, Pair] = {}
    taken: set[Path] = set()
    for _, path, paths, found in sorted(ranked, key=lambda item: -item[0]):
        if path not in pairs and taken.isdisjoint(paths):
            pairs[path] = found
            taken.update(paths)
    # A square matrix is stored as its neighbours are.
    turned_in = {path.name.partition(".")[0] for path, found in pairs.items() if found.transposed}
    for path, found in pairs.items():
        shape = stored.parts[path].shape
        if len(shape) > 1 and shape[-1] == shape[-2] and path.name.partition(".")[0] in turned_in:
            pairs[path] = found._replace(transposed=True)
    return pairs


def fit(modules: Modules, stored: Layout, pairs: Mapping[Path, Pair]) -> float:
    """1 if every tensor has a module and every module a tensor, down to 0."""
    agreed, filled = 0.0, 0
    for path, found in pairs.items():
        ours, theirs = modules.parts[path._replace(name=found.ours[0])], stored.parts[path]
        same_bias = (ours.bias is None) == (theirs.bias is None)
        agreed += 0.5 + 0.25 * same_bias + 0.25 * (ours.blocks == theirs.blocks)
        filled += len(found.ours)
    return agreed / (len(stored.parts) + len(modules.parts) - filled)


def _same_name(path: Path, name: str) -> bool:
    """Outside the blocks, whatever the model's own prefix is."""
    return path.name == name or (not path.in_block and last_name(path.name) == last_name(name))


def _within_block(tensor: str) -> str:
    return re.sub(r"^.*?\.\d+\.|\.(weight|bias)$", "", tensor)


@cache
def similarity(name: str, other: str) -> float:
    return SequenceMatcher(None, _plain(name), _plain(other)).ratio()


@cache
def _plain(name: str) -> str:
    for pattern, word in _SYNONYMS.items():
        name = re.sub(pattern, word, name.lower())
    return name
