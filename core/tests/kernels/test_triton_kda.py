"""The KDA plugin's kernels, against the recurrence taken token by token in fp64."""

import pytest
import torch
import torch.nn.functional as F

from archzoo.layers import StateBatch
from recurrent_cases import BATCHES, SLOTS, WRITTEN, batch_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def recurrence(streams, state, weights):
    a_log, dt_bias, lower_bound, gain, eps, strength, gate = weights
    state, (heads, size, value_size), rows = state.double(), state.shape, []
    for qkv, f, g, b in zip(*(x.double() for x in streams), strict=True):
        qk, v = qkv[: -len(g)].view(2, -1, size), qkv[-len(g) :].view(heads, value_size)
        shared = qk[:, [head * qk.shape[1] // heads for head in range(heads)]]
        q, k = (x / (x.square().sum(1, True) + 1e-6).sqrt() for x in shared)
        x, rate = (f + dt_bias).view(heads, -1), a_log.double().exp()[:, None]
        decay = -rate * F.softplus(x) if lower_bound is None else lower_bound * (rate * x).sigmoid()
        state = state * decay.exp()[..., None]
        error = v - torch.einsum("hk,hkv->hv", k, state)
        state = state + torch.einsum("h,hk,hv->hkv", strength * b.sigmoid(), k, error)
        y = torch.einsum("hk,hkv->hv", q, state) / size**0.5
        y = y / (y.square().mean(1, True) + eps).sqrt() * gain
        rows.append(y.flatten() * getattr(F, gate)(g))
    return torch.stack(rows).float(), state.float()


def agree(rig, sequences, heads, size, lower_bound=None, deterministic=False, olmo=None):
    """Padding rows and unwritten slots hold NaN. Decays range from very slow to e^-1000 a token.

    `olmo` gives the key heads and the values' size, for the rule as OLMo Hybrid has it.
    """
    from archzoo_kimi.kernels import Weights, delta_rule

    batch = batch_of(rig.device, *sequences, padding=2)
    at, shape = batch.device, batch.shape
    indices = at.row_starts, at.states_in, at.states_out, at.decoding
    (key_heads, value), decays = olmo or (heads, size), 1 if olmo else size
    widths = 2 * key_heads * size + heads * value, heads * decays, heads * value, heads
    streams = [rig.random(shape.rows, width) for width in widths]
    streams[0] += 0.5  # so that keys overlap, as they do after SiLU
    pool = rig.random(SLOTS, heads, size, value, scale=0.3, dtype=torch.float32)
    for x in streams:
        x[-2:] = pool[WRITTEN:] = torch.nan
    a_log = torch.linspace(-5, 5, heads, device=rig.device)
    dt_bias = rig.random(heads * decays, scale=4, dtype=torch.float32) - 2
    weights = Weights(a_log, dt_bias, lower_bound, rig.random(value, scale=0.3) + 1, 1e-3)
    weights = weights._replace(strength=2, gate="silu") if olmo else weights
    before, start, untouched = pool.clone(), 0, set(range(SLOTS))
    y = delta_rule(*streams, pool, StateBatch(*indices, *shape[2:4], deterministic), weights)
    for count, source, target in (*sequences[0], *sequences[1]):
        rows = slice(start, start := start + count)
        old = before[source] if source >= 0 else torch.zeros_like(pool[0])
        expected, state = recurrence([x[rows] for x in streams], old, weights)
        rig.check(y[rows], expected)
        rig.check(pool[target].flatten(1), state.flatten(1))
        untouched.remove(target)
    others = sorted(untouched)
    torch.testing.assert_close(pool[others], before[others], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("batch", "lower_bound"), [("decodes", None), ("mixed", None), ("mixed", -5), ("decodes", -5)]
)
def test_the_delta_rule_with_a_decay_for_each_channel(rig, batch, lower_bound):
    agree(rig, BATCHES[batch], 3, 24, lower_bound)


@pytest.mark.parametrize("deterministic", [False, True])
def test_heads_wider_than_a_block_of_channels(rig, deterministic):
    agree(rig, ([(1, 0, 0)], [(19, 1, 5), (2, -1, 7)]), 1, 40, deterministic=deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_decay_for_each_head_with_shared_keys_and_a_stronger_write(rig, deterministic):
    agree(rig, ([(1, 0, 0)], [(19, 1, 5)]), 4, 12, deterministic=deterministic, olmo=(2, 20))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(32, 128), (32, 128, -5), (4, 256), (16, 64), (30, 96, None, False, (30, 192))],
    ids=str,
)
def test_at_full_size_over_many_chunks(make_rig, sizes, dtype):
    sequences = [(1, 0, 0), (1, 1, 3)], [(1500, 2, 2), (700, -1, 4)]
    agree(make_rig("cuda", dtype), sequences, *sizes)
