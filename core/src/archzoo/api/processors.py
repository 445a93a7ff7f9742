"""Logits processors may keep state, so sequences must not share one."""

import copy
from collections import Counter
from collections.abc import Sequence

from archzoo.engine.sampling import Processor, Sampling
from archzoo.errors import BadRequest


class Processors:
    """Hands out a call's logits processors. One that several sequences share is copied."""

    def __init__(self, samplings: Sequence[Sampling]) -> None:
        self._uses = Counter[int]()
        for sampling in samplings:
            self._uses.update(dict.fromkeys(map(id, sampling._processors()), sampling.n))

    def for_sequence(self, sampling: Sampling) -> Sequence[Processor]:
        return tuple(p if self._uses[id(p)] == 1 else _copy(p) for p in sampling._processors())


def _copy(processor: Processor) -> Processor:
    try:
        return copy.deepcopy(processor)
    except Exception as error:
        raise BadRequest(
            f"each sequence needs its own copy of the logits_processor, which cannot be copied "
            f"({error}); pass a Sampling with a processor of its own for each prompt, with n=1"
        ) from error
