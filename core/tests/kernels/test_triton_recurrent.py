import pytest
import torch

from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import Act, Convolution, DeltaRule, Norm
from recurrent_cases import BATCHES, CHAINS, SLOTS, WRITTEN, batch_of

TORCH = TorchBackend()
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def agree(rig, method, sequences, widths, spec, state):
    """Inputs are columns of wider tensors where a width is negative. Padding rows hold NaN."""
    batch = batch_of(rig.device, *sequences, padding=2)
    rows = batch.shape.rows - 2
    inputs = [
        rig.random(rows + 2, w) if w > 0 else rig.random(rows + 2, 8 - w)[:, 8:] for w in widths
    ]
    for x in inputs:
        x[rows:] = torch.nan
    state[WRITTEN:] = torch.nan
    expected_state, before = state.to(torch.float32, copy=True), state.clone()
    expected = getattr(TORCH, method)(*rig.widen((*inputs, spec)), expected_state, batch)
    rig.check(getattr(rig.backend, method)(*inputs, spec, state, batch)[:rows], expected[:rows])
    written = [target for group in sequences for _, _, target in group]
    rig.check(state[written].flatten(1), expected_state[written].flatten(1))
    others = [slot for slot in range(SLOTS) if slot not in written]
    torch.testing.assert_close(state[others], before[others], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sequences", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize(("channels", "taps", "gated"), [(300, 4, False), (64, 3, True)])
def test_convolution(rig, sequences, channels, taps, gated):
    weight = rig.random(channels, 1, taps, scale=0.5)
    plain = Convolution(weight, act=Act("silu"))
    spec = Convolution(weight, rig.random(channels), gated=True) if gated else plain
    state = rig.random(SLOTS, taps - 1, channels)
    agree(rig, "convolve", sequences, [-channels * (3 if gated else 1)], spec, state)


def delta_rule_agrees(rig, sequences, key_heads, heads, key, value):
    a_log = torch.linspace(-6, 2, heads, device=rig.device)
    dt_bias = rig.random(heads, dtype=torch.float32)
    spec = DeltaRule(key_heads, a_log, dt_bias, Norm(rig.random(value, scale=0.3) + 1, None, 1e-3))
    state = rig.random(SLOTS, heads, key, value, scale=0.3, dtype=torch.float32)
    widths = 2 * key_heads * key + heads * value, -heads * value, 2 * heads
    agree(rig, "delta_rule", sequences, widths, spec, state)


@pytest.mark.parametrize("sequences", BATCHES.values(), ids=BATCHES)
def test_delta_rule(rig, sequences):
    delta_rule_agrees(rig, sequences, 2, 4, 12, 40)


def test_the_deterministic_delta_rule(rig):
    rig.backend = rig.deterministic()
    delta_rule_agrees(rig, ([(1, 0, 0)], [(9, -1, 4), (2, 1, 5)]), 1, 2, 12, 40)


def test_rows_that_go_on_from_the_row_before(rig):
    delta_rule_agrees(rig, CHAINS, 2, 4, 12, 40)
    spec = Convolution(rig.random(64, 1, 3, scale=0.5), act=Act("silu"))
    agree(rig, "convolve", CHAINS, [64], spec, rig.random(SLOTS, 2, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 256])
def test_delta_rule_at_full_size_over_many_chunks(make_rig, size):
    sequences = [(1, 0, 0), (1, 1, 3)], [(1500, 2, 2), (700, -1, 4)]
    delta_rule_agrees(make_rig("cuda", torch.bfloat16), sequences, 4, 8, size, size)
