"""Matmuls of few rows with a column-major matrix, as batches of smaller ones.

BLAS threads such a matmul badly, but gives each thread its own share of a batch.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

MAX_ROWS = 64
MIN_WEIGHTS = 1 << 16
"""A smaller matrix is not worth a second thread."""
MIN_INPUTS = 128
"""In a thread's share of the inputs, so that the partial sums stay small."""
PAGE_BYTES, STREAMS, MAX_STREAMED = 4096, 8, 1 << 21
"""Columns shorter than a page are read in so many streams, if the partial sums fit in the cache."""
_MKL = torch.backends.mkl.is_available()
"""Without it, a batch is a loop of calls, so it should be short."""


def product(x: Tensor, matrix: Tensor) -> Tensor | None:
    """`x @ matrix.T`, or None if one call of BLAS does as well."""
    (outputs, inputs), (stride, step), rows = matrix.shape, matrix.stride(), x.shape[0]
    if stride != 1 or not 0 < rows <= MAX_ROWS or outputs * inputs < MIN_WEIGHTS:
        return None
    threads = torch.get_num_threads()
    if rows == 1 and x.dtype == torch.float32:
        narrow = step * 4 < PAGE_BYTES and outputs * inputs <= MAX_STREAMED
        if narrow and _MKL and not inputs % STREAMS:
            return _in_streams(x, matrix, outputs, inputs // STREAMS, step)
        size = inputs // threads
        if threads > 1 and size * threads == inputs and size >= MIN_INPUTS:
            # Split-K: each thread reads one run of memory.
            slabs = matrix.as_strided((threads, size, outputs), (size * step, step, 1))
            return torch.bmm(x.view(threads, 1, size), slabs).sum(0)
    if (parts := math.gcd(outputs, threads)) == 1:
        return None
    slices = matrix.view(parts, -1, inputs).mT
    return torch.bmm(x.expand(parts, -1, -1), slices).transpose(0, 1).reshape(rows, -1)


def _in_streams(x: Tensor, matrix: Tensor, outputs: int, parts: int, step: int) -> Tensor:
    """Split-K, where part i has the inputs i, i + parts, i + 2 * parts and so on.

    BLAS reads several columns at once, and a CPU prefetches them badly if they share a page.
    Columns this far apart do not, and the next part continues each where the last one ended.
    """
    order, ones = _streams(parts)
    columns = matrix.as_strided((parts, STREAMS, outputs), (step, parts * step, 1))
    return torch.mm(ones, torch.bmm(x.take(order), columns).view(parts, outputs))


@lru_cache(maxsize=16)
def _streams(parts: int) -> tuple[Tensor, Tensor]:
    order = torch.arange(parts * STREAMS, device="cpu").view(STREAMS, 1, parts).permute(2, 1, 0)
    return order.contiguous(), torch.ones(1, parts, dtype=torch.float32, device="cpu")
