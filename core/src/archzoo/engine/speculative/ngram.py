"""Proposals from a request's own text: what followed its latest tokens when they last occurred."""

from collections.abc import Sequence
from copy import copy
from itertools import count, cycle, islice, takewhile
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from archzoo.engine.runner.runner import Runner
from archzoo.engine.scheduler import Plan, Scheduler
from archzoo.engine.sequence import SequenceState
from archzoo.engine.speculative.proposer import Depths, Proposer, sample_index

_SIZES = 4, 2
"""The lengths of the n-grams that are indexed."""
_MAX_MATCH = 16
_PROVEN_MATCH = 6
"""In a match of this length, the last four tokens were as the lookup would have proposed."""


class NgramIndex:
    """Follows a text that only grows, at a constant cost for each token."""

    def __init__(self, prompt: Sequence[int] = ()) -> None:
        self._prompt = prompt
        self._parent: NgramIndex | None = None
        self._ends: dict[int, int] = {}
        """By its hash, where each n-gram last ended. A collision only loses a match."""
        self._length = self._source = 0
        self.matched = 0
        """How many of the text's last tokens are also those before `_source`; 0 or at least 2."""
        self.update(prompt)

    def fork(self) -> "NgramIndex":
        """An index that goes on from here, and shares this one, which must not grow any more."""
        child = copy(self)
        child._parent, child._ends = self, {}
        return child

    def update(self, tokens: Sequence[int]) -> None:
        before, length = self._length, len(tokens)
        if length == before:
            return
        for size in _SIZES:  # all but the n-gram at the very end, which nothing follows yet
            first = max(before, size)
            run = list(tokens[first - size : length - 1])
            grams = zip(*(run[i:] for i in range(size)), strict=False)
            self._ends.update(zip(map(hash, grams), count(first)))
        self._length, source = length, self._source + length - before
        if self.matched and tokens[self._source : source] == tokens[before:]:
            self._source, self.matched = source, min(self.matched + length - before, _MAX_MATCH)
        else:
            self._source = self.matched = 0
        for size in _SIZES:
            if self.matched < size and (end := self._last_end(hash(tuple(tokens[-size:])))):
                most = min(end, _MAX_MATCH)
                same = next((i for i in range(most) if tokens[end + ~i] != tokens[~i]), most)
                if same >= size:
                    self._source, self.matched = end, same

    def continuation(self, tokens: Sequence[int], depth: int) -> list[int]:
        """A match near the end means that the text repeats, and so does the result."""
        return list(islice(cycle(tokens[self._source : self._source + depth]), depth))

    def _last_end(self, gram: int) -> int | None:
        return self._ends.get(gram) or (self._parent._last_end(gram) if self._parent else None)


class NgramProposer(Proposer):
    """A longer match gets more proposals."""

    def __init__(self, scheduler: Scheduler, runner: Runner, depth: int) -> None:
        super().__init__(scheduler, runner, depth)
        self._indices: WeakKeyDictionary[SequenceState, NgramIndex] = WeakKeyDictionary()
        self._prompts: WeakValueDictionary[int, NgramIndex] = WeakValueDictionary()
        """By the `id` of the prompt, which it keeps alive. The samples of a prompt share it."""

    def offers(self, sequences: Sequence[SequenceState]) -> Depths:
        return self._offers(sequences, 1)

    def proven_offers(self, sequences: Sequence[SequenceState]) -> Depths:
        return self._offers(sequences, _PROVEN_MATCH)

    def propose(self, plan: Plan, depths: Depths) -> None:
        first, proposed = sample_index(0, 0), list[int]()
        vocab = self.runner.model.head.outputs  # a prompt may hold ids that cannot be sampled
        for seq, depth in depths.items():
            start = first + len(proposed)
            tokens = self._index(seq).continuation(seq.tokens, depth)
            proposed += takewhile(lambda token: token < vocab, tokens)
            seq.unread = list(range(start, first + len(proposed)))
        sampled = self.runner.sampler.sampled
        host = torch.tensor(proposed, dtype=sampled.dtype, device="cpu", pin_memory=sampled.is_cuda)
        sampled[first : first + len(host)].copy_(host, non_blocking=True)

    def reset(self) -> None:
        self._indices.clear()  # an update may have been interrupted

    def _offers(self, sequences: Sequence[SequenceState], shortest: int) -> Depths:
        matches = ((seq, self._index(seq).matched) for seq in sequences)
        return {seq: min(size + 1, self.depth) for seq, size in matches if size >= shortest}

    def _index(self, seq: SequenceState) -> NgramIndex:
        if (index := self._indices.get(seq)) is None:
            prompt = seq.request.prompt
            shared = self._prompts.get(id(prompt)) or NgramIndex(prompt)
            self._prompts[id(prompt)] = shared
            index = self._indices[seq] = shared.fork()
        index.update(seq.tokens)
        return index
