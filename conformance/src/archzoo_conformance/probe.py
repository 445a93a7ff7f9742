"""Recording what each part of a running model computes, to compare it with the reference's."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from archzoo import Model, Stream, testing
from archzoo_conformance.results import Part
from archzoo_conformance.scenarios import Scenario
from archzoo_conformance.traces import Call, Stage, Trace, joined


def trace(model: Model, scenario: Scenario, feed: Trace) -> tuple[Trace, Tensor]:
    """Run a scenario with every stage starting from the input that `feed` has for it.

    The rows of `feed` are the scenario's sequences, one after another. Returns the values of the
    rows that were computed, and which row of `feed` each of them is.
    """
    module = testing.module_of(model)
    last = len(module.blocks)
    firsts = accumulate((len(tokens.ids) for tokens in scenario.sequences), initial=0)
    starts = [[next(firsts) for _ in batch] for batch in scenario.batches]
    rows: list[Tensor] = []
    steps: list[Trace] = []
    calls: list[tuple[Part, str, Stream, Stream]] = []

    def begin(step: list[testing.Rows]) -> None:
        own = [torch.arange(r.start, r.end) + starts[r.call][r.sequence] for r in step]
        rows.append(torch.cat(own))
        steps.append([])

    def note(part: Part, name: str, _: nn.Module, args: Any, output: Any) -> None:
        if args and isinstance(args[0], Stream) and isinstance(output, Stream):
            calls.append((part, name, args[0], output))

    def close(output: Tensor) -> None:
        # Parts are resolved only now, so that the stage itself was fused as it always is.
        parts = [Call(p, name, _host(x.tensor()), _host(y.tensor())) for p, name, x, y in calls]
        steps[-1].append(Stage(_host(output), parts))
        calls.clear()

    def leave(index: int, _: nn.Module, args: Any, h: Stream) -> Stream:
        close(h.tensor())
        fed = h.like(feed[index].output[rows[-1]].to(model.device))
        if index == last:
            with ExitStack() as hook:
                if module.norm is not None:
                    hook.enter_context(module.norm.register_forward_hook(partial(note, "norm", "")))
                close(module.logits(fed if module.leave is None else module.leave(fed)))
        return fed

    testing.reset_prefix_cache(model)
    with testing.eager(model), testing.observe(model, begin), ExitStack() as stack:
        first = module.blocks[0]
        stack.enter_context(first.register_forward_pre_hook(lambda _, args: leave(0, _, (), *args)))
        for index, block in enumerate(module.blocks, 1):
            stack.enter_context(block.register_forward_hook(partial(leave, index), prepend=True))
            for name, child in _children(block):
                stack.enter_context(child.register_forward_hook(partial(note, _part(child), name)))
        scenario.run(model)
    return joined(steps), torch.cat(rows)


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from ((f"{name}.{inner}", item) for inner, item in _children(child))
        else:
            yield name, child


def _part(module: nn.Module) -> Part:
    if testing.has_cache(module):
        return "attention"
    return "norm" if any(c.__name__.endswith("Norm") for c in type(module).__mro__) else "mlp"


def _host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32, copy=True)
