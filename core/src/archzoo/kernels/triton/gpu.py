"""A GPU's limits and features, and the one place where kernels are launched."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

COUNTERS = 1 << 16
GLUON_SUPPORTED = triton.__version__.startswith(("3.6.", "3.7."))
"""Gluon is experimental, so under another Triton the `hopper` package may not even import."""


@dataclass
class Gpu:
    capability: int
    """The compute capability, as in sm_90. A higher one may have less shared memory."""
    sm_count: int
    shared_bytes: int
    """The most shared memory that one program (a thread block) may use."""
    counters: Tensor
    """Zeroed atomic counters for `common.is_last`, which leaves them zeroed."""
    batch_invariant: bool = False
    """Turns off FMA contraction, so that a kernel's variants agree bitwise."""
    interpreted: bool = False
    """Whether this is Triton's interpreter, which is fastest with few, large programs."""
    compile_only: Callable[[partial[Any]], None] | None = None
    """If set, no kernel is launched. This is given a function that compiles it instead."""

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        counters = torch.zeros(COUNTERS, dtype=torch.int32, device=device)
        if device.type != "cuda":  # Triton's interpreter has FP8, and runs no PTX
            return cls(89, 8, 99 << 10, counters, interpreted=True)
        gpu = torch.cuda.get_device_properties(device)
        return cls(
            10 * gpu.major + gpu.minor,
            gpu.multi_processor_count,
            gpu.shared_memory_per_block_optin,  # type: ignore[attr-defined]
            counters,
        )

    @property
    def fp8(self) -> bool:
        return self.capability >= 89

    @property
    def pdl(self) -> bool:
        """Whether it has programmatic dependent launch, and bulk prefetch into L2."""
        return self.capability >= 90

    @property
    def large_tiles(self) -> bool:
        """Whether the tiles tuned on Hopper fit. They do on sm_100, but not on sm_120."""
        return self.shared_bytes >= 227 << 10

    @property
    def warp_specialises(self) -> bool:
        """Whether the kernels in `hopper` may run."""
        return self.capability == 90 and GLUON_SUPPORTED and not self.batch_invariant

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """With `launch_pdl=False`, the kernel starts only when all earlier ones have ended."""
        options = {"PDL": self.pdl, "launch_pdl": self.pdl} | options
        options |= {"enable_fp_fusion": not self.batch_invariant}
        if self.compile_only is None:
            kernel[grid](*args, **options)
        else:
            self.compile_only(partial(kernel.warmup, *args, grid=grid, **options))


def next_power_of_2(size: int) -> int:
    """The next power of two, or `size` if it is one."""
    return 1 << (size - 1).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
