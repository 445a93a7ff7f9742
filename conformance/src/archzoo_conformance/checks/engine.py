"""Every way in which the engine can cut, batch and reuse a sequence must give the same logits."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from archzoo import testing
from archzoo_conformance import tolerance
from archzoo_conformance.comparison import Target, with_resampling
from archzoo_conformance.results import Result, Verdict
from archzoo_conformance.router_ties import match_ties
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_PAGES = 3
_GREEDY_TOKENS = 16


class _Sequences:
    """Sequences that fit one model. Those of one label share their first tokens."""

    def __init__(self, tiny: TinyCheckpoint, page: int, draw: object) -> None:
        self._tiny, self._draw = tiny, draw
        self.page, self.span = page, tiny.room(_PAGES * page)
        self.recurrent = testing.keeps_state(tiny.plan.module)

    def __call__(self, label: object, length: int, decoded: int | None = None) -> Tokens:
        length = min(length, self.span)
        ids = self._tiny.tokens((self._draw, label), length)
        return Tokens(ids, None if decoded is None else max(1, length - decoded))


def _prefill(seq: _Sequences) -> Scenario:
    return Scenario([[seq(0, seq.span)]])


def _decode(seq: _Sequences) -> Scenario:
    """One request alone, so that every step has one row."""
    return Scenario([[seq(0, seq.span, seq.span - 2)]])


def _chunked(seq: _Sequences) -> Scenario:
    """Chunks divide no page, and later ones share their steps with a decoding request."""
    mixed = [seq(1, 12, 9), seq(2, 2 * seq.page + 3, 2)]
    return Scenario([[seq(0, seq.span)], mixed], max_batch_tokens=seq.page // 2 - 3)


def _ragged(seq: _Sequences) -> Scenario:
    """Batches of sizes that need padding. The last outgrows the cache, which preempts a request."""
    page = seq.page
    whole = [seq(i, length) for i, length in enumerate([1, page + 1, 2 * page - 1, 7, page])]
    # The first is the last to need a page, so whichever is preempted loses a part of one.
    decoded = [seq(5, 2 * page + 2, 7), seq(6, page + 5, 7), seq(7, 11, 10)]
    # These have nothing of their own yet, and get slots that other requests have written.
    after = [[seq(8, 1)], [seq(9, 3, 2)]] if seq.recurrent else []
    return Scenario([whole, decoded, *after], cache_tokens=5 * page)


def _prefix(seq: _Sequences) -> Scenario:
    """Prompts that end just before, on and after the edge of a page that is in the cache."""
    page = seq.page
    ends = page - 1, page, page + 1, page + 5, 2 * page, 2 * page + 1
    fork = seq(0, page).ids + seq(1, seq.span).ids[page : 2 * page + 5]
    # The same tokens in the second page, after another cached first page, must not be a hit.
    graft = seq(2, page).ids + seq(0, 2 * page + 5).ids[page:]
    others = [Tokens(ids, max(1, len(ids) - 3)) for ids in (fork, graft)]
    cached = [seq(0, 2 * page + 4, 2), seq(2, page + 3, 2)]
    if seq.recurrent:  # one saves its state as it decodes, and the other goes on from there
        cached.append(seq(3, page + 2, 4))
        others.append(seq(3, page + 6, 2))
    return Scenario([cached, [seq(0, end + 3, 3) for end in ends], others])


_SCENARIOS: dict[str, Callable[[_Sequences], Scenario]] = {
    "prefill": _prefill,
    "decode": _decode,
    "chunked": _chunked,
    "ragged": _ragged,
    "prefix": _prefix,
}


def run(check: str, tiny: TinyCheckpoint, target: Target, trace: bool | None = None) -> Result:
    page = testing.page_size(tiny.load(target))

    def attempt(samples: int, trace: bool | None) -> Result:
        sources = [_Sequences(tiny, page, (check, sample)) for sample in range(samples)]
        if check == "greedy":
            return _greedy(tiny, target, sources)
        scenarios = [_SCENARIOS[check](seq) for seq in sources]
        batches = [batch for scenario in scenarios for batch in scenario.batches]
        return tiny.compare(target, replace(scenarios[0], batches=batches), trace)

    return with_resampling(attempt, target.dtype, trace)


def _greedy(tiny: TinyCheckpoint, target: Target, sources: Sequence[_Sequences]) -> Result:
    """With nothing forced, tokens go from step to step on the device, past the host.

    Near ties may fall either way, so a token counts by how far it is from the reference's best.
    """

    def generate() -> tuple[list[Tokens], Tensor]:
        sequences, chosen = [], []
        for seq in sources:
            prompt = seq(0, seq.page + _GREEDY_TOKENS // 2, _GREEDY_TOKENS - 1)
            start, count = prompt.ids[: prompt.prompt], len(prompt.ids) - prompt.first
            new = tiny.greedy(target, start, count)
            sequences.append(Tokens((*start, *new[:-1]), len(start)))
            chosen += new
        expected = torch.cat([tiny.oracle.logits(tokens) for tokens in sequences])
        return sequences, expected.amax(-1) - expected[range(len(chosen)), chosen]

    (sequences, regrets), notes = generate(), list[str]()
    if target.dtype == torch.float32:
        if regrets.max() > (bound := 2 * tolerance.FP32_BOUND):
            (_, regrets), notes = match_ties(
                tiny.load(target),
                tiny.oracle,
                (sequences, regrets),
                generate,
                lambda run: run[1].sum().item(),
            )
        verdict = Verdict(measure="max_regret", value=regrets.max().item(), bound=bound)
    else:
        expected = torch.cat([tiny.oracle.logits(tokens) for tokens in sequences])
        own = tolerance.rounded(tiny.oracle, sequences, target.dtype)
        gap = tolerance.largest_errors(own, expected).median().item()
        bound = 2 * tolerance.HALF_FACTOR * gap
        verdict = Verdict(measure="median_regret", value=regrets.median().item(), bound=bound)
    return Result(status=verdict.status, verdict=verdict, reference=tiny.oracle.name, notes=notes)
