"""A prefill samples from each sequence's last row, so the end of the model can skip the others.

Rows affect each other only through the KV cache and recurrent state. Once all of those are written,
the remaining matmuls run on the last rows alone: most of the last block, and every block that
shares an earlier one's KV cache.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from torch import Tensor

from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import Act, Add, Norm, Routing, Weight
from archzoo.layers.stateful import StatefulLayer


def min_skipped_rows(backend: Backend) -> float:
    """Fewer do not pay for the gather and the scatter around each matmul."""
    return 513 if backend.runs_kernels and not backend.deterministic else inf


class LastRowsBackend:
    """Stands in for a step's backend. Where it skips rows, they come out as zeros."""

    def __init__(
        self, backend: Backend, batch: Batch, writers: Sequence[StatefulLayer], rows: Tensor
    ) -> None:
        self._backend, self._batch, self._writers = backend, batch, writers
        # One row would take GEMV kernels, in variants that the warm-up has not compiled.
        self._rows = rows.expand(max(len(rows), 2)).long()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def in_proj(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        act: Act | None = None,
        fp32: bool = False,
    ) -> Tensor:
        if not self._skips(x):
            return self._backend.in_proj(x, weight, bias, norm, act, fp32)
        return self._scatter(self._backend.in_proj(x[self._rows], weight, bias, norm, act, fp32))

    def out_proj(self, x: Tensor, weight: Weight, bias: Tensor | None, add: Add | None) -> Tensor:
        if not self._skips(x):
            return self._backend.out_proj(x, weight, bias, add)
        return self._added(self._backend.out_proj(x[self._rows], weight, bias, None), x, add)

    def experts(
        self,
        x: Tensor,
        norm: Norm | None,
        gate_up: Weight,
        down: Weight,
        act: Act,
        routing: Routing,
        add: Add | None,
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> Tensor:
        if not self._skips(x):
            return self._backend.experts(x, norm, gate_up, down, act, routing, add, biases)
        own = type(routing)(routing.ids[self._rows], routing.weights[self._rows])
        parts = self._backend.experts(x[self._rows], norm, gate_up, down, act, own, None, biases)
        return self._added(parts, x, add)

    def _skips(self, x: Tensor) -> bool:
        written = all(layer._has_run(self._batch) for layer in reversed(self._writers))
        return written and len(x) == self._batch.shape.rows

    def _scatter(self, y: Tensor) -> Tensor:
        return y.new_zeros(self._batch.shape.rows, y.shape[1]).index_copy_(0, self._rows, y)

    def _added(self, parts: Tensor, x: Tensor, add: Add | None) -> Tensor:
        whole = self._scatter(parts.sum(0).to(x.dtype))[None]
        return whole if add is None else self._backend.add_norm(whole, x.dtype, None, add, None)[0]
