"""The gated delta rule. Decoding is one launch, from the L2 norms to the gated RMSNorm."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import DeltaRule, cdiv
from archzoo.kernels.triton.common import activate, load_upto, norm_stats, pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.recurrent import delta_chunks
from archzoo.kernels.triton.recurrent.delta_chunks import inverse_l2_norm, log_decay, qkv_pointers


@triton.jit
def _gated_norm(
    y: tl.tensor,
    z: tl.tensor,
    gammas: tl.tensor,
    eps: tl.tensor,
    V_DIM: tl.constexpr,
    GATE: tl.constexpr,
) -> Any:
    """RMSNorm of [heads, BLOCK_V] with zero padding, times the gate."""
    _, _, rstd = norm_stats(y, None, eps, V_DIM, False)
    return y * rstd * gammas * activate(z, GATE)


@triton.jit
def _delta_decode(
    qkv: tl.tensor,
    z: tl.tensor,
    ba: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gamma: tl.tensor,
    eps: tl.tensor,
    decoding: tl.tensor,
    states_in: tl.tensor,
    states_out: tl.tensor,
    row_starts: tl.tensor,
    Z_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    GATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds one head's state. An earlier step wrote it, so it loads before the wait.

    With `row_starts` it takes a prefill too, row by row, so that chunks cannot change a bit.
    """
    pdl_trigger(PDL)
    head, sequence = tl.program_id(0), tl.program_id(1).to(tl.int64)
    first, end, live = sequence, sequence + 1, sequence < tl.load(decoding)
    if row_starts is not None:
        first = tl.load(row_starts + sequence).to(tl.int64)
        end = tl.load(row_starts + sequence + 1).to(tl.int64)
        live = first < end
    source, target = tl.load(states_in + sequence), tl.load(states_out + sequence)
    i, j = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_V)[None, :]
    state_at, inside = state + (head * K_DIM + i) * V_DIM + j, (i < K_DIM) & (j < V_DIM)
    SLOT: tl.constexpr = HEADS * K_DIM * V_DIM
    s = tl.load(
        state_at + source.to(tl.int64) * SLOT, mask=inside & live & (source >= 0), other=0.0
    )
    gammas = load_upto(gamma + j, j, V_DIM, BLOCK_V).to(tl.float32)
    log_rate, dt = tl.load(a_log + head), tl.load(dt_bias + head)
    pdl_wait(PDL)
    if live:
        for row in range(first, end):
            q_at, k_at, v_at = qkv_pointers(qkv, row, head, KEY_HEADS, HEADS, K_DIM, V_DIM)
            q = load_upto(q_at + i, i, K_DIM, BLOCK_K).to(tl.float32)
            k = load_upto(k_at + i, i, K_DIM, BLOCK_K).to(tl.float32)
            v = load_upto(v_at + j, j, V_DIM, BLOCK_V).to(tl.float32)
            gate = load_upto(z + row * Z_STRIDE + head * V_DIM + j, j, V_DIM, BLOCK_V)
            b, a = tl.load(ba + row * 2 * HEADS + head), tl.load(ba + (row * 2 + 1) * HEADS + head)
            q *= inverse_l2_norm(tl.sum(q * q)) * K_DIM**-0.5
            k *= inverse_l2_norm(tl.sum(k * k))
            s *= tl.exp(log_decay(a, log_rate, dt))
            s += k * (tl.sigmoid(b.to(tl.float32)) * (v - tl.sum(s * k, 0)[None, :]))
            y = _gated_norm(
                tl.sum(s * q, 0)[None, :], gate.to(tl.float32), gammas, eps, V_DIM, GATE
            )
            tl.store(out + (row * HEADS + head) * V_DIM + j, y, mask=j < V_DIM)
        tl.debug_barrier()
        tl.store(state_at + target.to(tl.int64) * SLOT, s, mask=inside & (target >= 0))


@triton.jit
def _delta_norm(
    raw: tl.tensor,
    z: tl.tensor,
    out: tl.tensor,
    gamma: tl.tensor,
    eps: tl.tensor,
    decoding: tl.tensor,
    Z_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_V: tl.constexpr,
    GATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The gated RMSNorm of the prefill rows."""
    pdl_trigger(PDL)
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)[None, :]
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    at, mask = head * V_DIM + j, (head < HEADS) & (j < V_DIM) & (row >= tl.load(decoding))
    gammas = load_upto(gamma + j, j, V_DIM, BLOCK_V).to(tl.float32)
    pdl_wait(PDL)
    y = tl.load(raw + row * (HEADS * V_DIM) + at, mask=mask, other=0.0)
    gate = tl.load(z + row * Z_STRIDE + at, mask=mask, other=0.0).to(tl.float32)
    tl.store(
        out + row * (HEADS * V_DIM) + at, _gated_norm(y, gate, gammas, eps, V_DIM, GATE), mask=mask
    )


def delta_rule(
    gpu: Gpu, qkv: Tensor, z: Tensor, ba: Tensor, spec: DeltaRule, state: Tensor, batch: Batch
) -> Tensor:
    heads, key, value = state.shape[1:]
    out, indices, norm = z.new_empty(z.shape), batch.device, spec.norm
    assert norm.bias is None and not norm.centered and not norm.offset, "a plain RMSNorm"
    block_k, block_v = next_power_of_2(key), next_power_of_2(value)
    sizes = {"Z_STRIDE": z.stride(0), "HEADS": heads, "V_DIM": value, "BLOCK_V": block_v}
    if batch.shape.decodes or gpu.batch_invariant:
        gpu.launch(
            _delta_decode,
            (heads, batch.shape.sequences),
            *(qkv, z, ba, state, out, spec.a_log, spec.dt_bias, norm.weight, float(norm.eps)),
            *(indices.decoding, indices.states_in, indices.states_out),
            indices.row_starts if gpu.batch_invariant else None,
            KEY_HEADS=spec.key_heads,
            K_DIM=key,
            BLOCK_K=block_k,
            num_warps=clamp(block_k * block_v // 2048, 1, 16),
            GATE=spec.gate,
            **sizes,
        )
    if batch.shape.prefills and not gpu.batch_invariant:
        raw = z.new_empty(z.shape, dtype=torch.float32)
        delta_chunks.prefill(gpu, qkv, ba, spec, state, batch, raw)
        block_h = min(next_power_of_2(heads), 2048 // block_v)
        gpu.launch(
            _delta_norm,
            (len(z), cdiv(heads, block_h)),
            *(raw, z, out, norm.weight, float(norm.eps), indices.decoding),
            BLOCK_H=block_h,
            GATE=spec.gate,
            **sizes,
        )
    return out
