"""Devices, dtypes and sizes as `load` takes them, and a device's free memory."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from archzoo.errors import BadRequest

_DTYPES = {
    torch.float32: ("float32", "fp32", "float"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "half"),
}


def parse_device(device: str | torch.device, local_rank: int | None = None) -> torch.device:
    """Ranks that name no GPU take the machine's GPUs in turn."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError):
        place = None
    if place is None or place.type not in ("cpu", "cuda"):
        raise BadRequest(f"device={device!r} is not supported; use auto, cpu, cuda or cuda:N")
    if place.type == "cpu":
        return torch.device("cpu")
    if (place.index or 0) >= torch.cuda.device_count():
        raise BadRequest(f"device={device!r}: torch sees {torch.cuda.device_count()} CUDA devices")
    if place.index is None and local_rank is not None:
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device() if place.index is None else place.index)


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None for "auto"."""
    known = known_dtype(dtype)
    if known is None and dtype != "auto":
        raise BadRequest(
            f"dtype={dtype!r} is not supported; use auto, float32, bfloat16 or float16"
        )
    return known


def known_dtype(dtype: object) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return next((known for known, names in _DTYPES.items() if name in names), None)


def check_size(size: object, name: str) -> None:
    if type(size) is not int or size < 1:
        raise BadRequest(f"{name} must be a positive integer, not {size!r}")


def free_bytes(device: torch.device) -> int | None:
    """What a GPU has free, or all that a host could give, if that can be known."""
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    limits = []
    if device.type == "cpu":
        with suppress(AttributeError, ValueError, OSError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        with suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def check_fits(nbytes: int, device: torch.device, what: str, remedy: str) -> None:
    """Refuse results that would take a GPU's free memory, or three quarters of a host's."""
    if (free := free_bytes(device)) is None:
        return
    if nbytes > (most := free if device.type == "cuda" else free * 3 // 4):
        raise BadRequest(
            f"{what} need {nbytes / 1e9:.1f} GB on {device}, where a call may take "
            f"{most / 1e9:.1f} GB; {remedy}"
        )
