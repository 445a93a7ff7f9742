"""Writing a plugin's rows to the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import cdiv
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2


@triton.jit
def _store_rows(
    x: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    EVERY: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    row, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    kept = (slot >= 0) & ((tl.load(positions + row) + 1) % EVERY == 0) & (d < WIDTH)
    pdl_wait(PDL)
    target = pool + slot // PAGE_SIZE * PAGE_STRIDE + slot % PAGE_SIZE // EVERY * WIDTH
    tl.store(target + d, tl.load(x + row * WIDTH + d, mask=kept), mask=kept)


def store_rows(gpu: Gpu, x: Tensor, pool: Tensor, every: int, batch: Batch) -> None:
    block = min(next_power_of_2(x.shape[1]), 1024)
    gpu.launch(
        _store_rows,
        (len(x), cdiv(x.shape[1], block)),
        *(x, pool, batch.device.slots, batch.device.positions),
        WIDTH=x.shape[1],
        PAGE_STRIDE=pool.stride(0),
        PAGE_SIZE=batch.page_size,
        EVERY=every,
        BLOCK=block,
        num_warps=clamp(block // 256, 1, 4),
    )
