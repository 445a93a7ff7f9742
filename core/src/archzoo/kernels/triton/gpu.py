"""What a GPU offers, and the one place where kernels are launched."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

COUNTERS = 1 << 16
_INTERPRETED_SM_COUNT = 8


@dataclass
class Gpu:
    sm_count: int
    shared_bytes: int
    """Shared memory that one program may use."""
    hopper: bool
    """Whether dependent launch and bulk prefetch exist."""
    fp8: bool
    counters: Tensor
    """Zeros, with which a kernel's programs find out who is last. The last one resets its own."""
    batch_invariant: bool = False
    """Round each product and sum as written, so that a kernel's variants agree to the bit."""

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        counters = torch.zeros(COUNTERS, dtype=torch.int32, device=device)
        if device.type != "cuda":  # Triton's interpreter
            return cls(_INTERPRETED_SM_COUNT, 227 << 10, False, True, counters)
        gpu = torch.cuda.get_device_properties(device)
        return cls(
            gpu.multi_processor_count,
            gpu.shared_memory_per_block_optin,  # type: ignore[attr-defined]
            gpu.major >= 9,
            (gpu.major, gpu.minor) >= (8, 9),
            counters,
        )

    @property
    def compiles(self) -> bool:
        """False in Triton's interpreter, which is quickest with few and large programs."""
        return self.sm_count > _INTERPRETED_SM_COUNT

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        options |= {"HOPPER": self.hopper, "launch_pdl": self.hopper}
        kernel[grid](*args, enable_fp_fusion=not self.batch_invariant, **options)


def power_of_two(size: int) -> int:
    """The least one that is not smaller."""
    return 1 << (size - 1).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
