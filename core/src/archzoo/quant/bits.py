"""Codes of 2 to 8 bits, stored in 32-bit words with the lowest bits first."""

from math import gcd

import torch
from torch import Tensor

from archzoo.kernels.specs import cdiv

Window = tuple[slice, ...]
"""A start and a stop for each axis of a weight."""


def words(count: int, bits: int) -> int:
    return cdiv(count * bits, 32)


def unpack(stored: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes along the last axis, as uint8. A code may straddle two words."""
    data = stored.flatten().contiguous().view(torch.uint8).view(*stored.shape[:-1], -1)
    if 8 % bits == 0:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
        return (data[..., None] >> shifts & (1 << bits) - 1).flatten(-2)[..., :count]
    start = torch.arange(count, device=data.device) * bits
    low = data[..., start // 8].int()
    high = data[..., (start // 8 + 1).clamp(max=data.shape[-1] - 1)].int()
    return ((low | high << 8) >> (start % 8).int() & (1 << bits) - 1).to(torch.uint8)


def unpack_window(stored: Tensor, bits: int, window: Window, device: torch.device) -> Tensor:
    """As `unpack`, on the device. Of a mapped file, only the words in the window are touched."""
    *leading, columns = window
    unit = 8 * stored.itemsize
    start = columns.start - columns.start % (unit // gcd(unit, bits))  # where a word starts too
    held = stored[(*leading, slice(start * bits // unit, cdiv(columns.stop * bits, unit)))]
    return unpack(held.to(device), bits, columns.stop - start)[..., columns.start - start :]


def code_dtype(bits: int) -> torch.dtype:
    """What holds such codes in memory: uint8 for 4 bits or fewer, else int8."""
    return torch.uint8 if bits <= 4 else torch.int8


def recentred(unsigned: Tensor, bits: int) -> Tensor:
    """Unsigned codes or zeros, moved so that their middle is that of `code_dtype`."""
    shift = (8 if bits <= 4 else 0) - (1 << bits - 1)
    return (unsigned + shift % 256 if shift else unsigned).view(code_dtype(bits))
