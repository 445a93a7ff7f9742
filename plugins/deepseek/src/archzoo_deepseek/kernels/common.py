"""What the kernels share: tile sizes, a matmul, and reading a `Paged` cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import Paged


def has_large_tiles(x: Tensor) -> bool:
    """Whether a program has Hopper's shared memory."""
    return x.is_cuda and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def padded(size: int) -> int:
    """The side of a tile that `tl.dot` takes."""
    return max(int(triton.next_power_of_2(size)), 16)


def geometry(cache: Paged) -> tuple[int, int, int, int]:
    """The constants that `entries` takes."""
    return cache.pool.stride(0), cache.pool.shape[2], cache.page_size, cache.every


def score_grid(keys: Paged, tile_rows: int) -> tuple[int, int]:
    """A program for each row and split of the keys. The interpreter is fastest with few."""
    rows = len(keys.lengths)
    return rows, max(4, min(1024 * tile_rows // rows, 256)) if keys.pool.is_cuda else 2


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """fp32 inputs stay fp32, where the default would round them to TF32."""
    return tl.dot(a, b, acc, input_precision="ieee" if a.dtype == tl.float32 else None)


@triton.jit
def entries(
    pool: tl.tensor, pages: tl.tensor, j: tl.tensor, GEOMETRY: tl.constexpr, mask: tl.tensor = None
) -> tl.tensor:
    """Pointers to these entries of the sequence whose pages begin at `pages`."""
    PAGE_SIZE: tl.constexpr = GEOMETRY[2]
    EVERY: tl.constexpr = GEOMETRY[3]
    position = (j + 1) * EVERY - 1
    page = tl.load(pages + position // PAGE_SIZE, mask=mask).to(tl.int64)
    return pool + page * GEOMETRY[0] + position % PAGE_SIZE // EVERY * GEOMETRY[1]


@triton.jit
def tile_lengths(
    page_starts: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """The lengths of the rows at these offsets from the program's own, or 0 if not in its tile.

    Of each aligned run of `ROWS` rows, a sequence's first takes all of that sequence's.
    """
    row = tl.program_id(0)
    start = tl.load(page_starts + row)
    leads = tl.load(page_starts + row - 1, mask=row % ROWS > 0, other=-1) != start
    inside = leads & (row % ROWS + offsets < ROWS) & (row + offsets < tl.num_programs(0))
    inside &= tl.load(page_starts + row + offsets, mask=inside, other=-1) == start
    return tl.load(lengths + row + offsets, mask=inside, other=0)
