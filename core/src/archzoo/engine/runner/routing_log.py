"""Noting the routers' choices during a step, in a way that a CUDA graph can replay."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archzoo.engine.kv_cache.routed_experts import RoutedExperts
from archzoo.engine.scheduler import Chunk
from archzoo.layers.moe import Router
from archzoo.layers.stream import Stream, probed


class StepRouting(NamedTuple):
    """A step's choices on their way to the host, and for each chunk where they belong."""

    ids: Tensor
    records: list[RoutedExperts | None]

    def deliver(self, chunks: Sequence[Chunk]) -> None:
        """Call this after the step, and before its tokens are appended."""
        ids, row = self.ids.numpy(), 0
        for (seq, start, end, last), record in zip(chunks, self.records, strict=True):
            rows = slice(row, row := row + end - start)
            if record is None:
                continue
            record.write(start, ids[rows])  # also if it is done: others may share its pages
            if last and not seq.done and seq.routed_length < end:
                seq.routed_experts.append(record.read(seq.routed_length, end))
                seq.routed_length = end


class RoutingLog:
    def __init__(self, model: nn.Module, max_rows: int, device: torch.device) -> None:
        routers = [module for module in model.modules() if isinstance(module, Router)]
        self._layers: dict[nn.Module, int] = {router: i for i, router in enumerate(routers)}
        size = max_rows, len(routers), routers[0].top_k
        self._ids = torch.full(size, -1, dtype=torch.int32, device=device)

    def attach(self, tokens: Stream) -> Stream:
        """The same tokens, in a step whose routers write here."""

        def probe(layer: nn.Module, value: Callable[[], Any]) -> None:
            if layer in self._layers:
                self._ids[: tokens.shape[0], self._layers[layer]] = value().ids

        return probed(tokens, probe)

    def to_host(self, chunks: Sequence[Chunk]) -> StepRouting:
        """The copy is only queued."""
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        ids = self._ids[:rows].to("cpu", non_blocking=True, copy=True)
        return StepRouting(ids, [chunk.seq.routing for chunk in chunks])
