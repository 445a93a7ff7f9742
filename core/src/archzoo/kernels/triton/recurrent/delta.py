"""The gated delta rule. A decoding sequence takes one launch, from L2 norms to the gated norm."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import DeltaRule, cdiv
from archzoo.kernels.triton.common import load_upto, signal, wait
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two
from archzoo.kernels.triton.recurrent import delta_chunks
from archzoo.kernels.triton.recurrent.delta_chunks import columns, inverse_length, log_decay


@triton.jit
def _gated_norm(
    y: tl.tensor, z: tl.tensor, gains: tl.tensor, eps: tl.tensor, VALUE: tl.constexpr
) -> Any:
    """Of [heads, value block], with zeros in the spare columns."""
    return y * tl.rsqrt(tl.sum(y * y, 1)[:, None] / VALUE + eps) * gains * z * tl.sigmoid(z)


@triton.jit
def _delta_decode(
    qkv: tl.tensor,
    z: tl.tensor,
    ba: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    decoding: tl.tensor,
    states_in: tl.tensor,
    states_out: tl.tensor,
    Z_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program holds one head's state. An earlier step wrote it, so it loads before the wait."""
    signal(HOPPER)
    head, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    real = row < tl.load(decoding)
    source, target = tl.load(states_in + row), tl.load(states_out + row)
    i, j = tl.arange(0, KEY_BLOCK)[:, None], tl.arange(0, VALUE_BLOCK)[None, :]
    cells, inside = state + (head * KEY + i) * VALUE + j, (i < KEY) & (j < VALUE)
    SLOT: tl.constexpr = HEADS * KEY * VALUE
    s = tl.load(cells + source.to(tl.int64) * SLOT, mask=inside & real & (source >= 0), other=0.0)
    gains = load_upto(gain + j, j, VALUE, VALUE_BLOCK).to(tl.float32)
    rate, shift = tl.load(a_log + head), tl.load(dt_bias + head)
    wait(HOPPER)
    if real:
        q_at, k_at, v_at = columns(qkv, row, head, KEY_HEADS, HEADS, KEY, VALUE)
        q = load_upto(q_at + i, i, KEY, KEY_BLOCK).to(tl.float32)
        k = load_upto(k_at + i, i, KEY, KEY_BLOCK).to(tl.float32)
        v = load_upto(v_at + j, j, VALUE, VALUE_BLOCK).to(tl.float32)
        gate = load_upto(z + row * Z_STRIDE + head * VALUE + j, j, VALUE, VALUE_BLOCK)
        b, a = tl.load(ba + row * 2 * HEADS + head), tl.load(ba + (row * 2 + 1) * HEADS + head)
        q *= inverse_length(tl.sum(q * q)) * KEY**-0.5
        k *= inverse_length(tl.sum(k * k))
        s *= tl.exp(log_decay(a, rate, shift))
        s += k * (tl.sigmoid(b.to(tl.float32)) * (v - tl.sum(s * k, 0)[None, :]))
        y = _gated_norm(tl.sum(s * q, 0)[None, :], gate.to(tl.float32), gains, eps, VALUE)
        tl.store(out + (row * HEADS + head) * VALUE + j, y, mask=j < VALUE)
        tl.debug_barrier()
        tl.store(cells + target.to(tl.int64) * SLOT, s, mask=inside & (target >= 0))


@triton.jit
def _delta_norm(
    raw: tl.tensor,
    z: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    decoding: tl.tensor,
    Z_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The gated norm of the rows that do not decode."""
    signal(HOPPER)
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, VALUE_BLOCK)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    at, mask = head * VALUE + j, (head < HEADS) & (j < VALUE) & (row >= tl.load(decoding))
    gains = load_upto(gain + j, j, VALUE, VALUE_BLOCK).to(tl.float32)
    wait(HOPPER)
    y = tl.load(raw + row * (HEADS * VALUE) + at, mask=mask, other=0.0)
    gate = tl.load(z + row * Z_STRIDE + at, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + row * (HEADS * VALUE) + at, _gated_norm(y, gate, gains, eps, VALUE), mask=mask)


def delta_rule(
    gpu: Gpu, qkv: Tensor, z: Tensor, ba: Tensor, spec: DeltaRule, state: Tensor, batch: Batch
) -> Tensor:
    heads, key, value = state.shape[1:]
    out, layout, norm = z.new_empty(z.shape), batch.device, spec.norm
    assert norm.bias is None and not norm.centered and not norm.offset, "a plain RMSNorm"
    key_block, value_block = power_of_two(key), power_of_two(value)
    sizes = {"Z_STRIDE": z.stride(0), "HEADS": heads, "VALUE": value, "VALUE_BLOCK": value_block}
    if batch.shape.decodes:
        gpu.launch(
            _delta_decode,
            (heads, batch.shape.sequences),
            *(qkv, z, ba, state, out, spec.a_log, spec.dt_bias, norm.weight, float(norm.eps)),
            *(layout.decoding, layout.states_in, layout.states_out),
            KEY_HEADS=spec.key_heads,
            KEY=key,
            KEY_BLOCK=key_block,
            num_warps=clamp(key_block * value_block // 2048, 1, 16),
            **sizes,
        )
    if batch.shape.prefills:
        raw = z.new_empty(z.shape, dtype=torch.float32)
        delta_chunks.prefill(gpu, qkv, ba, spec, state, batch, raw)
        head_block = min(power_of_two(heads), 2048 // value_block)
        gpu.launch(
            _delta_norm,
            (len(z), cdiv(heads, head_block)),
            *(raw, z, out, norm.weight, float(norm.eps), layout.decoding),
            HEAD_BLOCK=head_block,
            **sizes,
        )
    return out
