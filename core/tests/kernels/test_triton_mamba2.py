"""The Mamba-2 plugin's kernels, against the recurrence taken token by token in fp64."""

from math import inf

import pytest
import torch
import torch.nn.functional as F

from archzoo.layers import StateBatch
from recurrent_cases import BATCHES, SLOTS, WRITTEN, batch_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def recurrence(xbc, zdt, state, a_log, dt_bias, d, limit):
    xbc, zdt, state = xbc.double(), zdt.double(), state.double()
    heads, size, n = state.shape
    groups, rows = (xbc.shape[1] - heads * size) // (2 * n), []
    group = torch.arange(heads, device=xbc.device) * groups // heads
    for row, other in zip(xbc, zdt, strict=True):
        x, (b, c) = row[: heads * size].view(heads, size), row[heads * size :].view(2, groups, n)
        step = F.softplus(other[-heads:] + dt_bias).clamp(*limit)
        state = state * torch.exp(-a_log.double().exp() * step)[:, None, None]
        state = state + torch.einsum("h,hp,hn->hpn", step, x, b[group])
        y = torch.einsum("hpn,hn->hp", state, c[group]) + d[:, None] * x
        rows.append(y.flatten() * F.silu(other[:-heads]))
    return torch.stack(rows).float(), state.float()


def agree(rig, sequences, heads, size, groups, n, limit=(0.0, inf)):
    """Padding rows and unwritten slots hold NaN. Heads range from slow decay to very fast."""
    from archzoo_nemotron.kernels import selective_scan

    batch = batch_of(rig.device, *sequences, padding=2)
    at, shape = batch.device, batch.shape
    indices = at.row_starts, at.states_in, at.states_out, at.decoding
    xbc = rig.random(shape.rows, heads * size + 2 * groups * n)
    zdt = rig.random(shape.rows, heads * size + heads)
    pool = rig.random(SLOTS, heads, size, n, scale=0.3, dtype=torch.float32)
    xbc[-2:] = zdt[-2:] = pool[WRITTEN:] = torch.nan
    a_log, dt_bias = (torch.linspace(-6, end, heads, device=rig.device) for end in (4, 2))
    weights = a_log, dt_bias, rig.random(heads, dtype=torch.float32), limit
    before, start, untouched = pool.clone(), 0, set(range(SLOTS))
    y = selective_scan(xbc, zdt, pool, StateBatch(*indices, *shape[2:4]), *weights)
    for count, source, target in (*sequences[0], *sequences[1]):
        rows = slice(start, start := start + count)
        old = before[source] if source >= 0 else torch.zeros_like(pool[0])
        expected, state = recurrence(xbc[rows], zdt[rows], old, *weights)
        rig.check(y[rows], expected)
        rig.check(pool[target].flatten(1), state.flatten(1))
        untouched.remove(target)
    others = sorted(untouched)
    torch.testing.assert_close(pool[others], before[others], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sequences", BATCHES.values(), ids=BATCHES)
def test_selective_scan(rig, sequences):
    agree(rig, sequences, 6, 40, 2, 12)


@pytest.mark.parametrize("sequences", BATCHES.values(), ids=BATCHES)
def test_a_wide_state_and_a_limit_on_the_time_step(rig, sequences):
    agree(rig, sequences, 2, 24, 1, 200, (0.01, 1.5))


@pytest.mark.parametrize(("groups", "size"), [(1, 96), (3, 20)])
def test_grouped_rms_norm(rig, groups, size):
    from archzoo_nemotron.kernels import grouped_rms_norm

    x, weight = rig.random(5, groups * size), rig.random(groups * size)
    parts = [part / (part.square().mean(1, True) + 0.1).sqrt() for part in x.float().split(size, 1)]
    rig.check(grouped_rms_norm(x, weight, size, 0.1), torch.cat(parts, 1) * weight)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(64, 64, 8, 128), (128, 64, 1, 256), (128, 80, 8, 128)])
def test_selective_scan_at_full_size_over_many_chunks(make_rig, sizes, dtype):
    sequences = [(1, 0, 0), (1, 1, 3)], [(1500, 2, 2), (700, -1, 4)]
    agree(make_rig("cuda", dtype), sequences, *sizes)
