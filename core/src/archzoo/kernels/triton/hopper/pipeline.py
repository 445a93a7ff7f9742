"""A producer warp fills a ring of shared-memory stages by TMA, and consumer warpgroups empty it.

Each stage has two mbarriers: `full` flips when its copies have landed, and `empty` when every
consumer has read it.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

_DTYPES = {
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float8_e4m3fn: gl.float8e4nv,
    torch.uint8: gl.uint8,
    torch.int32: gl.int32,
}


def takes(*tensors: Tensor) -> bool:
    """Whether TMA can copy their rows for the tensor cores."""
    return all(
        t.dtype in _DTYPES
        and t.is_contiguous()
        and not (t.data_ptr() % 16 or t.shape[-1] * t.itemsize % 16)
        for t in tensors
    )


def descriptor(tensor: Tensor, *block: int) -> Any:
    """For copying blocks of this shape. What lies outside the tensor arrives as zeros."""
    return TensorDescriptor.from_tensor(tensor, list(block), _layout(block, tensor.dtype))


@cache
def _layout(block: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Making one takes as long as a whole launch."""
    return gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[dtype])


@gluon.jit
def allocate_stages(source: gl.base_value, COUNT: gl.constexpr) -> Any:
    shape: gl.constexpr = [COUNT] + source.block_type.shape  # noqa: RUF005
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def allocate_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def wait_for(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    """Wait until a step's stage has flipped. Steps -STAGES to -1 count as flipped."""
    STAGES: gl.constexpr = barriers.shape[0]
    mbarrier.wait(barriers.index((step + STAGES) % STAGES), ((step + STAGES) // STAGES + 1) & 1)
