"""Cheap checksums, by which ranks find out that they were given different things."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

_SAMPLE = 256


def fingerprint(value: object) -> int:
    """Of a tensor, only its shape and an even sample of its values count."""
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: item[0])
    if isinstance(value, list | tuple):
        value = [fingerprint(item) for item in value]
    elif isinstance(value, Tensor):
        count = value.numel()
        places = torch.arange(0, count, count // _SAMPLE | 1, device=value.device)
        value = list(value.shape), value.detach().take(places).tolist()
    return zlib.crc32(value if isinstance(value, bytes) else repr(value).encode())
