"""The engine checks on a model that is split over real processes, of which this is the first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import archzoo
from archzoo import ArchzooError, Model, testing
from archzoo.testing import LocalRanks
from archzoo_conformance.comparison import Target, judged
from archzoo_conformance.errors import Mismatch, Skip
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

T = TypeVar("T", list[Tensor], list[int])


class Split(NamedTuple):
    """Its fields are options of `load`."""

    tensor_parallel: int = 1
    pipeline_parallel: int = 1

    @property
    def size(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel


class MultiRankCheckpoint(TinyCheckpoint):
    """Every rank must get the same bits. Other processes find the architecture by `name`."""

    def __init__(self, name: str, split: Split, ranks: LocalRanks, *arguments: Any) -> None:
        """An example whose sizes forbid the split is skipped, as `load` would refuse it."""
        super().__init__(*arguments)
        self._name, self._split, self._ranks = name, split, ranks
        try:
            testing.check_parallel(self.plan.module, *split)
        except ArchzooError as error:
            self.__exit__()
            raise Skip(str(error)) from None

    def greedy(self, target: Target, prompt: Sequence[int], count: int) -> list[int]:
        return self._on_all_ranks(target, Scenario([]), partial(_greedy, prompt, count))

    def _compare(self, target: Target, scenario: Scenario, trace: bool | None) -> Result:
        logits = self._on_all_ranks(target, scenario, scenario.run)
        return judged(self.oracle, (scenario.sequences, logits), target.dtype)

    def _on_all_ranks(self, target: Target, scenario: Scenario, work: Callable[[Model], T]) -> T:
        options = self.options(target, scenario) | self._split._asdict()
        architecture = self.architecture.plugin, self._name
        task = partial(_on_rank, architecture, options | {"plugin": None}, work)
        results: list[T] = self._ranks.run(task, count=self._split.size)
        for rank, result in enumerate(results):
            try:
                torch.testing.assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)
            except AssertionError:
                raise Mismatch(f"rank {rank} got another result than rank 0") from None
        return results[0]


def _on_rank(
    architecture: tuple[str, str], options: dict[str, Any], work: Callable[[Model], T]
) -> T:
    plugin, name = architecture
    options = options | {"plugin": testing.installed(plugin)[0][name]}
    with archzoo.load(**options) as model:
        testing.poison_cache(model)
        return work(model)


def _greedy(prompt: Sequence[int], count: int, model: Model) -> list[int]:
    return model.generate([prompt], count, ignore_eos=True)[0].token_ids
