"""The one door into core for the conformance suite and for tests.

These names are not part of the stable interface: they change together with `archzoo-conformance`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archzoo.api.model import Model
from archzoo.api.parallel import stages_of
from archzoo.checkpoint.source import Source
from archzoo.device import parse_device, parse_dtype
from archzoo.distributed.coordinator import Coordinator
from archzoo.distributed.launcher import LocalRanks
from archzoo.engine.build import build_engine
from archzoo.engine.options import EngineOptions
from archzoo.engine.scheduler import Chunk
from archzoo.engine.speculative.loop import Speculative
from archzoo.engine.speculative.models import ModelProposer
from archzoo.errors import ArchzooError, describe, some
from archzoo.kernels.reference.routing import route as route_groups
from archzoo.kernels.select import NAMES as BACKENDS
from archzoo.kernels.select import obstacle, select_backend
from archzoo.kernels.specs import Groups
from archzoo.layers import Embedding, Head, Indexer, Router, Routing
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.linear import Linear
from archzoo.layers.module import random_integers
from archzoo.layers.norm import Norm
from archzoo.layers.parallel.apply import check_tp_size
from archzoo.layers.stateful import StatefulLayer, StateLayer
from archzoo.layers.stream import Stream
from archzoo.loader.allocate import allocate
from archzoo.loader.bindings import Alternatives, Binding, bind, export
from archzoo.loader.blueprint import Blueprint
from archzoo.loader.fill import load_weights
from archzoo.loader.match import match
from archzoo.loader.mtp import MtpBlueprint
from archzoo.loader.params import slices_of
from archzoo.loader.quantised import dequantised
from archzoo.loader.tensors import open_tensors
from archzoo.quant.formats import detect
from archzoo.registry.architecture import Architecture
from archzoo.registry.catalog import Catalog
from archzoo.registry.config import Config, _paths
from archzoo.registry.plugins import architectures
from archzoo.tokenizer.tokenizer import Tokenizer

__all__ = [
    "BACKENDS",
    "Blueprint",
    "LocalRanks",
    "MtpBlueprint",
    "Source",
    "Tokenizer",
    "describe",
    "obstacle",
    "parse_device",
    "parse_dtype",
    "select_backend",
    "slices_of",
    "some",
]


class Rows(NamedTuple):
    """Positions `start` to `end` of one sequence, within a step."""

    call: int
    """Calls are numbered from 0, in the order in which `observe` first sees them."""
    sequence: int
    """The index of the sequence's result in its call."""
    start: int
    end: int


class Role(NamedTuple):
    """What a plugin takes a stored tensor for."""

    shape: tuple[int, ...]
    kind: str
    """embedding, matrix, gain, bias, selection (a router's own parameter) or other."""
    slots: tuple[str, ...]
    gain: float = 1.0
    """What the model multiplies it by: a scale, or a matrix's root of its fan-in."""
    offset: float = 0.0
    integers: range | None = None

    def random_integers(self, draws: torch.Generator) -> Tensor:
        assert self.integers is not None
        return random_integers(self.integers, self.shape, draws)


def installed(plugin: str | None) -> tuple[dict[str, Architecture], dict[str, str]]:
    """Architectures and drafts by name, of one plugin or of all; and why any plugin is broken."""
    catalog = architectures()
    names = plugin, re.sub(r"^archzoo[-_]", "", plugin or "")
    drafts = {d.model_type: d for d in catalog.drafts if plugin is None or d.plugin in names}
    if plugin is not None:
        if drafts and not any(item.plugin in names for item in catalog.values()):
            return dict(drafts), {}
        catalog = catalog._of_plugin(plugin)
    return {**drafts, **catalog}, {name: catalog._failure(name) for name in catalog.failures}


def claims(architecture: Architecture, raw: Mapping[str, Any]) -> bool:
    """Whether `load` would choose it for this config, if nothing else were installed."""
    try:
        Catalog([architecture], {})._choose(raw, None)
    except ArchzooError:
        return False
    return True


def claimant(raw: Mapping[str, Any], beside: Blueprint) -> Architecture | None:
    """The architecture of a second checkpoint. It needs none if transformers has its class."""
    if all(raw.get(key) == beside.raw.get(key) for key in ("model_type", "architectures")):
        return beside.architecture
    try:
        return architectures()._choose(raw, None)
    except ArchzooError:
        return None


def blueprint(architecture: Architecture, raw: Mapping[str, Any]) -> Blueprint:
    config = parse(architecture, raw)
    return Blueprint(dict(raw), architecture, config, architecture._build(config).eval())


def parse(architecture: Architecture, raw: Mapping[str, Any]) -> Config:
    return architecture._parse(raw)


def spellings(architecture: Architecture) -> dict[str, list[str]]:
    """For each config field, its dotted names in config.json."""
    return {
        name: [".".join(map(str, path)) for path in _paths(name, field)]
        for name, field in architecture.config.model_fields.items()
    }


def rules(plan: Blueprint) -> list[Alternatives]:
    return bind(plan.module, plan.architecture._weight_map(plan.config))


def roles(plan: Blueprint) -> dict[str, Role]:
    """The tensors of the weight map's usual layout. A tied head is not stored."""
    return {
        binding.name: _role(binding)
        for ways in rules(plan)
        for binding in ways[0]
        if not (plan.module.head.tied and binding.slots[0].name == "head.weight")
    }


def vocabulary(plan: Blueprint) -> int:
    """How many token ids a prompt may hold."""
    return plan.module._vocab


def transformed(plan: Blueprint) -> set[str]:
    """The stored tensors that the weight map changes as it loads them."""
    return {b.name for ways in rules(plan) for way in ways for b in way if b.stored.transform}


def exported(model: Model, way: int) -> dict[str, Tensor]:
    weight_map = model.architecture._weight_map(model.config)
    return export(module_of(model), weight_map, way)


def module_of(model: Model) -> CausalLM:
    return model._engine.module


def routers(model: Model) -> list[Router]:
    """A draft's too."""
    return [m for _, m in _named_modules(model) if isinstance(m, Router)]


def indexers(model: Model) -> dict[Indexer, str]:
    """With their names. A draft's too."""
    return {m: name for name, m in _named_modules(model) if isinstance(m, Indexer)}


def _named_modules(model: Model) -> Iterator[tuple[str, nn.Module]]:
    yield from module_of(model).named_modules()
    loop = model._engine.loop
    if isinstance(loop, Speculative) and isinstance(loop.proposer, ModelProposer):
        yield from loop.proposer.draft.module.named_modules(prefix="draft")


def page_size(model: Model) -> int:
    return model._engine.scheduler.page_size


def keeps_state(module: nn.Module) -> bool:
    """Whether it has a layer with recurrent state."""
    return any(isinstance(inner, StateLayer) for inner in module.modules())


def has_cache(module: nn.Module) -> bool:
    """Whether it has a layer with a KV cache or recurrent state."""
    return any(isinstance(inner, StatefulLayer) for inner in module.modules())


def check_parallel(module: CausalLM, tensor_parallel: int, pipeline_parallel: int) -> None:
    """Raise as `load` does for a split that the sizes forbid."""
    check_tp_size(module, tensor_parallel)
    stages_of(module, pipeline_parallel)


def poison_cache(model: Model) -> None:
    """Make any read of a key, a value or a state that was never written show in the logits."""
    for memory in model._engine.runner.kv_cache.layers.values():
        for tensor in memory:
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                tensor.fill_(torch.nan)


@contextmanager
def skipping_rows(model: Model) -> Iterator[None]:
    """Have every prefill end on its last rows alone, as a large one does on a GPU."""
    runner = model._engine.runner
    usual, runner.min_skipped_rows = runner.min_skipped_rows, 1
    try:
        yield
    finally:
        runner.min_skipped_rows = usual


def reset_prefix_cache(model: Model) -> None:
    model._engine.modify(lambda: None)


@contextmanager
def eager(model: Model) -> Iterator[None]:
    """No step is padded or replayed as a CUDA graph, so torch's hooks see every one."""
    runner = model._engine.runner
    before, runner.eager = runner.eager, True
    try:
        yield
    finally:
        runner.eager = before


@contextmanager
def observe(model: Model, on_step: Callable[[list[Rows]], object]) -> Iterator[None]:
    """Before each forward pass, `on_step` is told what its rows are, in order."""
    observers, calls = model._engine.runner.observers, dict[int, int]()

    def observer(chunks: list[Chunk]) -> None:
        on_step(
            [
                Rows(calls.setdefault(seq.client.number, len(calls)), seq.request.id, start, end)
                for seq, start, end, _ in chunks
            ]
        )

    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


@contextmanager
def draft_logits(model: Model, first_only: bool = False) -> Iterator[dict[tuple[int, ...], Tensor]]:
    """For a model with a `DraftLM`: the logits of each round, with a row for each proposal.

    They are listed under the tokens that the sequence had as the round began. With `first_only`,
    a sequence ends with its first round.
    """
    runner, by_index = model._engine.runner, dict[int, Tensor]()
    rounds: dict[tuple[int, ...], Tensor] = {}
    sample = runner.sampler.sample

    def sampling(logits: Tensor, batch: Any, mode: Any, offset: int = 0) -> None:
        by_index.update(enumerate(logits.clone(), offset))
        sample(logits, batch, mode, offset)

    def on_step(chunks: list[Chunk]) -> None:
        for seq, rows in Counter(chunk.seq for chunk in chunks).items():
            if rows > 1:
                rounds[tuple(seq.tokens)] = torch.stack([by_index[index] for index in seq.unread])
                if first_only:
                    seq.limit = len(seq.tokens) + 1

    runner.observers.append(on_step)
    try:
        with eager(model), always_drafting(model), patch.object(runner.sampler, "sample", sampling):
            yield rounds
    finally:
        runner.observers.remove(on_step)


@contextmanager
def always_drafting(model: Model) -> Iterator[None]:
    """The draft does not back off, however seldom it is accepted."""
    loop = model._engine.loop
    assert isinstance(loop, Speculative)
    with patch.object(loop.backoff, "enabled", False):
        yield


@contextmanager
def plugin_kernels(model: Model, but: Iterable[nn.Module] = ()) -> Iterator[None]:
    """A plugin's own kernels run, whatever the backend, except in the modules `but`."""
    backend = model._engine.runner.backend

    def switch(on: bool, *_: object) -> None:
        backend.runs_kernels = on

    with ExitStack() as stack:
        stack.callback(switch, backend.runs_kernels)
        switch(True)
        for module in but:
            stack.enter_context(module.register_forward_pre_hook(partial(switch, False)))
            stack.enter_context(module.register_forward_hook(partial(switch, True)))
        yield


class _EditedRouting(TorchFunctionMode):
    """Passes `edit` whatever one call of `choose` ranks: in `topk`, or through the backend."""

    def __init__(self, edit: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._edit, self._ranked, self._in_backend = edit, False, False

    def choose(self, router: Router, logits: Tensor, x: Stream) -> Routing:
        backend = x._step.backend
        with (
            patch.object(backend, "route", partial(self._route, backend.route)),
            patch.object(backend, "route_groups", partial(self._groups, backend.route_groups)),
            self,
        ):
            routing = router.choose(logits, x)
        # One that chooses by other means is taken to rank its logits.
        return routing if self._ranked else router.choose(self._edit(logits, router.top_k), x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk) and not self._in_backend:
            func = self._topk
        return func(*args, **kwargs or {})

    def _topk(
        self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> torch.return_types.topk:
        if input.ndim != 2 or dim not in (1, -1) or not largest:
            return input.topk(k, dim, largest, sorted)
        self._ranked = True
        ids = self._edit(input, k).topk(k, sorted=sorted).indices
        return torch.return_types.topk((input.gather(1, ids), ids))

    def _route(self, own: Callable[..., Routing], logits: Tensor, k: int, *rule: bool) -> Routing:
        self._ranked = True
        with patch.object(self, "_in_backend", True):
            return own(self._edit(logits, k), k, *rule)

    def _groups(self, own: Callable[..., Routing], logits: Tensor, spec: Groups) -> Routing:
        """Only the rows that the edit moves leave the backend's own routing."""
        self._ranked = True
        with patch.object(self, "_in_backend", True):
            plain, edited = route_groups(logits, spec), route_groups(logits, spec, self._edit)
            ids, weights = own(logits, spec)
        moved = (plain.ids != edited.ids).any(1, keepdim=True)
        return Routing(edited.ids.where(moved, ids), edited.weights.where(moved, weights))


@contextmanager
def edit_routing(model: Model, edit: Callable[[Tensor, int], Tensor]) -> Iterator[None]:
    """`edit` gets what each router ranks, [tokens, experts or groups], and how many win."""

    def choose(router: Router, logits: Tensor, x: Stream) -> Routing:
        return _EditedRouting(edit).choose(router, logits, x)

    reset_prefix_cache(model)
    try:
        for router in routers(model):
            router._hook = choose
        with eager(model):
            yield
    finally:
        for router in routers(model):
            router._hook = None
        reset_prefix_cache(model)


@contextmanager
def edit_key_scores(
    model: Model, edit: Callable[[Indexer, Tensor, Tensor], Tensor]
) -> Iterator[None]:
    """`edit` gets an indexer, its scores [rows, heads, any width], and each row's candidates.

    Only those of a row with more candidates than `top_k` mean anything.
    """
    reset_prefix_cache(model)
    try:
        for indexer in indexers(model):
            indexer._hook = edit
        with eager(model):
            yield
    finally:
        for indexer in indexers(model):
            indexer._hook = None
        reset_prefix_cache(model)


@contextmanager
def load_by_block(
    source: Source,
    plan: Blueprint,
    device: torch.device,
    dtype: torch.dtype,
    backend: str,
    sizes: Mapping[str, Any],
) -> Iterator[Model]:
    """As `archzoo.load`, but a block holds its weights only while it runs."""
    module, weight_map = plan.module, plan.architecture._weight_map(plan.config)
    blocks = module.blocks

    def fill(bindings: list[tuple[Binding, Any]], block: nn.Module, _: Any) -> None:
        allocate(block, device, dtype)
        for binding, tensor in bindings:
            binding.load(tensor.read())

    def empty(block: nn.Module, _: Any, h: Stream) -> None:
        h.tensor()
        for parameter in block.parameters():
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)

    with open_tensors(source) as tensors:
        held = defaultdict(list)
        for pair in match(rules(plan), tensors, weight_map.ignore, module.head.tied):
            path = pair[0].slots[0].name.split(".")
            held[int(path[1]) if path[0] == "blocks" else None].append(pair)
        module.blocks = nn.ModuleList()
        load_weights(module, held[None], device, dtype)
        module.blocks = blocks
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(fill, held[index]))
            block.register_forward_hook(empty)
        options = EngineOptions(device=device, dtype=dtype, backend=backend, **sizes)
        engine = build_engine(options, module, select_backend(backend, device), Coordinator())
        engine.runner.graphs = None
        text = Tokenizer(source, plan.raw, False)
        with Model(plan.architecture, plan.config, engine, text) as model:
            yield model


@contextmanager
def stored_tensors(source: Source) -> Iterator[dict[str, Tensor]]:
    """Mapped from disk, not read."""
    with open_tensors(source) as tensors:
        yield {name: tensor.read() for name, tensor in tensors.items()}


@contextmanager
def dequantised_tensors(source: Source, plan: Blueprint) -> Iterator[dict[str, Tensor] | None]:
    """A quantised checkpoint's weights in fp32, in memory; None for any other checkpoint."""
    with open_tensors(source) as tensors:
        found = plan.format or detect.side_format(tensors, source.json)
        if found is None:
            yield None
            return
        plain = dequantised(rules(plan), found.gather(tensors))
        yield {name: tensor.read() for name, tensor in plain.items()}


def unquantised_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: unquantised_config(value) if isinstance(value, dict) else value
        for key, value in raw.items()
        if key not in detect.KEYS or not value
    }


def _role(binding: Binding) -> Role:
    slot = binding.slots[0]
    module, role = slot.module, Role(binding.shape(), "other", tuple(s.name for s in binding.slots))
    if slot.integers is not None:
        return role._replace(integers=slot.integers)
    if slot.attribute == "bias":
        return role._replace(kind="bias")
    if slot.attribute != "weight":
        return role._replace(kind="selection") if isinstance(module, Router) else role
    if isinstance(module, Norm):
        return role._replace(kind="gain", offset=module.offset)
    if isinstance(module, Embedding):
        return role._replace(kind="embedding", gain=module.scale)
    if isinstance(module, Linear):
        scale = module.scale if isinstance(module, Head) else 1
        return role._replace(kind="matrix", gain=scale * module.inputs**0.5)
    return role
