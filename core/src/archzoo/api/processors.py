"""Logits processors may keep state, so sequences must not share one."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from archzoo.api.processor_copies import REMEDY, Copier, Tees
from archzoo.engine.sampling import Processor, Sampling
from archzoo.errors import BadRequest


class Processors:
    """Hands out a call's logits processors. One that several sequences share is copied."""

    def __init__(self, samplings: Sequence[Sampling]) -> None:
        self._uses = Counter[int]()
        self._tees: Tees = {}
        for sampling in samplings:
            self._uses.update(dict.fromkeys(map(_owner, sampling._processors()), sampling.n))

    def for_sequence(self, sampling: Sampling) -> Sequence[Processor]:
        given = sampling._processors()
        if all(self._uses[_owner(processor)] == 1 for processor in given):
            return tuple(given)
        copier = Copier(self._tees)  # one for all, since they may hold state in common
        try:
            own = [p if self._uses[_owner(p)] == 1 else copier.processor(p) for p in given]
        except (TypeError, RecursionError) as error:
            raise BadRequest(
                f"each sequence needs its own copy of the logits_processor, but {error}; {REMEDY}"
            ) from error

        def write_back(_: Tensor, logits: Tensor) -> Tensor:
            copier.write_back()
            return logits

        return (*own, write_back) if copier.mirrors else tuple(own)


def _owner(processor: Processor) -> int:
    """Each access to a method makes a new object, around the same state."""
    return id(getattr(processor, "__self__", processor))
