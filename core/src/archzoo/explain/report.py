"""What `archzoo explain` says of a model, from its config.json alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TypeVar

import torch
from torch import nn

from archzoo.api.load import _max_length
from archzoo.checkpoint.source import Source
from archzoo.device import check_size, parse_dtype
from archzoo.engine.kv_cache import layout
from archzoo.engine.kv_cache.page_tables import PageTables
from archzoo.explain.launch_trace import Launch, Owner, Recorder
from archzoo.explain.parallel_costs import RankCosts, rank_costs
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.module import parameter
from archzoo.layers.stream import Step, Stream
from archzoo.loader.allocate import allocate, weight_bytes
from archzoo.loader.bindings import Binding, bind
from archzoo.loader.blueprint import Blueprint
from archzoo.registry.weight_map import WeightMap

T = TypeVar("T")
_META = torch.device("meta")
_IN_BLOCK = re.compile(r"^blocks\.(\d+)\.?")


@dataclass(frozen=True)
class Placement:
    """Our parameters, and the stored tensors that may hold them: the usual layout first."""

    ours: tuple[str, ...]
    stored: tuple[str, ...]


@dataclass(frozen=True)
class Stage:
    """The launches of each of `blocks`, or those outside the blocks."""

    name: str
    blocks: list[int]
    launches: list[str]


@dataclass(frozen=True)
class Memory:
    dtype: str
    parameters: int
    weight_bytes: int
    cache_bytes_per_token: int
    max_length: int
    request_bytes: int
    """The KV cache of one request of `max_length`, given sliding windows, and its state."""
    state_bytes_per_request: int
    quantised: bool
    """If so, `weight_bytes` is the size unquantised; the files alone tell the packed size."""


@dataclass(frozen=True)
class Explanation:
    model_type: str
    class_name: str
    plugin: str
    layers: list[str]
    weight_map: list[Placement]
    ignored_keys: list[str]
    schedule: list[Stage]
    launches_per_token: int | None
    schedule_error: str | None
    """Why there is no schedule, if the model cannot run without its weights' values."""
    memory: Memory
    ranks: list[RankCosts]
    """One entry for each PP stage; none without TP or PP."""


def explain(
    source: Source,
    plugin: str | None,
    dtype: str,
    max_length: int | None,
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
) -> Explanation:
    """`dtype` "auto" is the one that the config states, as on a GPU."""
    wanted = parse_dtype(dtype)
    check_size(tensor_parallel, "tensor_parallel")
    check_size(pipeline_parallel, "pipeline_parallel")
    blueprint = Blueprint.read(source, plugin)
    architecture, module = blueprint.architecture, blueprint.module
    wanted = wanted or blueprint.stated_dtype or torch.float32
    length, ranks = _max_length(blueprint, max_length), []
    if tensor_parallel * pipeline_parallel > 1:
        build = partial(architecture._build, blueprint.config)
        ranks = rank_costs(build, wanted, length, tensor_parallel, pipeline_parallel)
    plan = layout.CachePlan(module, wanted, length)
    pages = PageTables(0, layout.GPU_PAGE, plan.windows).footprint(length)
    memory = Memory(
        dtype=str(wanted).removeprefix("torch."),
        parameters=sum(weight.numel() for weight in module.parameters()),
        weight_bytes=weight_bytes(module, wanted),
        cache_bytes_per_token=layout.bytes_per_token(module, wanted),
        max_length=length,
        request_bytes=plan.nbytes(pages * layout.GPU_PAGE, 1),
        state_bytes_per_request=plan.state_bytes,
        quantised=blueprint.format is not None,
    )
    placements = _placements(module, architecture._weight_map(blueprint.config))
    layers = list(_outline(module))
    try:
        launches, failure = _trace(module, wanted), None
    except RuntimeError as error:
        launches, failure = [], f"forward() cannot run without real values: {error}"
    return Explanation(
        model_type=architecture.model_type,
        class_name=architecture.names[0],
        plugin=architecture.plugin,
        layers=layers,
        weight_map=placements,
        ignored_keys=_ignored_keys(blueprint),
        schedule=_stages(launches, len(module.blocks)) if launches else [],
        launches_per_token=len(launches) or None,
        schedule_error=failure,
        memory=memory,
        ranks=ranks,
    )


def _ignored_keys(blueprint: Blueprint) -> list[str]:
    section = blueprint.config._section
    read = blueprint.config._keys() | {section}
    inner = [f"{section}.{key}" for key in blueprint.section.keys() - read]
    return sorted([*blueprint.raw.keys() - read, *inner])


def _outline(module: nn.Module) -> Iterator[str]:
    """The module's parts as indented lines. Equal entries of a list are shown once."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            for numbers, lines in _group_equal([_described(item) for item in child]):
                yield f"{name} {_ranges(numbers)}: {lines[0]}"
                yield from lines[1:]
        else:
            first, *rest = _described(child)
            yield f"{name}: {first}"
            yield from rest


def _described(module: nn.Module) -> list[str]:
    details = f" ({text})" if (text := module.extra_repr()) else ""
    return [type(module).__name__ + details, *(f"  {line}" for line in _outline(module))]


def _placements(module: CausalLM, weight_map: WeightMap) -> list[Placement]:
    """One row for all blocks and experts alike, with `{i}` and `{e}` for their numbers."""
    rows = []
    for alternatives in bind(module, weight_map):
        firsts = [
            [binding for binding in alternative if not binding.expert]
            for alternative in alternatives
        ]
        for usual in firsts[0]:
            slots = {slot.name for slot in usual.slots}
            candidates = [
                b
                for alternative in firsts
                for b in alternative
                if any(s.name in slots for s in b.slots)
            ]
            ours = tuple(_IN_BLOCK.sub("blocks.{i}.", slot.name) for slot in usual.slots)
            stored = dict.fromkeys(_pattern(binding, weight_map) for binding in candidates)
            rows.append(Placement(ours, tuple(stored)))
    return list(dict.fromkeys(rows))


def _pattern(binding: Binding, weight_map: WeightMap) -> str:
    module = binding.stored.name
    name = module + binding.name.removeprefix(module.replace("{e}", "0"))
    if block := _IN_BLOCK.match(binding.slots[0].name):
        for place in weight_map._places:
            if name.startswith(prefix := place.replace("{i}", block[1])):
                return f"{place}{name.removeprefix(prefix)}"
    return name


def _trace(module: CausalLM, dtype: torch.dtype) -> list[Launch]:
    """Decode one row on the meta device. The module cannot be used afterwards."""
    module.head.weight = parameter(*module.head.weight.shape)  # untied, so it has its own name
    allocate(module, _META, dtype)
    owners: dict[torch.Tensor, Owner] = {}
    for name, weight in module.named_parameters():
        block = _IN_BLOCK.match(name)
        path = name[block.end() if block else 0 :].removesuffix(".weight")
        owners[weight] = Owner(int(block[1]) if block else None, path)
    recorder = Recorder(owners)

    def begin(index: int, block: torch.nn.Module, *_: object) -> None:
        recorder.block = index
        for weight in block.parameters():  # one that blocks share counts towards its latest user
            if owners[weight].block is not None:
                owners[weight] = owners[weight]._replace(block=index)

    for index, layer in enumerate(module.blocks):
        layer.register_forward_pre_hook(partial(begin, index))
        layer.register_forward_hook(lambda *_: setattr(recorder, "block", None))
    batch = recorder.batch()
    step = Step(recorder, batch, layout.CachePlan(module, dtype, 1).allocate(1, 1, _META), dtype)
    tokens = Stream(step, (1,), batch.device.positions)
    with torch.no_grad(), recorder.watching():
        module.logits(module(tokens))
    return recorder.launches


def _stages(launches: list[Launch], blocks: int) -> list[Stage]:
    by_block: dict[int | None, list[str]] = {block: [] for block in (None, *range(blocks))}
    for block, what in launches:
        by_block[block].append(what)
    outside = by_block.pop(None)
    stages = [
        Stage(f"block{'s' * (len(numbers) > 1)} {_ranges(numbers)}", numbers, own)
        for numbers, own in _group_equal(list(by_block.values()))
    ]
    return [*stages, Stage("outside the blocks", [], outside)]


def _group_equal(items: Sequence[list[T]]) -> list[tuple[list[int], list[T]]]:
    """Each distinct item, with the places where it occurs."""
    places: dict[tuple[T, ...], list[int]] = {}
    for index, item in enumerate(items):
        places.setdefault(tuple(item), []).append(index)
    return [(numbers, list(item)) for item, numbers in places.items()]


def _ranges(numbers: Sequence[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
