"""Sparse attention's indexer: it scores the keys, and the best are chosen for each query."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from archzoo.errors import ArchzooError
from archzoo.kernels.specs import ChosenKeys, TopK, cdiv
from archzoo.layers.block_inputs import Carry
from archzoo.layers.paged import (
    Cached,
    CacheReader,
    check_sizes,
    kernel_arguments,
    reference_calls,
)
from archzoo.layers.stream import Stream

MAX_SCORES = 1 << 25
"""Held at once. A step with more is scored a few rows at a time."""
_ALIGN = 16
"""Of rows and of columns, so that a kernel is never compiled anew for an alignment."""


class Chosen(Stream):
    """An `Indexer`'s result: int32 [tokens, heads * columns], as in `ChosenKeys`."""

    def __init__(self, x: Stream, ids: Tensor, rule: TopK) -> None:
        super().__init__(x._step, tuple(ids.shape), ids)
        self._rule = rule


class Indexer(CacheReader):
    """Chooses each query's `top_k` best blocks of `block` keys, for each of its `heads`.

    Call it as a `PagedOp`, but have `reference` return scores: [rows, heads, candidates], where
    the candidates are the blocks up to the last row's. A row's scores for later blocks are not
    read. Of equal scores the earlier block wins. With `keep_tail` only complete blocks are
    candidates, and a block that is still incomplete is chosen as well.

    `kernel` takes one more argument, the fp32 scores to fill. It may leave out the rows that have
    no more than `top_k` candidates.

    The result has, for each head, the chosen blocks' numbers in ascending order and then -1.
    """

    kernel: Callable[..., None]
    _hook: Callable[["Indexer", Tensor, Tensor], Tensor] | None = None
    """Set by `archzoo.testing`: it edits the scores, and is given each row's candidates too."""

    def __init__(
        self, top_k: int, *, block: int = 1, heads: int = 1, keep_tail: bool = False
    ) -> None:
        super().__init__()
        check_sizes(self, top_k=top_k, block=block, heads=heads)
        self.top_k, self.block, self.heads = top_k, block, heads
        self._rule = TopK(top_k, block, heads, keep_tail and block > 1)

    def forward(self, x: Stream, *more: Stream) -> Stream:
        step, rule, inputs = x._step, self._rule, self._inputs([x, *more])
        lengths, count = step.batch.by_row()[1], x.shape[0]
        ids = lengths.new_empty(count, rule.heads, rule.columns)
        width = cdiv(max(rule.candidates(step.batch.longest), 1), _ALIGN) * _ALIGN
        size = max(MAX_SCORES // (rule.heads * width * _ALIGN), 1) * _ALIGN
        score = self._launch if self._uses_kernel(x) else self._by_sequence
        for first in range(0, count, size):
            rows = slice(first, min(first + size, count))
            scores = ids.new_empty(rows.stop - first, rule.heads, width, dtype=torch.float32)
            step.backend.custom(type(self).__name__, partial(score, x, inputs, rows, scores))
            if self._hook is not None:
                scores = self._hook(self, scores, rule.candidates(lengths[rows]))
            step.backend.top_keys(scores, lengths[rows], rule, ids[rows])
        return Chosen(x, ids.flatten(1), rule)

    def carry(self) -> Carry:
        """A new `Carry` for the results of indexers like this one, so that blocks share them."""
        return ChosenCarry(self._rule)

    def extra_repr(self) -> str:
        blocks = f" blocks of {self.block}" * (self.block > 1)
        return f"top {self.top_k}{blocks}" + f", {self.heads} heads" * (self.heads > 1)

    def _launch(
        self, x: Stream, inputs: Sequence[Tensor | Cached], rows: slice, scores: Tensor
    ) -> Tensor:
        self.kernel(*kernel_arguments(inputs, rows), scores)
        return scores

    def _by_sequence(
        self, x: Stream, inputs: Sequence[Tensor | Cached], rows: slice, scores: Tensor
    ) -> Tensor:
        for run, positions, arguments in reference_calls(x, inputs, range(rows.start, rows.stop)):
            if (count := self._rule.candidates(positions.stop)) > self.top_k:
                found, shape = self.reference(*arguments()), [len(positions), self.heads, count]
                given = list(found.shape) if isinstance(found, Tensor) else type(found).__name__
                if given != shape:
                    raise ArchzooError(
                        f"{type(self).__name__}.reference must return scores {shape}, not {given}"
                    )
                scores[run.start - rows.start : run.stop - rows.start, :, :count] = found
        return scores


class ChosenCarry(Carry):
    def __init__(self, rule: TopK) -> None:
        super().__init__(rule.heads * rule.columns)
        self._rule, self._dtype = rule, torch.int32

    def put(self, value: Stream) -> None:
        if not isinstance(value, Chosen) or value._rule != self._rule:
            raise ArchzooError("an indexer's Carry takes only the result of an Indexer like it")
        super().put(value)

    def _stream(self, h: Stream, value: Tensor) -> Stream:
        return Chosen(h, value, self._rule)


def chosen_keys(chosen: object, kv_heads: int, held: slice = slice(None)) -> ChosenKeys:
    """What attention's `indexer` returned, for the KV heads that this rank has."""
    if not isinstance(chosen, Chosen):
        raise ArchzooError(
            f"attention's indexer must return an Indexer's result, not {type(chosen).__name__}"
        )
    rule = chosen._rule
    if rule.heads not in (1, kv_heads):
        raise ArchzooError(
            f"an Indexer with {rule.heads} heads cannot choose for {kv_heads} key/value heads"
        )
    ids = chosen.tensor().unflatten(1, (rule.heads, -1))
    return ChosenKeys(ids if rule.heads == 1 else ids[:, held], rule)


def keys_read(indexer: nn.Module | None) -> int | None:
    """The most keys that a query attends to, given attention's `indexer`."""
    modules = () if indexer is None else indexer.modules()
    rules = (m._rule for m in modules if isinstance(m, Indexer | ChosenCarry))
    return max((rule.columns * rule.block for rule in rules), default=None)
