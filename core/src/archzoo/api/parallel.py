"""Sharding a model for TP and PP as it loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise

import torch

from archzoo.device import check_size
from archzoo.distributed import world
from archzoo.distributed.coordinator import Coordinator, GlooCoordinator
from archzoo.errors import BadRequest, Unsupported
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.parallel.apply import check_tp_size, shard
from archzoo.quant.quantiser import Quantiser


class NoRanks(BadRequest):
    """The split is possible, but this process was started alone."""


def stages(blocks: int, count: int) -> list[range]:
    """Each stage's blocks. The earlier stages take the remainder, as the last has the head."""
    if count > blocks:
        raise BadRequest(
            f"pipeline_parallel={count} is more stages than the model's {blocks} blocks; "
            f"use 1 to {blocks}"
        )
    sizes = [blocks // count + (stage < blocks % count) for stage in range(count)]
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def stages_of(module: CausalLM, count: int) -> list[range]:
    """As `stages`, with each cut moved to the nearest place that separates no shared KV cache."""
    blocks = len(module.blocks)
    even = stages(blocks, count)
    allowed = [block for block in range(1, blocks) if module._shared_kv(block) is None]
    if len(allowed) < count - 1:
        reason = next(filter(None, map(module._shared_kv, range(blocks))))
        raise BadRequest(
            f"pipeline_parallel={count} would cut between blocks that share keys and values: "
            f"{reason}; use at most {len(allowed) + 1}"
        )
    cuts = [0]
    for later, stage in zip(range(count - 2, -1, -1), even[1:], strict=True):
        free = [cut for cut in allowed[: len(allowed) - later] if cut > cuts[-1]]
        cuts.append(min((abs(cut - stage.start), cut) for cut in free)[1])
    return [range(*ends) for ends in pairwise([*cuts, blocks])]


class Parallelism:
    """The steps of `load` that concern ranks, in order. For one process they do nothing."""

    def __init__(self, tensor: int, pipeline: int) -> None:
        check_size(tensor, "tensor_parallel")
        check_size(pipeline, "pipeline_parallel")
        self._tensor, self._pipeline, self._size = tensor, pipeline, tensor * pipeline
        self._world = world.current() if self._size > 1 else None
        self.local_rank = None if self._world is None else self._world.local_rank
        self.coordinator = Coordinator()

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Wait for the other ranks. An error inside ends the load on all of them."""
        if self._world is not None and not self._world.size % self._size:
            self.coordinator = GlooCoordinator(self._world, self._size)
        try:
            yield
        except BaseException as error:
            self.coordinator.abandon(error)
            raise

    def check(self, module: CausalLM) -> None:
        """The model's sizes come first, so that a split can be tried without starting ranks."""
        if self._tensor > 1:
            check_tp_size(module, self._tensor)
        stages_of(module, self._pipeline)
        if self._pipeline > 1 and type(module).forward is not CausalLM.forward:
            name = type(module).__name__
            raise Unsupported(f"{name} has its own forward(), so it cannot be cut into stages")
        if self.coordinator.size == self._size:
            return
        asked = f"tensor_parallel={self._tensor} and pipeline_parallel={self._pipeline}"
        command = f"`torchrun --nproc-per-node {self._size} SCRIPT`"
        if self._world is None:
            raise NoRanks(f"{asked} need {self._size} processes; start them with {command}")
        raise BadRequest(
            f"{asked} need {self._size} processes or a multiple of that, not {self._world.size}; "
            f"start them with {command}"
        )

    def shard(
        self, module: CausalLM, device: torch.device, quantiser: Quantiser | None, quantised: bool
    ) -> None:
        """Leave this rank its slices of its stage's layers."""
        if isinstance(coordinator := self.coordinator, GlooCoordinator):
            coordinator.connect(device, self._pipeline)
            shard(module, coordinator.tensor, quantiser=quantiser, quantised=quantised)
            if self._pipeline > 1:
                module._keep(stages_of(module, self._pipeline)[coordinator.pipeline.rank])
