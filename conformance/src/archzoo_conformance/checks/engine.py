"""Every way in which the engine can cut, batch and reuse a sequence must give the same logits."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from archzoo import testing
from archzoo_conformance import tolerance
from archzoo_conformance.comparison import Target, settled
from archzoo_conformance.results import Result, Verdict
from archzoo_conformance.scenarios import Drive, Tokens
from archzoo_conformance.tiny_checkpoint import Tiny

_PAGES = 3
_GREEDY_TOKENS = 16


class _Cutter:
    """Sequences that fit one model. Those of one label share their first tokens."""

    def __init__(self, tiny: Tiny, page: int, draw: object) -> None:
        self._tiny, self._draw = tiny, draw
        self.page, self.span = page, tiny.room(_PAGES * page)
        self.recurrent = testing.keeps_state(tiny.plan.module)

    def __call__(self, label: object, length: int, decoded: int | None = None) -> Tokens:
        length = min(length, self.span)
        ids = self._tiny.tokens((self._draw, label), length)
        return Tokens(ids, None if decoded is None else max(1, length - decoded))


def _prefill(cut: _Cutter) -> Drive:
    return Drive([[cut(0, cut.span)]])


def _decode(cut: _Cutter) -> Drive:
    """One request alone, so that every step has one row."""
    return Drive([[cut(0, cut.span, cut.span - 2)]])


def _chunked(cut: _Cutter) -> Drive:
    """Chunks divide no page, and later ones share their steps with a decoding request."""
    mixed = [cut(1, 12, 9), cut(2, 2 * cut.page + 3, 2)]
    return Drive([[cut(0, cut.span)], mixed], max_batch_tokens=cut.page // 2 - 3)


def _ragged(cut: _Cutter) -> Drive:
    """Batches of sizes that need padding. The last outgrows the cache, which preempts a request."""
    page = cut.page
    whole = [cut(i, length) for i, length in enumerate([1, page + 1, 2 * page - 1, 7, page])]
    decoded = [cut(5, 2 * page + 4, 7), cut(6, page + 3, 7), cut(7, 11, 10)]
    # These have nothing of their own yet, and get slots that other requests have written.
    after = [[cut(8, 1)], [cut(9, 3, 2)]] if cut.recurrent else []
    return Drive([whole, decoded, *after], cache_tokens=5 * page)


def _prefix(cut: _Cutter) -> Drive:
    """Prompts that end just before, on and after the edge of a page that is in the cache."""
    page = cut.page
    ends = page - 1, page, page + 1, page + 5, 2 * page, 2 * page + 1
    fork = cut(0, page).ids + cut(1, cut.span).ids[page : 2 * page + 5]
    # The same tokens in the second page, after another cached first page, must not be a hit.
    graft = cut(2, page).ids + cut(0, 2 * page + 5).ids[page:]
    others = [Tokens(ids, max(1, len(ids) - 3)) for ids in (fork, graft)]
    cached = [cut(0, 2 * page + 4, 2), cut(2, page + 3, 2)]
    if cut.recurrent:  # one saves its state as it decodes, and the other goes on from there
        cached.append(cut(3, page + 2, 4))
        others.append(cut(3, page + 6, 2))
    return Drive([cached, [cut(0, end + 3, 3) for end in ends], others])


_DRIVES: dict[str, Callable[[_Cutter], Drive]] = {
    "prefill": _prefill,
    "decode": _decode,
    "chunked": _chunked,
    "ragged": _ragged,
    "prefix": _prefix,
}


def run(check: str, tiny: Tiny, target: Target, trace: bool | None = None) -> Result:
    page = testing.page_size(tiny.load(target))

    def attempt(samples: int, trace: bool | None) -> Result:
        cuts = [_Cutter(tiny, page, (check, sample)) for sample in range(samples)]
        if check == "greedy":
            return _greedy(tiny, target, cuts)
        drives = [_DRIVES[check](cut) for cut in cuts]
        waves = [wave for drive in drives for wave in drive.waves]
        return tiny.compare(target, replace(drives[0], waves=waves), trace)

    return settled(attempt, target.dtype, trace)


def _greedy(tiny: Tiny, target: Target, cuts: Sequence[_Cutter]) -> Result:
    """With nothing forced, tokens go from step to step on the device, past the host.

    Near ties may fall either way, so a token counts by how far it is from the reference's best.
    """
    sequences, chosen = [], []
    for cut in cuts:
        prompt = cut(0, cut.page + _GREEDY_TOKENS // 2, _GREEDY_TOKENS - 1)
        start, count = prompt.ids[: prompt.prompt], len(prompt.ids) - prompt.first
        new = tiny.greedy(target, start, count)
        sequences.append(Tokens((*start, *new[:-1]), len(start)))
        chosen += new
    expected = torch.cat([tiny.oracle.logits(tokens) for tokens in sequences])
    regrets = expected.amax(-1) - expected[range(len(chosen)), chosen]
    if target.dtype == torch.float32:
        verdict = Verdict(
            measure="max_regret", value=regrets.max().item(), bound=2 * tolerance.FP32_BOUND
        )
    else:
        own = tolerance.rounded(tiny.oracle, sequences, target.dtype)
        gap = tolerance.largest_errors(own, expected).median().item()
        bound = 2 * tolerance.HALF_FACTOR * gap
        verdict = Verdict(measure="median_regret", value=regrets.median().item(), bound=bound)
    return Result(status=verdict.status, verdict=verdict, reference=tiny.oracle.name)
