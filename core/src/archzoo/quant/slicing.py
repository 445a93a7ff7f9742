"""A window of a quantised weight, as a smaller weight of the same kind."""

from dataclasses import replace
from functools import partial
from math import gcd

import torch
from torch import Tensor

from archzoo.quant.bits import Window
from archzoo.quant.formats.bnb import Table
from archzoo.quant.matrix import Affine, Codes, Quantised

_CPU = torch.device("cpu")


def shape_of(window: Window) -> tuple[int, ...]:
    return tuple(run.stop - run.start for run in window)


def part_of(whole: Quantised, window: Window) -> Quantised:
    if isinstance(whole, Affine):
        return _affine_part(whole, window)
    assert isinstance(whole, Table)
    return replace(whole, shape=shape_of(window), window=window)


def sorted_by_group(whole: Affine) -> Affine:
    """The weight with its columns in its layout's order."""
    assert whole.layout is not None
    order = whole.layout.order

    def decode_part(device: torch.device, window: Window) -> Codes:
        assert order is not None
        codes, scales, zeros, _ = whole.decode(device)
        return Codes(codes[window[:-1]][..., order[window[-1]].to(device)], scales, zeros)

    every = tuple(slice(0, size) for size in whole.shape)
    decode = partial(decode_part, window=every)
    return replace(whole, decode=decode, decode_part=decode_part, groups=None)


def _affine_part(whole: Affine, window: Window) -> Affine:
    """Every row gets its own scales, and a block that the window cuts becomes smaller blocks."""
    (*stack, rows, columns), (height, width) = window, whole.block
    length, groups = columns.stop - columns.start, whole.groups
    at_rows = rows if height == 1 else torch.arange(rows.start, rows.stop) // height
    at_columns: slice | Tensor = slice(None)
    if length < whole.shape[-1] and groups is not None:
        at_columns, groups = groups[columns].unique(return_inverse=True)
    elif length < whole.shape[-1]:
        width = length if width >= whole.shape[-1] else gcd(width, length, columns.start)
        at_columns = torch.arange(columns.start, columns.stop, width) // whole.block[1]

    def cropped(grid: Tensor, device: torch.device) -> Tensor:
        return grid[(*stack, at_rows)][..., at_columns].to(device)

    def decode(device: torch.device) -> Codes:
        if whole.decode_part is not None:
            codes, scales, zeros, by_row = whole.decode_part(device, window)
        else:  # on a CPU, codes of 8 bits are the mapped file itself
            codes, scales, zeros, by_row = whole.decode(_CPU)
            codes = codes[window].to(device)
        zeros = None if zeros is None else cropped(zeros, device)
        by_row = None if by_row is None else by_row[window[:-1]].to(device)
        return Codes(codes, cropped(scales, device), zeros, by_row)

    return replace(
        whole,
        shape=shape_of(window),
        block=(1, width),
        decode=decode,
        groups=groups,
        decode_part=None,
    )
