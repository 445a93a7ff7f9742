"""Reaching into a running model: to watch its parts or its routers, or to load block by block."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from archzoo import Model, Stream
from archzoo.engine.engine import Engine
from archzoo.engine.request import Request
from archzoo.engine.scheduler import Plan
from archzoo.kernels.reference.routing import route as route_groups
from archzoo.layers import Router, Routing, SigmoidRouter
from archzoo.layers.stateful import KVLayer, StateLayer
from archzoo.loader import allocate
from archzoo.loader import fill as loader
from archzoo.loader.bindings import Binding
from archzoo.loader.match import match
from archzoo.loader.tensors import open_tensors
from archzoo_conformance import internals
from archzoo_conformance.results import Part
from archzoo_conformance.scenarios import Drive
from archzoo_conformance.traces import Call, Stage, Trace, joined


def trace(model: Model, drive: Drive, feed: Trace) -> tuple[Trace, Tensor]:
    """Run a drive with every stage starting from the input that `feed` has for it.

    The rows of `feed` are the drive's sequences, one after another. Returns the values of the
    rows that were computed, and which row of `feed` each of them is.
    """
    engine = model._engine
    runner, run, launch = engine.runner, engine.run, engine.runner.launch
    module, last = runner.model, len(runner.model.blocks)
    lengths = torch.tensor([len(tokens.ids) for tokens in drive.sequences])
    unclaimed = iter((lengths.cumsum(0) - lengths).tolist())
    starts: dict[Request, int] = {}
    rows: list[Tensor] = []
    steps: list[Trace] = []
    calls: list[tuple[Part, str, Stream, Stream]] = []

    def claim(requests: list[Request]) -> None:
        starts.update({request: next(unclaimed) for request in requests})
        run(requests)

    def begin(plan: Plan) -> Any:
        chunks = plan.decodes + plan.prefills
        rows.append(torch.cat([torch.arange(c.start, c.end) + starts[c.request] for c in chunks]))
        steps.append([])
        return launch(plan)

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
                close(module.logits(fed))
        return fed

    with ExitStack() as stack:
        stack.enter_context(patch.object(engine, "run", claim))
        stack.enter_context(patch.object(runner, "launch", begin))
        stack.enter_context(_afresh(model))
        for index, stage in enumerate([module.embed, *module.blocks]):
            hook = stage.register_forward_hook(partial(leave, index), prepend=True)
            stack.enter_context(hook)
        for block in module.blocks:
            for name, child in _children(block):
                stack.enter_context(child.register_forward_hook(partial(note, _part(child), name)))
        drive.run(model)
    return joined(steps), torch.cat(rows)


@contextmanager
def routing(model: Model, edit: Callable[[Tensor, int], Tensor]) -> Iterator[None]:
    """Give `edit` what each router ranks, [tokens, experts or groups], and how many win."""

    def choose(original: Any, router: Router, logits: Tensor, x: Stream) -> Any:
        if not isinstance(router, SigmoidRouter):
            return original(edit(logits, router.top_k), x)
        # Only the rows that the edit moves leave the backend's own routing.
        plain, edited = (route_groups(logits, router._spec(), *own) for own in ((), (edit,)))
        moved = (plain.ids != edited.ids).any(1, keepdim=True)
        ids, weights = original(logits, x)
        return Routing(edited.ids.where(moved, ids), edited.weights.where(moved, weights))

    with ExitStack() as stack:
        stack.enter_context(_afresh(model))
        for router in internals.routers(model):
            wrapped = partial(choose, router.choose, router)
            stack.enter_context(patch.object(router, "choose", wrapped))
        yield


def _afresh(model: Model) -> AbstractContextManager[object]:
    """No prefix of an earlier run is reused, and no step is padded or replayed as a graph."""
    model._engine.scheduler.restart([])
    return patch.object(model._engine.runner.backend, "captures", lambda shape: False)


@contextmanager
def load_by_block(
    source: internals.Source,
    plan: internals.Blueprint,
    device: torch.device,
    dtype: torch.dtype,
    backend: str,
    sizes: Mapping[str, Any],
) -> Iterator[Model]:
    """As `archzoo.load`, but a block holds its weights only while it runs."""
    module, weight_map = plan.module, plan.architecture._weight_map(plan.config)
    blocks = module.blocks

    def fill(bindings: list[tuple[Binding, Any]], block: nn.Module, _: Any) -> None:
        allocate.allocate(block, device, dtype)
        for binding, tensor in bindings:
            binding.load(tensor.read())

    def empty(block: nn.Module, _: Any, h: Stream) -> None:
        h.tensor()
        for parameter in block.parameters():
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)

    with open_tensors(source) as tensors:
        held = defaultdict(list)
        for pair in match(internals.rules(plan), tensors, weight_map.ignore, module.head.tied):
            path = pair[0].slots[0].name.split(".")
            held[int(path[1]) if path[0] == "blocks" else None].append(pair)
        module.blocks = nn.ModuleList()
        loader.load_weights(module, held[None], device, dtype)
        module.blocks = blocks
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(fill, held[index]))
            block.register_forward_hook(empty)
        engine = Engine(module, internals.select_backend(backend, device), **sizes)
        engine.runner.graphs = None
        text = internals.Tokenizer(source, plan.raw, False)
        length = sizes["max_length"]
        with Model(plan.architecture, plan.config, module, engine, text, length) as model:
            yield model


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from ((f"{name}.{inner}", item) for inner, item in _children(child))
        else:
            yield name, child


def _part(module: nn.Module) -> Part:
    if any(isinstance(inner, KVLayer | StateLayer) for inner in module.modules()):
        return "attention"
    return "norm" if any(c.__name__.endswith("Norm") for c in type(module).__mro__) else "mlp"


def _host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32, copy=True)
