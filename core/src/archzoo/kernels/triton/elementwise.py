"""The small kernels between matmuls: embedding, add and norm, activation, RoPE's table."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Add, Norm, cdiv
from archzoo.kernels.triton import common
from archzoo.kernels.triton.common import load_upto, pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2


@triton.jit(do_not_specialize=["count"])
def _resolve_tokens(
    tokens: tl.tensor, sampled: tl.tensor, out: tl.tensor, count: tl.tensor, PDL: tl.constexpr
) -> None:
    pdl_trigger(PDL)
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    token = tl.load(tokens + i, mask=i < count, other=0)
    pdl_wait(PDL)
    earlier = tl.load(sampled - 1 - token, mask=token < 0, other=0)
    tl.store(out + i, tl.maximum(tl.maximum(token, earlier), 0), mask=i < count)


def resolve_tokens(gpu: Gpu, tokens: Tensor, sampled: Tensor) -> Tensor:
    out = torch.empty_like(tokens)
    gpu.launch(_resolve_tokens, (cdiv(len(tokens), 256),), tokens, sampled, out, len(tokens))
    return out


@triton.jit
def _embed(
    ids: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    pdl_wait(PDL)
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    values = load_upto(table + tl.load(ids + row).to(tl.int64) * WIDTH + k, k, WIDTH, 1024)
    tl.store(out + row * WIDTH + k, values.to(tl.float32) * scale, mask=k < WIDTH)


def embed(gpu: Gpu, ids: Tensor, table: Tensor, scale: float) -> Tensor:
    width = table.shape[1]
    out = table.new_empty(len(ids), width)
    gpu.launch(_embed, (len(ids), cdiv(width, 1024)), ids, table, out, float(scale), WIDTH=width)
    return out


@triton.jit
def _load_affine(
    gamma: tl.tensor, beta: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    k = tl.arange(0, BLOCK)
    gammas, betas = 1.0, 0.0
    if gamma is not None:
        gammas = load_upto(gamma + k, k, WIDTH, BLOCK).to(tl.float32)
    if beta is not None:
        betas = load_upto(beta + k, k, WIDTH, BLOCK).to(tl.float32)
    return gammas, betas


@triton.jit
def _standardize(x: tl.tensor, eps: tl.tensor, CENTERED: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    valid = tl.arange(0, x.shape[0]) < WIDTH
    _, x, rstd = common.norm_stats(tl.where(valid, x, 0.0), valid, eps, WIDTH, CENTERED)
    return x * rstd


@triton.jit
def _add_norm(
    parts: tl.tensor,
    residual: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    scale: tl.tensor,
    branch_gamma: tl.tensor,
    branch_beta: tl.tensor,
    branch_eps: tl.tensor,
    branch_offset: tl.tensor,
    BRANCH_CENTERED: tl.constexpr,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTERED: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    branch_gammas, branch_betas = _load_affine(branch_gamma, branch_beta, WIDTH, BLOCK)
    gammas, betas = _load_affine(gamma, beta, WIDTH, BLOCK)
    pdl_wait(PDL)
    k = tl.arange(0, BLOCK)
    at, part = tl.program_id(0).to(tl.int64) * WIDTH + k, tl.num_programs(0).to(tl.int64) * WIDTH
    if residual is not None:
        added = load_upto(residual + at, k, WIDTH, BLOCK).to(tl.float32)
    h = load_upto(parts + at, k, WIDTH, BLOCK).to(tl.float32)
    for i in tl.static_range(1, PARTS):
        h += load_upto(parts + i * part + at, k, WIDTH, BLOCK).to(tl.float32)
    if branch_gamma is not None:
        h = _standardize(h, branch_eps, BRANCH_CENTERED, WIDTH)
        h = h * (branch_gammas + branch_offset) + branch_betas
    h *= scale
    if residual is not None:
        h += added
    if summed is not None:
        # The norm must see what was stored, as it would if it ran later.
        h = h.to(summed.dtype.element_ty).to(tl.float32)
        tl.store(summed + at, h, mask=k < WIDTH)
    if gamma is not None:
        h = _standardize(h, eps, CENTERED, WIDTH) * (gammas + offset) + betas
        tl.store(normed + at, h, mask=k < WIDTH)


def _add_norm_warps(gpu: Gpu, parts: Tensor, block: int) -> int:
    """With several parts a thread gets 16 bytes of each. With more, ptxas serialises the loads."""
    if len(parts) > 1 and not gpu.batch_invariant:
        return clamp(block * parts.itemsize // 512, 1, 32)
    return clamp(block // 512, 1, 16)


def add_norm(
    gpu: Gpu,
    parts: Tensor,
    dtype: torch.dtype,
    branch_norm: Norm | None,
    add: Add,
    norm: Norm | None,
) -> tuple[Tensor, Tensor | None]:
    count, rows, width = parts.shape
    plain = branch_norm is None and add.residual is None and add.scale == 1
    unchanged = plain and count == 1 and parts.dtype == dtype
    if unchanged and norm is None:
        return parts[0], None
    summed = None if unchanged else parts.new_empty(rows, width, dtype=dtype)
    normed = None if norm is None else parts.new_empty(rows, width, dtype=dtype)
    block = next_power_of_2(width)
    gpu.launch(
        _add_norm,
        (rows,),
        *(parts, add.residual, summed, normed, float(add.scale)),
        *common.norm_arguments(branch_norm),
        *common.norm_arguments(norm),
        PARTS=count,
        WIDTH=width,
        BLOCK=block,
        num_warps=_add_norm_warps(gpu, parts, block),
    )
    return parts[0] if summed is None else summed, normed


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    pdl_wait(PDL)
    BLOCKS: tl.constexpr = triton.cdiv(WIDTH, 1024)
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    k = tl.program_id(0) % BLOCKS * 1024 + tl.arange(0, 1024)
    source = x + row * (2 * WIDTH if GATED else WIDTH) + k
    y = load_upto(source, k, WIDTH, 1024).to(tl.float32)
    if GATED:
        up = load_upto(source + WIDTH, k, WIDTH, 1024).to(tl.float32)
        y = common.activate_gated(y, up, FUNCTION, LIMIT, UP_OFFSET)
    else:
        y = common.activate(y, FUNCTION)
    tl.store(out + row * WIDTH + k, y, mask=k < WIDTH)


def activate(gpu: Gpu, x: Tensor, act: Act) -> Tensor:
    width = x.shape[1] // 2 if act.gated else x.shape[1]
    out = x.new_empty(len(x), width)
    grid = (len(x) * cdiv(width, 1024),)
    gpu.launch(_activate, grid, x, out, WIDTH=width, **common.act_options(act))
    return out


@triton.jit
def _multiply(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    pdl_wait(PDL)
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    factors = load_upto(y + row * ROW_STRIDE + k * COLUMN_STRIDE, k, WIDTH, 1024).to(tl.float32)
    values = load_upto(x + row * WIDTH + k, k, WIDTH, 1024).to(tl.float32)
    tl.store(out + row * WIDTH + k, values * factors, mask=k < WIDTH)


def multiplies(x: Tensor, y: Tensor) -> bool:
    """Whether `x` is a contiguous matrix of floats, and `y` broadcasts to it in its dtype or fp32.

    The last stride of `y` is 0 or 1: a transpose's is the row count, and would compile again.
    """
    fits = y.ndim <= x.ndim == 2 and all(
        size in (1, own) for size, own in zip(y.shape[::-1], x.shape[::-1], strict=False)
    )
    plain = y.ndim > 0 and y.stride(-1) <= 1 and x.is_contiguous() and x.numel() > 0
    floats = x.is_floating_point() and y.dtype in (x.dtype, torch.float32)
    return fits and plain and floats and y.device == x.device


def multiply(gpu: Gpu, x: Tensor, y: Tensor) -> Tensor:
    """For two of one shape. The result has the dtype of `x`."""
    (rows, width), out = x.shape, torch.empty_like(x)
    gpu.launch(_multiply, (rows, cdiv(width, 1024)), x, y, out, width, *y.stride())
    return out


@triton.jit
def _rope_table(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    PER_ROW: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    row, pair = tl.program_id(0), tl.arange(0, BLOCK)
    position = tl.load(positions + row).to(tl.float32)
    pdl_wait(PDL)
    angles = position * tl.load(frequencies + row * PAIRS * PER_ROW + pair, mask=pair < PAIRS)
    target = out + row * 2 * PAIRS + pair
    tl.store(target, tl.cos(angles) * gain, mask=pair < PAIRS)
    tl.store(target + PAIRS, tl.sin(angles) * gain, mask=pair < PAIRS)


def rotation(gpu: Gpu, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
    pairs = frequencies.shape[-1]
    if frequencies.ndim == 2:
        frequencies = frequencies.expand(len(positions), pairs).contiguous()
    out = frequencies.new_empty(len(positions), 2 * pairs)
    gpu.launch(
        _rope_table,
        (len(positions),),
        *(positions, frequencies, out, float(gain)),
        PER_ROW=frequencies.ndim - 1,
        PAIRS=pairs,
        BLOCK=next_power_of_2(pairs),
        num_warps=clamp(next_power_of_2(pairs) // 32, 1, 4),
    )
    return out
