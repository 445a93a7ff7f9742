"""The Mamba-2 plugin's kernels, against the recurrence taken token by token in fp64."""

from math import inf, prod

import pytest
import torch
import torch.nn.functional as F

from archzoo.layers import StateBatch
from archzoo_nemotron.mamba2 import slot_width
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


class Scan:
    """Steps of the kernels on one pool, beside the true state of each slot.

    Padding rows and unwritten slots hold NaN. Heads range from slow decay to very fast.
    """

    def __init__(self, rig, heads, size, groups, n, limit=(0.0, inf), fastest=4):
        self.rig, self.sizes = rig, (size, n)
        self.widths = heads * size + 2 * groups * n, heads * size + heads
        states = rig.random(WRITTEN, heads, size, n, scale=0.3, dtype=torch.float32)
        self.states = {-1: torch.zeros_like(states[0]), **dict(enumerate(states))}
        self.pool = states.new_full((SLOTS, heads, slot_width(size, n)), torch.nan)
        self.pool[:WRITTEN] = 0
        self.stored[:WRITTEN] = states.flatten(2)
        a_log, dt_bias = (torch.linspace(-6, end, heads, device=rig.device) for end in (fastest, 2))
        self.weights = a_log, dt_bias, rig.random(heads, dtype=torch.float32), limit

    @property
    def stored(self):
        return self.pool[..., : prod(self.sizes)]

    def step(self, decodes, prefills=(), deterministic=False, deferred=()):
        """The `deferred` slots must keep the state that they store, and the others get theirs."""
        from archzoo_nemotron.kernels.scan import selective_scan

        rig, batch = self.rig, batch_of(self.rig.device, decodes, prefills, padding=2)
        at, shape = batch.device, batch.shape
        indices = at.row_starts, at.states_in, at.states_out, at.decoding
        xbc, zdt = (rig.random(shape.rows, width) for width in self.widths)
        xbc[-2:] = zdt[-2:] = torch.nan
        before, old, start, untouched = self.pool.clone(), dict(self.states), 0, set(range(SLOTS))
        batch = StateBatch(*indices, *shape[2:4], deterministic)
        y = selective_scan(xbc, zdt, self.pool, batch, self.sizes, *self.weights)
        for count, source, target in (*decodes, *prefills):
            rows = slice(start, start := start + count)
            expected, state = recurrence(xbc[rows], zdt[rows], old[source], *self.weights)
            rig.check(y[rows], expected)
            if target in deferred:
                assert torch.equal(self.stored[target], before[target, :, : prod(self.sizes)])
            else:
                rig.check(self.stored[target], state.flatten(1))
            assert self.pool[target].isfinite().all()
            self.states[target] = state
            untouched.remove(target)
        others = sorted(untouched)
        torch.testing.assert_close(
            self.pool[others], before[others], rtol=0, atol=0, equal_nan=True
        )
        return y[:-2]


def agree(rig, sequences, *sizes, **options):
    in_place = [target for _, source, target in sequences[0] if source == target]
    Scan(rig, *sizes, **options).step(*sequences, deferred=in_place)


def every_reader_sees_the_pending_tokens(scan):
    """Slot 0 goes round its pending tokens. Slots 1 and 2 have some when others read them."""
    stay = [(1, slot, slot) for slot in range(3)]
    scan.step(stay, deferred=[0, 1, 2])
    scan.step([stay[0], stay[2], (1, 1, 3)], [(3, 1, 4)], deferred=[0, 2])
    scan.step([stay[0], (1, 3, 3)], [(2, 2, 2)], deferred=[0, 3])
    scan.step([stay[0], stay[2]], deferred=[2])
    scan.step([stay[0]], deferred=[0])
    scan.step([stay[0]], [(2, 2, 2)], deterministic=True)


@pytest.mark.parametrize("sequences", BATCHES.values(), ids=BATCHES)
def test_selective_scan(rig, sequences):
    agree(rig, sequences, 6, 40, 2, 12)


@pytest.mark.parametrize("sequences", BATCHES.values(), ids=BATCHES)
def test_a_wide_state_and_a_limit_on_the_time_step(rig, sequences):
    agree(rig, sequences, 2, 24, 1, 200, limit=(0.01, 1.5))


@pytest.mark.slow
def test_pending_tokens(rig):
    every_reader_sees_the_pending_tokens(Scan(rig, 2, 24, 1, 200, fastest=0))


@pytest.mark.parametrize(("groups", "size"), [(1, 96), (3, 20)])
def test_grouped_rms_norm(rig, groups, size):
    from archzoo_nemotron.kernels.norm import grouped_rms_norm

    x, weight = rig.random(5, groups * size), rig.random(groups * size)
    parts = [part / (part.square().mean(1, True) + 0.1).sqrt() for part in x.float().split(size, 1)]
    rig.check(grouped_rms_norm(x, weight, size, 0.1), torch.cat(parts, 1) * weight)


# On sm_90 in bf16, the first three take the kernel in Gluon.
FULL_SIZES = [
    (64, 64, 8, 128),
    (80, 64, 1, 64),
    (8, 128, 8, 128),
    (128, 64, 1, 256),
    (128, 80, 8, 128),
]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", FULL_SIZES)
def test_selective_scan_at_full_size(make_rig, sizes, dtype):
    rig = make_rig("cuda", dtype)
    agree(rig, ([(1, 0, 0), (1, 1, 3)], [(1500, 2, 2), (704, -1, 4)]), *sizes)
    agree(rig, BATCHES["mixed"], *sizes, fastest=12)
    every_reader_sees_the_pending_tokens(Scan(rig, *sizes))


@pytest.mark.gpu
def test_no_bit_depends_on_when_the_state_is_written(make_rig):
    stays, moves = (Scan(make_rig("cuda", torch.float32), *FULL_SIZES[0]) for _ in range(2))
    for step in range(6):
        y = stays.step([(1, 0, 0)], deferred=[] if step == 3 else [0])
        assert torch.equal(y, moves.step([(1, step, step + 1)]))
