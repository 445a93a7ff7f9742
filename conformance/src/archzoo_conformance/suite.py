"""Running the checks of an architecture."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch

from archzoo import Architecture, ArchzooError, Draft, testing
from archzoo.testing import LocalRanks
from archzoo_conformance import checks
from archzoo_conformance.checks import (
    defaults,
    depth,
    deterministic,
    draft,
    engine,
    kernels,
    keys,
    quantised,
    spellings,
    variants,
    weights,
    wrapper,
)
from archzoo_conformance.checks.case import Case
from archzoo_conformance.comparison import PLAIN, Target, outcome
from archzoo_conformance.draft_checkpoint import DraftCheckpoint
from archzoo_conformance.errors import one_line
from archzoo_conformance.keys.search import Search
from archzoo_conformance.multi_rank import MultiRankCheckpoint, Split
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

DTYPES = torch.float32, torch.bfloat16, torch.float16
_Cases = Callable[[Search], variants.Cases]
_CONFIG_CHECKS: dict[str, _Cases] = {
    "weights": lambda search: weights.cases(search.examples),
    "keys": keys.cases,
    "defaults": defaults.cases,
    "depth": depth.cases,
    "spellings": lambda search: spellings.cases(search.examples),
    "wrapper": lambda search: wrapper.cases(search.examples),
    "deterministic": lambda search: deterministic.cases(search.examples),
    "quantised": lambda search: quantised.cases(search.examples),
}


@dataclass(frozen=True)
class Options:
    targets: Sequence[Target]
    absent: dict[str, str] = field(default_factory=dict)
    """Backends that cannot run here, and why."""
    only: Sequence[str] = checks.ALL
    budget: int = checks.BUDGET
    seed: int = 0
    replay: Case | None = None
    thorough: bool = False
    """The torch backend runs the same code in every dtype, so without this its 16-bit dtypes get
    only prefill and decode."""
    trace: bool = False
    """Go through the blocks of a prefill even if it is right, for the plots."""
    split: Split = field(default_factory=Split)
    ranks: LocalRanks | None = None
    """The processes for a split. Only the engine checks run on them."""

    @staticmethod
    def available(
        device: str, backends: Sequence[str], dtypes: Sequence[str]
    ) -> tuple[list[Target], dict[str, str]]:
        """With no names, every backend and dtype that can run on the device."""
        place = testing.parse_device(device)
        names = [testing.select_backend(name, place).name for name in backends]
        obstacles = {name: testing.obstacle(name, place) for name in testing.BACKENDS}
        absent = {name: why for name, why in obstacles.items() if why and not names}
        kinds = [testing.parse_dtype(name) for name in dtypes]
        if None in kinds:
            raise ArchzooError("a tiny checkpoint has no dtype of its own; name one, or none")
        return [
            Target(place, name, dtype)
            for name in dict.fromkeys(names or [n for n in obstacles if n not in absent])
            for dtype in dict.fromkeys(kinds or DTYPES)
            if dtype is not None
        ], absent


def run(name: str, architecture: Architecture, options: Options) -> Iterator[Result]:
    """Every result for one architecture, as it comes."""
    with ExitStack() as stack:
        suite = _Suite(name, architecture, options)
        yield from suite.build(stack)
        if suite.examples:
            yield from suite.engine()
            yield from suite.draft()
            yield from suite.kernels()
            yield from suite.config()
            yield from suite.drawn()


class _Suite:
    def __init__(self, name: str, architecture: Architecture, options: Options) -> None:
        self.name, self.architecture, self.options = name, architecture, options
        self.examples: list[tuple[str, TinyCheckpoint]] = []
        self._is_draft = isinstance(architecture, Draft)
        self._only = [
            check
            for check in options.only
            if (
                check in checks.OF_A_DRAFT
                if self._is_draft
                else check != "draft" or architecture.mtp
            )
        ]

    @cached_property
    def search(self) -> Search:
        return Search(self.examples)

    def build(self, stack: ExitStack) -> Iterator[Result]:
        """Make the examples' checkpoints. One that cannot be made stands in for all its checks."""
        options = self.options
        make: Callable[..., TinyCheckpoint] = DraftCheckpoint if self._is_draft else TinyCheckpoint
        if options.ranks is not None:
            make = partial(MultiRankCheckpoint, self.name, options.split, options.ranks)

        def add(label: str, example: Mapping[str, Any]) -> Result:
            tiny = stack.enter_context(make(self.architecture, example, options.seed))
            tiny.oracle.logits(Tokens((0, 1)))
            self.examples.append((label, tiny))
            return Result(status="passed")

        obstacles = {}
        if not self._only:
            return
        if not self.architecture.examples:
            obstacles[""] = Result(status="skipped", reason="the architecture has no examples")
        for index, example in enumerate(self.architecture.examples):
            label = f"example {index}"
            if (result := outcome(partial(add, label, example))).status != "passed":
                obstacles[label] = result
        for (label, result), check in product(obstacles.items(), self._only):
            yield self._labelled(result, check, label)

    def engine(self) -> Iterator[Result]:
        if not (chosen := self._among(checks.ENGINE)):
            return
        for (label, tiny), target in product(self.examples, self.options.targets):
            brief = target.backend == "torch" and target.dtype != torch.float32
            for check in chosen:
                if brief and not self.options.thorough and check not in ("prefill", "decode"):
                    continue
                trace = (self.options.trace and check == "prefill") or None
                result = outcome(partial(engine.run, check, tiny, target, trace))
                result.config = tiny.config
                yield self._labelled(result, check, label, target)
            tiny.unload()
        for backend, why in self.options.absent.items():
            yield Result(check="backends", status="skipped", backend=backend, reason=why)

    def draft(self) -> Iterator[Result]:
        if "draft" not in self._only:
            return
        for (label, tiny), target in product(self.examples, self.options.targets):
            for name, case in draft.cases(label, tiny, target):
                result = outcome(case)
                result.config = tiny.config
                yield self._labelled(result, "draft", name, target)
            tiny.unload()

    def kernels(self) -> Iterator[Result]:
        if "kernels" not in self._only:
            return
        try:
            for label, target, case in kernels.cases(self.search, self.options.targets):
                yield self._labelled(outcome(case), "kernels", label, target)
        except Exception as error:  # as below
            yield self._labelled(Result(status="failed", reason=one_line(error)), "kernels", "")

    def config(self) -> Iterator[Result]:
        for check in self._among(checks.CONFIG):
            try:
                for label, case in _CONFIG_CHECKS[check](self.search):
                    yield self._labelled(outcome(case), check, label, PLAIN)
            except Exception as error:  # in listing the cases, which runs the plugin's code too
                yield self._labelled(Result(status="failed", reason=one_line(error)), check, "")

    def drawn(self) -> Iterator[Result]:
        options, examples = self.options, [tiny for _, tiny in self.examples]
        if "drawn" not in self._only:
            return
        exact = [target for target in options.targets if target.dtype == torch.float32]
        if not exact or not (options.budget or options.replay):
            why = "the budget is 0" if exact else "drawn cases are too short to judge in 16 bits"
            yield Result(check="drawn", status="skipped", reason=why)
            return
        for target in exact:
            if (case := options.replay) is not None:
                result = case.run(examples[0], target)
            else:
                from archzoo_conformance.checks import drawn  # Hypothesis is slow to import

                try:
                    result, case = drawn.find_failure(self.search, target, options.budget)
                except Exception as error:  # as above
                    result = Result(status="failed", reason=one_line(error))
            yield self._labelled(result, "drawn", result.case, target, case)

    def _among(self, group: Sequence[str]) -> list[str]:
        return [check for check in group if check in self._only]

    def _labelled(
        self,
        result: Result,
        check: str,
        label: str,
        target: Target | None = None,
        case: Case | None = None,
    ) -> Result:
        """The result with its place in the report, and on a failure the command to repeat it."""
        labels = {} if target is None else target.labels()
        labelled = result.model_copy(
            update={"check": check, "case": result.case or label, **labels}
        )
        if result.status != "failed":
            labelled.config = None
            labelled.by_position = labelled.by_block and labelled.by_position
            return labelled
        flags = {
            "plugin": self.architecture.plugin,
            "architecture": self.name,
            "check": check,
            "device": target and str(target.device),
            **labels,
            **{
                k.replace("_", "-"): str(n)
                for k, n in self.options.split._asdict().items()
                if n > 1
            },
            "seed": str(self.options.seed),
            "replay": case and case.model_dump_json(),
        }
        words = (word for flag, value in flags.items() if value for word in (f"--{flag}", value))
        labelled.replay = shlex.join(["archzoo", "check", *words])
        return labelled
