"""Running the checks of an architecture."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch

from archzoo import Architecture, ArchzooError, Draft, testing
from archzoo.testing import LocalRanks
from archzoo_conformance import checks, workers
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
from archzoo_conformance.workers import Part

DTYPES = torch.float32, torch.bfloat16, torch.float16
_Cases = Callable[[Search], variants.Cases]
_CONFIG_CHECKS: dict[str, _Cases] = {
    "weights": lambda search: weights.cases(search.examples),
    "keys": keys.cases,
    "defaults": defaults.cases,
    "depth": depth.cases,
    "spellings": lambda search: spellings.cases(search.examples),
    "wrapper": wrapper.cases,
    "deterministic": lambda search: deterministic.cases(search.examples),
    "quantised": lambda search: quantised.cases(search.examples),
}
_SEARCHING = "defaults", "keys", "depth", "wrapper"
_Case = tuple[str, Target, Callable[[], Result]]


class _Stage(NamedTuple):
    check: str
    parts: Iterator[Part]
    searches: bool = True
    """Whether it needs the search for keys."""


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
    jobs: int = 1
    """Above 1, this many forked processes share the cases."""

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
        if suite.examples and options.jobs > 1:
            yield from _in_parallel(suite.stages(), options.jobs)
        elif suite.examples:
            for stage in suite.stages():
                for part in stage.parts:
                    yield from part()


def _in_parallel(stages: Sequence[_Stage], jobs: int) -> Iterator[Result]:
    """This process searches for keys while others run what needs no search. Then new ones, which
    inherit what it found, run the rest. The results come in the same order as from one process."""

    def listed(searching: bool) -> dict[tuple[int, int], Part]:
        return {
            (number, index): part
            for number, stage in enumerate(stages)
            if stage.searches == searching
            for index, part in enumerate(stage.parts)
        }

    early = listed(searching=False)
    with workers.started(list(early.values()), jobs) as futures:
        late, found = listed(searching=True), dict(zip(early, futures, strict=True))
        wait(futures)
    # Drawn cases are one long part, which should not be left to the end.
    order = sorted(late, key=lambda place: stages[place[0]].check != "drawn")
    with workers.started([late[place] for place in order], jobs) as futures:
        found |= zip(order, futures, strict=True)
        for place in sorted(found):
            yield from found[place].result()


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

    def stages(self) -> list[_Stage]:
        """In the order of the report. Nothing is listed or run until it is asked for."""
        search, targets = self.search, self.options.targets
        drafts = (partial(self._draft, *example) for example in self.examples)
        stages = [
            _Stage("draft", drafts, searches=False),
            _Stage("draft", self._cases("draft", draft.with_other_options(search, targets))),
            _Stage("kernels", self._cases("kernels", kernels.cases(search, targets))),
            *(
                _Stage(check, self._cases(check, self._config_cases(check)), check in _SEARCHING)
                for check in checks.CONFIG
            ),
            _Stage("drawn", self._drawn_parts()),
        ]
        chosen = [stage for stage in stages if stage.check in self._only]
        return [_Stage("engine", self._engine_parts(), searches=False), *chosen]

    def _engine_parts(self) -> Iterator[Part]:
        if self._among(checks.ENGINE):
            yield from (partial(self._engine, *example) for example in self.examples)
            yield lambda: [
                Result(check="backends", status="skipped", backend=backend, reason=why)
                for backend, why in self.options.absent.items()
            ]

    def _engine(self, label: str, tiny: TinyCheckpoint) -> Iterator[Result]:
        for target in self.options.targets:
            brief = target.backend == "torch" and target.dtype != torch.float32
            for check in self._among(checks.ENGINE):
                if brief and not self.options.thorough and check not in ("prefill", "decode"):
                    continue
                trace = (self.options.trace and check == "prefill") or None
                result = outcome(partial(engine.run, check, tiny, target, trace))
                result.config = tiny.config
                yield self._labelled(result, check, label, target)
            tiny.unload()

    def _draft(self, label: str, tiny: TinyCheckpoint) -> Iterator[Result]:
        for name, target, case in draft.cases(label, tiny, self.options.targets):
            result = outcome(case)
            result.config = tiny.config
            yield self._labelled(result, "draft", name, target)

    def _config_cases(self, check: str) -> Iterator[_Case]:
        for label, case in _CONFIG_CHECKS[check](self.search):
            yield label, PLAIN, case

    def _cases(self, check: str, cases: Iterator[_Case]) -> Iterator[Part]:
        def run(label: str, target: Target | None, case: Callable[[], Result]) -> list[Result]:
            return [self._labelled(outcome(case), check, label, target)]

        try:
            for case in cases:
                yield partial(run, *case)
        except Exception as error:  # in listing the cases, which runs the plugin's code too
            yield partial(run, "", None, partial(Result, status="failed", reason=one_line(error)))

    def _drawn_parts(self) -> Iterator[Part]:
        options = self.options
        exact = [target for target in options.targets if target.dtype == torch.float32]
        if exact and (options.budget or options.replay):
            yield from (partial(self._drawn, target) for target in exact)
        else:
            why = "the budget is 0" if exact else "drawn cases are too short to judge in 16 bits"
            yield lambda: [Result(check="drawn", status="skipped", reason=why)]

    def _drawn(self, target: Target) -> Iterator[Result]:
        if (case := self.options.replay) is not None:
            result = case.run(self.examples[0][1], target)
        else:
            from archzoo_conformance.checks import drawn  # Hypothesis is slow to import

            try:
                result, case = drawn.find_failure(self.search, target, self.options.budget)
            except Exception as error:  # the search runs the plugin's code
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
