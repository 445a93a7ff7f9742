"""What each rank would hold and send under TP and PP, from the config alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from archzoo.api.parallel import stages_of
from archzoo.distributed.group import Group
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.explain.launch_trace import Recorder
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.parallel.apply import shard
from archzoo.layers.parallel.stages import message_width, pack, unpack
from archzoo.layers.stream import Step, Stream
from archzoo.loader.allocate import allocate, weight_bytes

_META = torch.device("meta")


@dataclass(frozen=True)
class RankCosts:
    """The same for each of `ranks`, which form one PP stage."""

    ranks: list[int]
    blocks: list[int]
    weight_bytes: int
    cache_bytes_per_token: int
    state_bytes_per_request: int
    collectives_per_token: int | None
    sent_bytes_per_token: int | None
    """For one decoded token, with ring collectives; None if it cannot be traced."""


class _Counting(Group):
    collectives = 0
    sent = 0.0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self._count(2 * tensor.nbytes / self.size)
        return super().all_reduce(tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        self._count(tensor.nbytes)
        return super().all_gather(tensor)

    def _count(self, per_hop: float) -> None:
        self.collectives += 1
        self.sent += per_hop * (self.size - 1)


def rank_costs(
    build: Callable[[], CausalLM], dtype: torch.dtype, length: int, tensor: int, pipeline: int
) -> list[RankCosts]:
    """`build` makes the whole model anew, without memory."""
    costs = []
    for index, stage in enumerate(stages_of(build(), pipeline)):
        module, group = build(), _Counting(0, tensor)
        shard(module, group)
        module._keep(stage)
        plan, weights = CachePlan(module, dtype, length), weight_bytes(module, dtype)
        try:
            _decode(module, stage, plan, dtype, group)
            traffic: tuple[int | None, int | None] = group.collectives, round(group.sent)
        except RuntimeError:
            traffic = None, None
        ranks = list(range(index * tensor, (index + 1) * tensor))
        sizes = weights, plan.slot_bytes * len(plan.windows), plan.state_bytes
        costs.append(RankCosts(ranks, list(stage), *sizes, *traffic))
    return costs


def _decode(
    module: CausalLM, stage: range, plan: CachePlan, dtype: torch.dtype, group: _Counting
) -> None:
    """One row through the stage, on the meta device."""
    allocate(module, _META, dtype)
    recorder = Recorder({})
    step = Step(recorder, recorder.batch(), plan.allocate(1, 1, _META), dtype)
    h = Stream(step, (1,), step.batch.device.positions)
    with torch.no_grad():
        received = torch.empty(1, message_width(module, dtype), device=_META, dtype=dtype)
        h = unpack(module, h, received, stage.start) if stage.start else module._enter(h)
        h = module._run(h, stage)
        if stage.stop == len(module.blocks):
            module.logits(module._leave(h))
        else:
            to_next_stage = pack(module, h).nbytes  # first: resolving the stream may send too
            group.sent += to_next_stage
