"""The source of a weight map that lists every stored tensor, in both layouts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, takewhile
from typing import NamedTuple

from archzoo_conformance.scaffold.port.pairing import Modules, Pair, similarity
from archzoo_conformance.scaffold.port.tensors import Checkpoint, Part, Path

_LINE = 88
"""The room for an entry, in a map that a function returns."""
_NO_MODULE = "TODO: the model has no modules for these tensors yet. Add them, under any names."
_NO_TENSOR = "TODO: no stored tensor was found for these modules. Map them, or remove them:"


class Way(NamedTuple):
    """One layout's names for a rule's modules: one each, or one for all."""

    names: tuple[str, ...]
    options: str
    """Further arguments of `Stored`."""


@dataclass(frozen=True)
class Rule:
    in_block: bool
    ours: tuple[str, ...]
    ways: tuple[Way, ...]
    exists: bool
    """Whether the model has those modules."""


class MapSource:
    """It gathers the tensors of one example after another."""

    def __init__(self, groups: str | None) -> None:
        """`groups` is the expression for how often q, k and v take turns, if they are fused."""
        self.rules: list[Rule] = []
        self.guessed: list[str] = []
        """Stored modules that only their shape and a likeness of names gave a place."""
        self._groups = groups
        self._blocks: dict[str, None] = {}
        self._seen: set[Path] = set()
        self._modules: dict[Path, None] = {}

    def add(self, checkpoint: Checkpoint, modules: Modules, pairs: Mapping[Path, Pair]) -> None:
        published, held = checkpoint.published, checkpoint.held
        self._blocks |= dict.fromkeys((published.blocks, held.blocks))
        self._modules |= dict.fromkeys(modules.parts)
        taken = {Path(rule.in_block, name) for rule in self.rules for name in rule.ours}
        rules = {}
        for path, part in published.parts.items():
            found = pairs.get(path)
            if path in self._seen:
                continue
            if found and not any(path._replace(name=name) in taken for name in found.ours):
                rules[path] = self._paired(path, part, found, modules)
                self.guessed += [] if found.seen else [path.name]
            else:
                rules[path] = self._unpaired(path, part)
        for old, new in checkpoint.conversions:
            if all(path in rules for path in old) and (len(old) > 1) <= all(
                len(rules[path].ours) == 1 for path in old
            ):
                merged = _converted([rules[path] for path in old], checkpoint, old, new)
                if merged is not None:
                    rules = {path: rule for path, rule in rules.items() if path not in old}
                    rules[old[0]] = merged
                    self._seen.update(old, new)
        for path, part in held.parts.items():
            if path not in self._seen and path not in published.parts:
                rules[path] = self._unpaired(path, part)
        self._seen.update(rules)
        for rule in rules.values():
            self._append(rule)

    @property
    def without_module(self) -> list[str]:
        return [name for rule in self.rules if not rule.exists for name in rule.ways[0].names]

    @property
    def without_tensor(self) -> list[str]:
        filled = {
            Path(rule.in_block, name.removesuffix(".weight"))
            for rule in self.rules
            for name in rule.ours
        }
        return [path.name for path in self._modules if path not in filled]

    def text(self, config_class: str, ignore: list[str]) -> tuple[str, str]:
        """The source, and the name that it defines."""
        places = [json.dumps(place) for place in self._blocks]
        blocks = places[0] if len(places) == 1 else f"[{', '.join(places)}]"
        model, block = ("\n".join(self._lines(in_block)) for in_block in (False, True))
        model = f"\n{model}\n" if "#" in model else model.replace("\n", " ").removesuffix(",")
        skipped = f"ignore={json.dumps(ignore)},\n" if ignore else ""
        call = f"WeightMap(\n{{{model}}},\nblocks={blocks},\nblock={{\n{block}\n}},\n{skipped})"
        spare = self.without_tensor
        note = f"# {_NO_TENSOR}\n# {', '.join(spare)}\n" if spare else ""
        if "groups=" in call:
            return (
                f"{note}def weights(c: {config_class}) -> WeightMap:\n    return {call}",
                "weights",
            )
        return f"{note}WEIGHTS = {call}", "WEIGHTS"

    def _paired(self, path: Path, part: Part, found: Pair, modules: Modules) -> Rule:
        ours, own = found.ours, modules.parts[path._replace(name=found.ours[0])]
        others = (other for other, its in modules.parts.items() if not its.weight)
        if own.weight and any(other.name.rpartition(".")[0] == ours[0] for other in others):
            ours = (f"{ours[0]}.weight",)  # or its other parameters would follow it
        elif own.weight:
            options = _options(part, found.transposed)
            if self._groups and len(ours) > 2:
                options += f", groups={self._groups}"
            return Rule(path.in_block, ours, (Way((path.name,), options),), True)
        return Rule(path.in_block, ours, (Way((path.name + part.weight,), ""),), True)

    def _unpaired(self, path: Path, part: Part) -> Rule:
        stacked = len(part.shape) > 1
        way = Way((path.name,), _options(part, False) if stacked else "")
        return Rule(path.in_block, (_suggested(path.name),), (way,), False)

    def _append(self, rule: Rule) -> None:
        """A suggested name must not be that of a real module, nor of another suggestion."""
        if not rule.exists:
            taken = {path.name for path in self._modules}
            taken |= {name for other in self.rules for name in other.ours}
            while taken.intersection(rule.ours):
                rule = replace(
                    rule, ours=tuple(re.sub(r"(\w+)$", r"other_\1", n) for n in rule.ours)
                )
        self.rules.append(rule)

    def _lines(self, in_block: bool) -> Iterator[str]:
        order = [path.name for path in self._modules]

        def place(rule: Rule) -> int:
            name = rule.ours[0].removesuffix(".weight")
            return order.index(name) if name in order else len(order)

        rules = sorted((rule for rule in self.rules if rule.in_block == in_block), key=place)
        yield from map(_line, _grouped([rule for rule in rules if rule.exists]))
        if rest := [rule for rule in rules if not rule.exists]:
            yield f"# {_NO_MODULE}"
            yield from map(_line, _grouped(rest))


def _converted(
    rules: Sequence[Rule], checkpoint: Checkpoint, old: Sequence[Path], new: Sequence[Path]
) -> Rule | None:
    """The rules for some published tensors as one, with the layout that transformers holds."""
    first, exists = rules[0], any(rule.exists for rule in rules)
    ours = tuple(name for rule in rules for name in rule.ours)
    if len(new) > 1 and not exists:
        ours = tuple(_suggested(path.name) for path in new)
    if len(new) not in (1, len(ours)) or first.in_block != new[0].in_block:
        return None
    if len(old) == 1 < len(new) and exists:  # the names of the pieces show a fused tensor's order
        ours = max(permutations(ours), key=lambda order: _likeness(order, new))
    before, after = checkpoint.published.parts[old[0]], checkpoint.held.parts[new[0]]
    (way,) = first.ways
    published = Way(tuple(rule.ways[0].names[0] for rule in rules), way.options)
    if len(after.shape) < 2 or way.names[0] != old[0].name:
        alone = not (before.weight and after.weight) or way.names[0] != old[0].name
        held = Way(tuple(path.name + (after.weight if alone else "") for path in new), "")
    else:
        turned = before.shape[-1] != after.shape[-1]
        options = _options(after, turned != ("transposed" in way.options))
        held = Way(tuple(path.name for path in new), options)
    return Rule(first.in_block, ours, (published, held), exists)


def _likeness(ours: Sequence[str], stored: Sequence[Path]) -> float:
    return sum(similarity(path.name, name) for name, path in zip(ours, stored, strict=True))


def _options(part: Part, transposed: bool) -> str:
    options = "" if part.weight else ', weight=""'
    options += "" if part.bias in (None, ".bias") else f', bias="{part.bias}"'
    return options + ", transposed=True" * transposed


def _suggested(stored: str) -> str:
    name = re.sub(r"^(model|transformer|backbone)\.|\.\{e\}|_proj\b", "", stored)
    return re.sub(r"^(self_attn|self_attention|attention)\.", "attn.", name)


def _grouped(rules: Sequence[Rule]) -> Iterator[Rule]:
    """Modules of one parent share a line where their stored names repeat their own."""
    groups: dict[object, list[Rule]] = {}
    for index, rule in enumerate(rules):
        parent, _, word = rule.ours[0].rpartition(".")
        pattern = rf"(?<=\.){re.escape(word)}(?=(_proj)?$)"
        forms = tuple((re.sub(pattern, "{}", way.names[0]), way.options) for way in rule.ways)
        alike = parent and len(rule.ours) == 1 and all("{}" in form for form, _ in forms)
        group = groups.setdefault((parent, forms) if alike else index, [])
        if group and any(
            len(_braced(way.names)[0]) > _LINE / 2 for way in _joined([*group, rule]).ways
        ):
            groups[index] = [rule]
        else:
            group.append(rule)
    return map(_joined, groups.values())


def _joined(rules: Sequence[Rule]) -> Rule:
    ways = tuple(
        Way(tuple(name for way in same for name in way.names), same[0].options)
        for same in zip(*(rule.ways for rule in rules), strict=True)
    )
    return replace(rules[0], ours=tuple(name for rule in rules for name in rule.ours), ways=ways)


def _line(rule: Rule) -> str:
    ours, words = _braced(rule.ours)
    sources = []
    for way in rule.ways:
        name = json.dumps(_braced(way.names, words)[0])
        sources.append(f"Stored({name}{way.options})" if way.options else name)
    if len(sources) == 1 and len(ours + sources[0]) > _LINE - 6 and not rule.ways[0].options:
        return f"{json.dumps(ours)}: (\n{sources[0]}\n),"
    value = sources[0] if len(sources) == 1 else f"[{', '.join(sources)}]"
    return f"{json.dumps(ours)}: {value},"


def _common_start(names: Sequence[str]) -> str:
    same = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in same)


def _braced(names: Sequence[str], known: Sequence[str] = ()) -> tuple[str, list[str]]:
    """`a.{b,c}_d` and its words, for `a.b_d` and `a.c_d`. Words that are `known` become `{}`."""
    if len(names) == 1:
        return names[0], []
    before = re.sub(r"[^._]*$", "", _common_start(names))
    reversed_rests = [name.removeprefix(before)[::-1] for name in names]
    after = re.sub(r"[^._]*$", "", _common_start(reversed_rests))[::-1]
    words = [name.removeprefix(before).removesuffix(after) for name in names]
    return f"{before}{{{'' if words == list(known) else ','.join(words)}}}{after}", words
