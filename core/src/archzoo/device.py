"""Reading the options of `load`: devices, dtypes and sizes."""

import torch

from archzoo.errors import ArchzooError

_DTYPES = {
    torch.float32: ("float32", "fp32", "float"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "half"),
}


def parse_device(device: str | torch.device, local_rank: int | None = None) -> torch.device:
    """Ranks that name no card take the machine's cards in turn."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError):
        place = None
    if place is None or place.type not in ("cpu", "cuda"):
        raise ArchzooError(f"device={device!r} is not supported; use auto, cpu, cuda or cuda:N")
    if place.type == "cpu":
        return torch.device("cpu")
    if (place.index or 0) >= torch.cuda.device_count():
        raise ArchzooError(
            f"device={device!r}: torch sees {torch.cuda.device_count()} CUDA devices"
        )
    if place.index is None and local_rank is not None:
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device() if place.index is None else place.index)


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None for "auto"."""
    known = known_dtype(dtype)
    if known is None and dtype != "auto":
        raise ArchzooError(
            f"dtype={dtype!r} is not supported; use auto, float32, bfloat16 or float16"
        )
    return known


def known_dtype(dtype: object) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return next((known for known, names in _DTYPES.items() if name in names), None)


def check_size(size: object, name: str) -> None:
    if type(size) is not int or size < 1:
        raise ArchzooError(f"{name} must be a positive integer, not {size!r}")
