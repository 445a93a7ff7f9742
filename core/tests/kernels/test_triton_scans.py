"""The kernels of xLSTM, lightning attention and Mamba-1, against their recurrences in fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from archzoo.layers import Heads, StateBatch
from archzoo_nemotron.mamba2 import slot_width
from recurrent_cases import BATCHES, SLOTS, WRITTEN, batch_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SHORT = [(1, 0, 0)], [(19, 1, 5), (2, -1, 7)]
LONG = [(1, 0, 0), (1, 1, 3)], [(1100, 2, 2), (300, -1, 4)]
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def agree(rig, sequences, kernel, token, widths, shapes, deterministic=False, edit=None):
    """`token` takes a row of each stream, and the states. Padding and unwritten slots hold NaN."""
    batch = batch_of(rig.device, *sequences, padding=2)
    at, shape = batch.device, batch.shape
    indices = at.row_starts, at.states_in, at.states_out, at.decoding
    streams = [rig.random(shape.rows, width) for width in widths]
    pools = [rig.random(SLOTS, *size, scale=0.3, dtype=torch.float32) for size in shapes]
    if edit is not None:
        edit(*streams)
    for tensor in (*(x[-2:] for x in streams), *(pool[WRITTEN:] for pool in pools)):
        tensor.fill_(torch.nan)
    before, start, untouched = [pool.clone() for pool in pools], 0, set(range(SLOTS))
    y = kernel(*streams, *pools, StateBatch(*indices, *shape[2:4], deterministic))
    for count, source, target in (*sequences[0], *sequences[1]):
        rows, expected = range(start, start := start + count), []
        states = [(p[source] if source >= 0 else torch.zeros_like(p[0])).double() for p in before]
        for row in rows:
            output, *states = token(*(x[row].double() for x in streams), *states)
            expected.append(output.flatten().float())
        rig.check(y[rows.start : rows.stop], torch.stack(expected))
        for pool, state in zip(pools, states, strict=True):
            rig.check(pool[target].flatten(1), state.float().flatten(1))
        untouched.remove(target)
    others = sorted(untouched)
    for pool, old in zip(pools, before, strict=True):
        torch.testing.assert_close(pool[others], old[others], rtol=0, atol=0, equal_nan=True)


def matrix_lstm_agrees(rig, sequences, heads, k, v, deterministic=False):
    """Heads range from forgetting at once to remembering all."""
    from archzoo_xlstm.kernels import Weights, matrix_lstm

    gain, bias = rig.random(heads * v, scale=0.3) + 1, rig.random(heads * v, scale=0.3)

    def token(qkvo, gates, memory, normaliser):
        q, key, value, o = (
            x.view(heads, -1) for x in qkvo.split([heads * n for n in (k, k, v, v)])
        )
        i, f = (15 * (gates / 15).tanh()).view(2, heads, 1)
        old = normaliser[:, k:] + F.logsigmoid(f)
        m = torch.maximum(old, i)
        keep, key = (old - m).exp(), (i - m).exp() * key
        memory = keep[..., None] * memory + torch.einsum("hv,hk->hvk", value, key)
        n, q = keep * normaliser[:, :k] + key, q / k**0.5
        divisor = torch.maximum((n * q).sum(1, True).abs(), (-m).exp()) + 1e-2
        y = F.layer_norm(torch.einsum("hvk,hk->hv", memory, q) / divisor, [v], eps=1e-4)
        return (y.flatten() * gain + bias) * o.flatten().sigmoid(), memory, torch.cat([n, m], 1)

    def edit(qkvo, gates):
        qkvo[:, : 2 * heads * k] += 0.5  # so that no score is a small difference of large terms
        gates *= 2
        gates[:, heads:] += torch.linspace(-4, 12, heads, device=rig.device)

    kernel = partial(matrix_lstm, weights=Weights(15.0, 1e-2, gain, bias, 1e-4))
    widths, shapes = (2 * heads * (k + v), 2 * heads), [(heads, v, k), (heads, k + 1)]
    agree(rig, sequences, kernel, token, widths, shapes, deterministic, edit)


def lightning_agrees(rig, sequences, heads, size):
    from archzoo_minimax.lightning import DecayingSum

    slopes = torch.logspace(0, -5, heads, dtype=torch.float64, device=rig.device)

    def token(vkq, held):
        v, k, q = vkq.view(3, heads, size)
        state = (-slopes).exp()[:, None, None] * (32 * held) + torch.einsum("hv,hk->hvk", v, k)
        return torch.einsum("hvk,hk->hv", state, q), state / 32

    def kernel(vkq, states, batch):
        """No token stays pending, since a decode that keeps its slot is given a spare one."""
        pool = F.pad(states.flatten(2), (0, slot_width(size, size) - size * size, 0, 0, 0, 1))
        targets = batch.states_out.where(batch.states_out != 0, SLOTS)
        y = DecayingSum(Heads(heads, size), slopes).kernel(
            vkq, pool, batch._replace(states_out=targets)
        )
        states.flatten(2).copy_(pool[[SLOTS, *range(1, SLOTS)], :, : size * size])
        return y

    agree(rig, sequences, kernel, token, [3 * heads * size], [(heads, size, size)])


def mamba_agrees(rig, sequences, heads, width, size):
    from archzoo_mamba.kernels import channel_scan

    channels = heads * width
    a_log, skip = (rig.random(channels, *n, dtype=torch.float32) for n in ([size], []))

    def token(x, z, dt, b, c, state):
        b, c = (t.view(heads, size).repeat_interleave(width, 0) for t in (b, c))
        step = F.softplus(dt)[:, None]
        state = state * (-a_log.double().exp() * step).exp() + step * x[:, None] * b
        return ((state * c).sum(1) + skip * x) * F.silu(z), state

    def kernel(*arguments):
        return channel_scan(*arguments[:5], a_log, skip, *arguments[5:])

    def edit(x, z, dt, b, c):
        dt += torch.linspace(-8, 2, channels, device=rig.device)

    widths = [channels] * 3 + [heads * size] * 2
    agree(rig, sequences, kernel, token, widths, [(channels, size)], edit=edit)


@pytest.mark.parametrize("sequences", [BATCHES["decodes"], BATCHES["mixed"], SHORT])
def test_matrix_lstm(rig, sequences):
    matrix_lstm_agrees(rig, sequences, 2, 12, 40, deterministic=sequences is SHORT)


def test_lightning_attention(rig):
    lightning_agrees(rig, SHORT, 3, 12)


def test_mamba_with_heads(rig):
    mamba_agrees(rig, SHORT, 2, 20, 12)


@pytest.mark.gpu
@DTYPES
def test_matrix_lstm_at_full_size(make_rig, dtype):
    matrix_lstm_agrees(make_rig("cuda", dtype), LONG, 8, 256, 512)


@pytest.mark.gpu
@DTYPES
def test_lightning_attention_at_full_size(make_rig, dtype):
    lightning_agrees(make_rig("cuda", dtype), LONG, 64, 128)


@pytest.mark.gpu
@DTYPES
def test_mamba_at_full_size(make_rig, dtype):
    mamba_agrees(make_rig("cuda", dtype), LONG, 2, 3712, 16)
