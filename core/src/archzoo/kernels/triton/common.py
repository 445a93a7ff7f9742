"""Device functions that several kernels share, and the launch arguments that go with them."""

from typing import Any

import triton
import triton.language as tl

from archzoo.kernels.specs import Act, Norm


@triton.jit
def pdl_trigger(PDL: tl.constexpr) -> None:
    """Let the next kernel launch, so that it prefetches its weights while this one runs."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for all earlier kernels. Before this, store nothing and load nothing that they write.

    Never call it inside a loop: the pipeliner would hoist loads above it.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()


@triton.jit
def pdl_sync(PDL: tl.constexpr) -> None:
    """`pdl_trigger` and `pdl_wait`, to begin a kernel that has nothing to load between them."""
    pdl_trigger(PDL)
    pdl_wait(PDL)


@triton.jit
def prefetch(
    start: tl.tensor,
    stride: tl.constexpr,
    count: tl.tensor,
    size: tl.tensor,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Prefetch into L2 `count` runs of `size` elements, `stride` apart; at most one per thread."""
    ITEMSIZE: tl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    if PDL and stride * ITEMSIZE % 16 == 0:
        run = tl.arange(0, 32 * WARPS)
        _bulk_prefetch(start + run * stride, tl.where(run < count, size * ITEMSIZE // 16 * 16, 0))


@triton.jit
def _bulk_prefetch(addresses: tl.tensor, sizes: tl.tensor) -> None:
    """Bulk prefetches into L2. Addresses and sizes are multiples of 16 bytes; size 0 is skipped."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;"
        " mov.b32 $0, 0; }",
        "=r,l,r",
        [addresses.to(tl.int64), sizes.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def is_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the last of `programs` to get here, which may then read what the others stored."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, mask=last)
    return last


@triton.jit
def load_upto(pointers: tl.tensor, index: tl.tensor, END: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """Load, with zeros from `END` on; there is no mask if blocks divide `END`."""
    if END % BLOCK == 0:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=index < END, other=0.0)
    return values


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`tl.dot`, but fp32 inputs stay fp32, where the default would round them to TF32."""
    if a.dtype == tl.float32:
        result = tl.dot(a, b, acc, input_precision="ieee")
    else:
        result = tl.dot(a, b, acc)
    return result


@triton.jit
def dot_as(a: tl.tensor, b: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`a @ b` in fp32, as precise as `like`'s dtype. For float16's range it uses TF32."""
    if like.dtype == tl.bfloat16:
        y = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))
    elif like.dtype == tl.float16:
        y = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="tf32x3")
    else:
        y = tl.dot(a, b, input_precision="ieee")
    return y


@triton.jit
def norm_stats(
    x: tl.tensor, valid: tl.tensor, eps: tl.tensor, N: tl.constexpr, CENTERED: tl.constexpr
) -> Any:
    """The mean, `x - mean` and rstd, over the last axis. For RMSNorm the mean is taken as 0.

    `x` is a vector or a matrix, with `N` entries in a row that are `valid` and zeros in the rest.
    """
    AXIS: tl.constexpr = 1 if len(x.shape) == 2 else None
    mean = 0.0
    if CENTERED:
        mean = tl.sum(x, AXIS, keep_dims=AXIS is not None) / N
        x = tl.where(valid, x - mean, 0.0)
    return mean, x, tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=AXIS is not None) / N + eps)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    near_zero = x * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.01, near_zero, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(x))` of fp32. The series keeps small results, and so slow decays, precise."""
    e = tl.exp(-tl.abs(x))
    log1p = tl.where(e < 0.03, e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4))), tl.log(1 + e))
    return tl.maximum(x, 0.0) + log1p


@triton.jit
def activate(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    elif FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION is not None:
        x = x * tl.sigmoid(FUNCTION * x)
    return x


@triton.jit
def activate_gated(
    x: tl.tensor,
    up: tl.tensor,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> tl.tensor:
    """`LIMIT` is None, or how the two are bounded, the gate's bound and that of `up`."""
    if LIMIT is None:
        x = activate(x, FUNCTION)
    elif LIMIT[0] == "soft":
        x, up = tanh(x / LIMIT[1]) * LIMIT[1] * tl.sigmoid(x), tanh(up / LIMIT[2]) * LIMIT[2]
    elif LIMIT[0] == "after":
        x = activate(x, FUNCTION)
        x, up = tl.where(x > LIMIT[1], LIMIT[1], x), clip(up, LIMIT[2])
    else:
        x, up = activate(tl.where(x > LIMIT[1], LIMIT[1], x), FUNCTION), clip(up, LIMIT[2])
    if UP_OFFSET != 0:
        up += UP_OFFSET
    return x * up


@triton.jit
def clip(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Clamp to ±LIMIT, if there is one. NaN stays NaN."""
    if LIMIT is not None:
        x = tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))
    return x


@triton.jit
def weight_rows(
    block: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr
) -> Any:
    """A program's weight rows; gate and up rows alternate. Rows past `N` repeat the last."""
    row = block * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:
        row = tl.minimum(row // 2, N - 1) + row % 2 * N
    elif N % BLOCK_N != 0:
        row = tl.minimum(row, N - 1)
    return row


@triton.jit
def activate_outputs(
    y: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> tl.tensor:
    """The activation that ends every GEMM and GEMV. The last axis follows `weight_rows`."""
    if GATED:
        if len(y.shape) == 1:
            gate, up = tl.split(tl.reshape(y, (y.shape[0] // 2, 2)))
        else:
            gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = activate_gated(gate, up, FUNCTION, LIMIT, UP_OFFSET)
    else:
        result = activate(y, FUNCTION)
    return result


def act_options(act: Act | None) -> dict[str, Any]:
    function, gated, limit, up_offset, after, caps = act or (None, False, None, 0.0, False, None)
    bounds = None if caps is None else ("soft", float(caps[0]), float(caps[1]))
    if limit is not None:
        bounds = "after" if after else "before", float(limit), float(limit)
    return {"FUNCTION": function, "GATED": gated, "LIMIT": bounds, "UP_OFFSET": float(up_offset)}


def norm_arguments(norm: Norm | None) -> tuple[Any, ...]:
    """A kernel's `gamma`, `beta`, `eps`, `offset` and `CENTERED`."""
    if norm is None:
        return None, None, 0.0, 0.0, False
    return norm.weight, norm.bias, float(norm.eps), float(norm.offset), norm.centered
