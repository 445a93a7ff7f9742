"""Finding the first block and part that diverges.

Every stage starts from the reference's input, so its error is its own. Within a stage, the k-th
norm, attention or MLP is held against the reference's k-th, in the order in which they ran.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from archzoo import Model, testing
from archzoo_conformance import probe, tolerance
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.results import Curve, Divergence, Part
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.traces import Call, Stage, Trace, joined

_FP32_FLOOR = 1e-5
"""The relative error within one stage that fp32 may always have."""
_HALF_FACTOR = 2.5
"""Times the reference's own: one stage has too few roundings for the end-to-end factor."""
_STATE_HINTS = (
    "wrong from position 0: a projection, gate or norm, or a state that does not start from zeros",
    "right at position 0 only: how the state decays or is written, or a convolution's taps",
    "right until position {}: the state is lost or stale where a chunk or a cached prefix ends",
)
"""For a recurrent layer, by the first position that is wrong."""


class _Value(NamedTuple):
    """One value three times: ours, the reference's, and the reference's in the control dtype."""

    ours: Tensor
    expected: Tensor
    rounded: Tensor
    dtype: torch.dtype

    def errors(self) -> Tensor:
        return tolerance.relative_errors(self.ours, self.expected)

    def own_errors(self) -> Tensor:
        return tolerance.relative_errors(self.rounded, self.expected)

    def size(self, errors: Tensor) -> float:
        worst = self.dtype == torch.float32 or errors.isinf().any()
        return (errors.max() if worst else errors.median()).item()

    def bound(self) -> float:
        own = self.size(self.own_errors())
        if self.dtype == torch.float32:
            return max(_FP32_FLOOR, 2 * tolerance.FP32_FACTOR * own)
        return max(torch.finfo(self.dtype).eps / 2, _HALF_FACTOR * own)

    def diverges(self) -> bool:
        return self.ours.shape != self.expected.shape or self.size(self.errors()) > self.bound()


def localise(model: Model, oracle: Oracle, scenario: Scenario) -> tuple[Divergence | None, Curve]:
    """The first divergence, and each stage's own error: embedding, blocks, head."""
    if oracle.decodes_stepwise:  # one pass of this reference is a prefill and nothing else
        scenario = Scenario(
            [[Tokens(tokens.ids) for tokens in batch] for batch in scenario.batches]
        )
    sequences, dtype = scenario.sequences, model.dtype
    exact = rounded = [oracle.trace(tokens, torch.float32) for tokens in sequences]
    with suppress(RuntimeError, TypeError):  # it may not run in the control dtype
        pairs = zip(sequences, exact, strict=True)
        rounded = [oracle.trace(tokens, tolerance.control(dtype), fed) for tokens, fed in pairs]
    expected = joined(exact)
    if len(expected) - 2 != (count := len(blocks := testing.module_of(model).blocks)):
        why = f"the model has {count} blocks and the reference {len(expected) - 2}"
        first = min(count, len(expected) - 2)
        return Divergence(block=first, part="unknown", hint=why), Curve(ours=[])
    ours, rows = probe.trace(model, scenario, expected)
    positions = torch.cat([torch.arange(len(tokens.ids)) for tokens in sequences])[rows]
    stages = list(zip(ours, _rows(expected, rows), _rows(joined(rounded), rows), strict=True))
    outputs = [_Value(a.output, b.output, c.output, dtype) for a, b, c in stages]
    fitting = [value for value in outputs if value.ours.shape == value.expected.shape]
    curve = Curve(
        ours=tolerance.points(torch.tensor([v.size(v.errors()) for v in fitting])),
        reference=tolerance.points(torch.tensor([v.size(v.own_errors()) for v in fitting])),
        start=-1,
    )
    for index, (stage, output) in enumerate(zip(stages, outputs, strict=True)):
        if not output.diverges():  # a twin may fold a factor into a part of a right stage
            continue
        block = index - 1 if 0 < index <= count else None
        rest: Part = "residual" if block is not None else "head" if index else "embedding"
        for part, module, value in _suspects(*stage, output, rest):
            if value.diverges():
                mixer = blocks[index - 1].get_submodule(module) if module else None
                recurrent = mixer is not None and testing.keeps_state(mixer)
                hint = _hint(part, value, positions, recurrent)
                return Divergence(block=block, part=part, module=module or None, hint=hint), curve
    return None, curve


def _suspects(
    ours: Stage, expected: Stage, rounded: Stage, output: _Value, rest: Part
) -> Iterator[tuple[Part, str, _Value]]:
    """Values in the order in which they arise, each with what is to blame if it is the first wrong.

    A kind of part that the two sides use unequally often cannot be compared, so it takes the blame
    for what the others do not explain.
    """
    theirs: dict[Part, list[tuple[Call, Call]]] = {}
    for pair in zip(expected.calls, rounded.calls, strict=True):
        theirs.setdefault(pair[0].part, []).append(pair)
    used = [call.part for call in ours.calls]
    unpaired = [part for part in {*used, *theirs} if used.count(part) != len(theirs.get(part, ()))]
    if unpaired and (rest == "residual" or theirs):
        rest = unpaired[0] if len(unpaired) == 1 else "unknown"
    for call in ours.calls:
        if call.part not in unpaired:
            exact, rough = theirs[call.part].pop(0)
            yield rest, "", _Value(call.input, exact.input, rough.input, output.dtype)
            value = _Value(call.output, exact.output, rough.output, output.dtype)
            yield call.part, call.module, value
    yield rest, "", output


def _hint(part: Part, value: _Value, positions: Tensor, recurrent: bool) -> str | None:
    ours, expected, bound = value.ours, value.expected, value.bound()
    if ours.shape != expected.shape:
        return f"it is {ours.shape[-1]} wide and the reference's {expected.shape[-1]}"
    if not ours.isfinite().all():
        return "it holds NaN or infinity: an overflow, or a read of unwritten cache or state"

    def explains(guess: Tensor) -> bool:
        return value.size(tolerance.relative_errors(guess, expected)) <= bound

    factors = (ours * expected).sum(-1, keepdim=True) / expected.square().sum(-1, keepdim=True)
    wrong = value.errors() > bound
    first = int(positions[wrong].min())
    if explains(ours / factors.median()):
        return f"it is {factors.median():.4g} times the reference's: a scale or multiplier"
    if part == "norm" and explains(ours / factors):
        return "each token is off by a factor of its own: epsilon"
    if len(ours) > 1 and explains(ours - (ours - expected).mean(0)):
        return "every token is off by the same vector: a bias"
    if recurrent:
        return _STATE_HINTS[min(first, 2)].format(first)
    if part == "attention" and first == 1:
        return "right at position 0 only: rotary, or else the scores' scale, cap, bias or QK norm"
    if part == "attention" and first > 1:
        return f"right until position {first}: a window, or else a mask, page or chunk, ends there"
    if part == "mlp" and wrong.float().mean() < 0.9:
        return "only some tokens are wrong: routing, or a limit in the activation"
    if part == "residual":
        return "the parts agree, but not how they are joined: an add, its factor or a part's input"
    return None


def _rows(trace: Trace, rows: Tensor) -> Trace:
    return [
        Stage(
            stage.output[rows],
            [c._replace(input=c.input[rows], output=c.output[rows]) for c in stage.calls],
        )
        for stage in trace
    ]
