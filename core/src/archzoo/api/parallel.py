"""Dividing a model among ranks as it loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch

from archzoo.device import check_size
from archzoo.distributed import world
from archzoo.distributed.coordinator import Coordinator, GlooCoordinator
from archzoo.engine.engine import Engine
from archzoo.engine.parallel.pipeline import PipelineEngine
from archzoo.engine.parallel.tensor import RankedEngine
from archzoo.engine.speculative.loop import RankedSpeculativeEngine, SpeculativeEngine
from archzoo.engine.speculative.proposers import LoadedDraft
from archzoo.errors import ArchzooError
from archzoo.kernels.backend import Backend
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.parallel.apply import check_split, shard
from archzoo.quant.quantiser import Quantiser


class NoRanks(ArchzooError):
    """The split is possible, but this process was started alone."""


def stages(blocks: int, count: int) -> list[range]:
    """Each stage's blocks. The earlier stages take the odd ones, as the last has the head."""
    if count > blocks:
        raise ArchzooError(
            f"pipeline_parallel={count} is more stages than the model's {blocks} blocks; "
            f"use 1 to {blocks}"
        )
    sizes = [blocks // count + (stage < blocks % count) for stage in range(count)]
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


class Splitting:
    """The steps of `load` that concern ranks, in order. For one process they do nothing."""

    def __init__(self, tensor: int, pipeline: int) -> None:
        check_size(tensor, "tensor_parallel")
        check_size(pipeline, "pipeline_parallel")
        self._tensor, self._pipeline, self._size = tensor, pipeline, tensor * pipeline
        self._world = world.current() if self._size > 1 else None
        self.local_rank = None if self._world is None else self._world.local_rank
        self.ranks = Coordinator()

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Wait for the other ranks. An error inside ends the load on all of them."""
        if self._world is not None and not self._world.size % self._size:
            self.ranks = GlooCoordinator(self._world, self._size)
        try:
            with self.ranks.lockstep():
                yield
        except BaseException:
            self.ranks.close()
            raise

    def check(self, module: CausalLM) -> None:
        """The model's sizes come first, so that a split can be tried without starting ranks."""
        if self._tensor > 1:
            check_split(module, self._tensor)
        stages(len(module.blocks), self._pipeline)
        if self._pipeline > 1 and type(module).forward is not CausalLM.forward:
            name = type(module).__name__
            raise ArchzooError(f"{name} has its own forward(), so it cannot be cut into stages")
        if self.ranks.size == self._size:
            return
        asked = f"tensor_parallel={self._tensor} and pipeline_parallel={self._pipeline}"
        command = f"`torchrun --nproc-per-node {self._size} SCRIPT`"
        if self._world is None:
            raise NoRanks(f"{asked} need {self._size} processes; start them with {command}")
        raise ArchzooError(
            f"{asked} need {self._size} processes or a multiple of that, not {self._world.size}; "
            f"start them with {command}"
        )

    def agree(self, **settings: object) -> None:
        """Refuse ranks that were not asked for the same model."""
        settings |= {"tensor_parallel": self._tensor, "pipeline_parallel": self._pipeline}
        self.ranks.agree("load", **settings)

    def divide(
        self, module: CausalLM, device: torch.device, quantiser: Quantiser | None, quantised: bool
    ) -> None:
        """Leave this rank its slices of its stage's layers."""
        if isinstance(ranks := self.ranks, GlooCoordinator):
            ranks.connect(device, self._pipeline)
            shard(module, ranks.tensor, quantiser=quantiser, quantised=quantised)
            if self._pipeline > 1:
                module._keep(stages(len(module.blocks), self._pipeline)[ranks.pipeline.rank])

    def engine(
        self, module: CausalLM, backend: Backend, draft: LoadedDraft | None, **options: Any
    ) -> Engine:
        kind: type[Engine] = Engine if draft is None else SpeculativeEngine
        if draft is not None:
            options["draft"] = draft
        if isinstance(self.ranks, GlooCoordinator):
            self.ranks.exchange(
                "the end of loading"
            )  # ranks that share a GPU see what is left of it
            options["ranks"] = self.ranks
            kind = RankedEngine if draft is None else RankedSpeculativeEngine
        return (PipelineEngine if self._pipeline > 1 else kind)(module, backend, **options)
