"""A plugin's own kernels against its own torch reference, call by call.

The rest of the model runs in torch, so this needs no GPU: Triton's interpreter runs the kernels.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from statistics import median_low
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archzoo import Model, Stream, testing
from archzoo.layers import Indexer, PagedOp, Recurrent
from archzoo_conformance import router_ties, structure, tolerance
from archzoo_conformance.checks import depth, state_kernels
from archzoo_conformance.checks.interpreter import interpreted
from archzoo_conformance.comparison import Target
from archzoo_conformance.errors import Skip
from archzoo_conformance.keys.edits import Config
from archzoo_conformance.keys.search import Search
from archzoo_conformance.results import Result, Verdict
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_FP32_BOUND = 1e-5
_HALF_FACTOR = 2.0
"""Times the dtype's epsilon. Both sides get the same inputs, and each rounds its result."""


class _Call(NamedTuple):
    module: str
    output: Tensor
    is_scores: bool = False


def cases(search: Search, targets: Sequence[Target]) -> Iterator[tuple[str, Target, Any]]:
    """Each example that has kernels, and other constants, which a kernel may have built in."""
    configs = {label: t.config for label, t in search.examples if _with_kernels(t.plan.module)}
    if configs and search.roots:
        configs |= {f"{c.example} with {label}": c.config for label, c in depth.combined(search, 0)}
    for target in dict.fromkeys(target._replace(backend="torch") for target in targets):
        # The interpreter computes in NumPy, which has no bfloat16.
        if target.device.type != "cpu" or target.dtype == torch.float32:
            for label, config in configs.items():
                yield label, target, partial(_compare, search.base, config, target)


def _with_kernels(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: m
        for name, m in model.named_modules()
        if callable(getattr(type(m) if isinstance(m, Recurrent) else m, "kernel", None))
    }


def _compare(base: TinyCheckpoint, config: Config, target: Target) -> Result:
    if find_spec("triton") is None:
        raise Skip("the plugin's kernels need Triton, which is not installed")
    with base.variant(config) as tiny:
        long, short = (tiny.tokens(("kernels", n), tiny.room(n)) for n in (37, 5))
        kernels = _with_kernels(tiny.plan.module).values()
        far = any(isinstance(m, Indexer | PagedOp) for m in kernels)  # decode with many keys
        decoded = Tokens(long, len(long) - 2) if far else Tokens(long[:9], 7)
        batches = [Tokens(long), Tokens(short)], [decoded, Tokens(short, 2)]
        scenario = Scenario([list(batch) for batch in batches])
        model = tiny.load(target, scenario)
        layers = _with_kernels(testing.module_of(model))
        with _input_shapes(layers.values()) as shapes:
            expected, wanted = _run(model, scenario, None)
        if not expected:
            raise Skip("no module with a kernel runs in this config")
        # The interpreter is slow, so of layers that are alike it runs one.
        repeats = structure.repeats(shapes) if target.device.type == "cpu" else []
        with (
            testing.plugin_kernels(model, but=repeats),
            interpreted(target.device),
            state_kernels.padded(layers),
        ):
            found, logits = _run(model, scenario, expected)
    errors = _errors(found, expected)
    exact = target.dtype == torch.float32
    bound = _FP32_BOUND if exact else _HALF_FACTOR * torch.finfo(target.dtype).eps
    verdict = Verdict(measure="max_relative_error", value=max(errors)[0], bound=bound)
    result = Result(status=verdict.status, verdict=verdict, config=dict(config))
    if not verdict.holds:
        module = next(module for error, module in errors if error > bound)
        result.reason = f"the kernel of {module} does not compute what its torch reference does"
    elif not torch.allclose(logits, wanted, atol=tolerance.FP32_BOUND, rtol=bound):
        result.status = "failed"
        result.reason = "the kernels' results are right, but one changes its input or a weight"
    return result


@contextmanager
def _input_shapes(layers: Iterable[nn.Module]) -> Iterator[dict[nn.Module, list[object]]]:
    shapes: dict[nn.Module, list[object]] = {layer: [] for layer in layers}

    def note(layer: nn.Module, args: tuple[Any, ...]) -> None:
        shapes[layer].append([getattr(x, "shape", None) for x in args])

    with ExitStack() as hooks:
        for layer in shapes:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        yield shapes


def _errors(found: Sequence[_Call], expected: Sequence[_Call]) -> list[tuple[float, str]]:
    """Each call's largest relative error in a row, and its module.

    A row of an indexer's scores may be one sum whose terms nearly cancel. So each counts as at
    least as large as that indexer's median row, over all its calls.
    """
    pairs = [_comparable(*calls) for calls in zip(found, expected, strict=True)]
    sizes = [theirs.norm(dim=-1) for _, theirs in pairs]
    scored: dict[str, list[float]] = defaultdict(list)
    for call, size in zip(found, sizes, strict=True):
        if call.is_scores:
            scored[call.module] += size[size > 0].tolist()
    medians = {module: median_low(rows) for module, rows in scored.items() if rows}
    errors = []
    for call, pair, size in zip(found, pairs, sizes, strict=True):
        rows = tolerance.relative_errors(*pair)
        if call.module in medians:
            rows = rows * (size / medians[call.module]).clamp(max=1).where(size > 0, 1)
        errors.append((rows.nan_to_num(torch.inf, torch.inf).max().item(), call.module))
    return errors


def _comparable(ours: _Call, theirs: _Call) -> tuple[Tensor, Tensor]:
    """An indexer may force or ban a key with a huge score, which would hide the others' errors."""
    huge = theirs.output.abs() >= -tolerance.BANNED if ours.is_scores else theirs.output.isinf()
    same = huge & (ours.output == theirs.output)
    return tolerance.comparable(*(call.output.masked_fill(same, 0) for call in (ours, theirs)))


def _run(
    model: Model, scenario: Scenario, feed: Sequence[_Call] | None
) -> tuple[list[_Call], Tensor]:
    """With `feed`, the model goes on from those outputs, so that each call's error is its own."""
    calls: list[_Call] = []

    def note(name: str, module: nn.Module, args: Any, y: Stream) -> Stream:
        calls.append(_Call(name, y.tensor().clone()))
        if not y.tensor().is_floating_point():
            return y
        return y.like((feed or calls)[len(calls) - 1].output.clone())

    def note_scores(indexer: Indexer, scores: Tensor, counts: Tensor) -> Tensor:
        """The scores are compared, and not the choice, which rounding may change."""
        own = scores.where(router_ties.competing(indexer, scores, counts), 0)
        calls.append(_Call(testing.indexers(model)[indexer], own, is_scores=True))
        return (feed or calls)[len(calls) - 1].output

    with testing.edit_key_scores(model, note_scores), ExitStack() as hooks:
        for name, module in _with_kernels(testing.module_of(model)).items():
            if not isinstance(module, Indexer):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        return calls, torch.cat(scenario.run(model))
