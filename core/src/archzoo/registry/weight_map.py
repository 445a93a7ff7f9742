"""Where a checkpoint keeps each of a model's weights."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from itertools import count, cycle
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from archzoo.errors import BadRequest

_LIST = re.compile(r"\{([^{}]*,[^{}]*)\}")
_PLACEHOLDER = re.compile(r"\{[ies]\}")
CLASSIFIERS = "score", "classifier"
"""transformers' names for the head of a `...ForSequenceClassification`."""
T = TypeVar("T")


@dataclass(frozen=True)
class Stored:
    """A checkpoint module whose layout is not simply [out, in].

    Several of our modules mapped to one name are packed along its outputs, in the order given.
    """

    name: str
    _: KW_ONLY
    groups: int = 1
    """The packed parts take turns this many times: once a head for [q k v][q k v]..."""
    stacked: bool = False
    """The turns lie along a first axis of their own: [groups, rows of a turn, in]."""
    transposed: bool = False
    """Matrices are stored [in, out]."""
    flat: bool = False
    """The stack of experts is folded into the first axis."""
    weight: str = ".weight"
    """What follows `name` in the weight's tensor name."""
    bias: str = ".bias"
    """What follows `name` in the bias's tensor name."""
    transform: Callable[[Tensor], Tensor] | None = None
    """Applied to the stored weight, in fp32, as it is loaded."""
    rows: int | None = None
    """The matrix has only its first so many rows. The rest are padding, and load as zeros."""
    shards: int | tuple[str, ...] = 1
    """With `{s}` in the name, the table is stored in runs of rows: usually this many, all but the
    last of one length. Any other runs load too. Runs that are not numbered are listed by name."""

    def _shard_names(self, pattern: str) -> Iterator[str]:
        words = count() if isinstance(self.shards, int) else self.shards
        return (pattern.replace("{s}", str(word)) for word in words)

    @property
    def _as_is(self) -> bool:
        return self.transform is None and self.rows is None and not self.stacked


Source = str | Stored
Sources = Source | Sequence[Source]


class Entry(NamedTuple):
    """Some of our modules, and the one stored module that holds them."""

    ours: tuple[str, ...]
    stored: Stored


Rule = list[list[Entry]]
"""Alternative ways in which a checkpoint may hold the same modules; the usual way first."""


class WeightMap:
    """Our module names on the left, the checkpoint's on the right.

    `model` covers what lies outside the blocks, and `block` each block, relative to `blocks` (where
    `{i}` is its number). On the left, `{a,b}` lists modules. On the right, `{}` repeats the listed
    word, `{x,y}` gives one of its own for each, and those that get the same name are packed in one
    tensor. `{e}` is an expert's number; without it experts are stacked. A list on the right gives
    alternatives; where `blocks` is a list too, they pair up with its entries. Modules that a config
    leaves out are skipped.

    Stored tensors that match a pattern in `ignore` (`*` for anything) are left unread.
    `first_block` is the stored number of block 0, as for an MTP layer after a model's blocks.
    `tied` goes from a module that only a live model lists to the stored one whose weights it has.
    """

    _renames: Mapping[str, str] = {}

    def __init__(
        self,
        model: Mapping[str, Sources],
        *,
        blocks: str | Sequence[str],
        block: Mapping[str, Sources],
        ignore: Sequence[str] = (),
        first_block: int = 0,
        tied: Mapping[str, str] | None = None,
    ) -> None:
        self._places = _listed(blocks, str, "blocks")
        if not self._places or not all("{i}" in place for place in self._places):
            raise BadRequest(f"weight map: blocks={blocks!r} needs {{i}} for the block's number")
        self.model = dict(model)
        self.blocks, self._first_block = self._places[0], first_block
        self.block = dict(block)
        self.ignore = tuple(_listed(ignore, str, "ignore"))
        self.tied = dict(tied or {})
        self._model_rules = [_rule(ours, theirs) for ours, theirs in self.model.items()]
        self._block_rules = [_rule(ours, theirs) for ours, theirs in self.block.items()]

    def _within(self, towers: Sequence[str], renames: Mapping[str, str]) -> "WeightMap":
        """The map for a multimodal checkpoint."""
        other = copy(self)
        other.ignore, other._renames = (*self.ignore, *towers), renames
        return other

    def _rules(self, blocks: Sequence[int]) -> Iterator[Rule]:
        """`blocks` are those of ours that the checkpoint numbers."""
        for rule in self._own_rules(blocks):
            renamed = rule if self._renames else []
            yield [*rule, *([_renamed(entry, self._renames) for entry in way] for way in renamed)]

    def _own_rules(self, blocks: Sequence[int]) -> Iterator[Rule]:
        yield from self._model_rules
        yield _rule("_classifier", CLASSIFIERS)
        for stored, i in enumerate(blocks, self._first_block):
            for rule in self._block_rules:
                ways = range(max(len(rule), len(self._places)))
                pairs = [(_nth(self._places, n), _nth(rule, n)) for n in ways]
                yield [[_in_block(e, place, i, stored) for e in way] for place, way in pairs]


def _listed(given: object, kind: Any, what: str) -> list[Any]:
    """One value or a list of them, as a list."""
    items = [given] if isinstance(given, kind) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(item, kind) for item in items):
        raise BadRequest(f"weight map: {what} takes a name or a list of names, not {given!r}")
    return items


def _nth(alternatives: Sequence[T], n: int) -> T:
    """The last alternative stands for all later ones."""
    return alternatives[min(n, len(alternatives) - 1)]


def _renamed(entry: Entry, renames: Mapping[str, str]) -> Entry:
    name = entry.stored.name
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return Entry(entry.ours, replace(entry.stored, name=name))


def _in_block(entry: Entry, place: str, i: int, stored: int) -> Entry:
    name = f"{place}.{entry.stored.name}".rstrip(".").replace("{i}", str(stored))
    ours = tuple(f"blocks.{i}.{module}".rstrip(".") for module in entry.ours)
    return Entry(ours, replace(entry.stored, name=name))


def _rule(ours: str, theirs: Sources) -> Rule:
    if not isinstance(ours, str):
        raise BadRequest(f"weight map: {ours!r} is not a module's name")
    modules, words = _expand(ours)
    sources = _listed(theirs, Source, f"the entry for {ours!r}")
    if not sources or any(brace in name for name in modules for brace in "{}"):
        raise BadRequest(f"weight map: cannot read the entry for {ours!r}")
    rule = []
    for source in sources:
        stored = Stored(source) if isinstance(source, str) else source
        names, _ = _expand(stored.name)
        if "{}" in stored.name and words:
            names = [stored.name.replace("{}", word) for word in words]
        bare = _PLACEHOLDER.sub("", "".join(names))
        if len(names) not in (1, len(modules)) or "{" in bare or "}" in bare or stored.groups < 1:
            raise BadRequest(f"weight map: {stored.name!r} does not fit {ours!r}")
        if stored.stacked and (stored.transposed or stored.flat or stored.rows is not None):
            raise BadRequest(f"weight map: {stored.name!r} is stacked, so it takes no other layout")
        parts: dict[str, list[str]] = {}
        for name, module in zip(cycle(names), modules):
            parts.setdefault(name, []).append(module)
        rule.append([Entry(tuple(p), replace(stored, name=n)) for n, p in parts.items()])
    return rule


def _expand(pattern: str) -> tuple[list[str], list[str]]:
    """The names that a pattern's `{a,b}` stands for, and the listed words."""
    match = _LIST.search(pattern)
    if match is None:
        return [pattern], []
    words = [word.strip() for word in match[1].split(",")]
    return [pattern[: match.start()] + word + pattern[match.end() :] for word in words], words
