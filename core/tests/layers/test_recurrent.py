"""The torch definitions against their formulas, and the contract of an author's own layer."""

import pytest
import torch
import torch.nn.functional as F

from archzoo import ArchzooError, Stream
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import Act, Convolution, DeltaRule, Norm
from archzoo.layers import CausalConv, GatedDeltaNet, Recurrent
from archzoo.layers.stream import Step
from recurrent_cases import BATCHES, SLOTS, batch_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def in_chunks(method, inputs, spec, shape, sizes):
    """One sequence, which moves between two slots that begin as NaN."""
    state, outputs = torch.full((2, *shape), torch.nan), []
    for n, rows in enumerate(zip(*(x.split(sizes) for x in inputs), strict=True)):
        batch = batch_of("cpu", [], [(len(rows[0]), (n - 1) % 2 if n else -1, n % 2)])
        outputs.append(getattr(TorchBackend(), method)(*rows, spec, state, batch))
    return torch.cat(outputs)


def test_the_convolution_is_torchs_own_however_it_is_chunked():
    x, weight, bias = torch.randn(20, 6), torch.randn(6, 1, 4), torch.randn(6)
    expected = F.silu(F.conv1d(x.T, weight, bias, padding=3, groups=6))[:, :20].T
    spec = Convolution(weight, bias, Act("silu"))
    found = in_chunks("convolve", [x], spec, (3, 6), [1, 2, 1, 9, 7])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("alike", [False, True], ids=["any keys", "nearly equal keys"])
def test_the_delta_rule_follows_its_formula_in_fp64(alike):
    """Equal keys that are written in full make the triangular system as hard as it gets."""
    q, k, v, z = torch.randn(4, 200, 2, 8)
    b, a = torch.randn(2, 200, 2) * 3
    if alike:
        k, b = k[:1] + 0.01 * k, b.abs() + 4
    a_log, dt_bias, gain = torch.tensor([-7.0, 2.5]), torch.randn(2), torch.rand(8) + 0.5
    state, rows = torch.zeros(2, 8, 8, dtype=torch.float64), []
    for t in range(200):
        query, key = (F.normalize(x[t].double(), dim=-1) for x in (q, k))
        state *= torch.exp(-a_log.exp() * F.softplus(a[t].double() + dt_bias))[:, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", key, state)
        state += torch.einsum("h,hk,hv->hkv", b[t].double().sigmoid(), key, error)
        read = torch.einsum("hk,hkv->hv", query, state) / 8**0.5
        rows.append(F.rms_norm(read, [8], gain.double(), 1e-2) * F.silu(z[t]))
    inputs = torch.cat([q, k, v], 1).flatten(1), z.flatten(1), torch.cat([b, a], 1)
    spec = DeltaRule(2, a_log, dt_bias, Norm(gain, None, 1e-2))
    found = in_chunks("delta_rule", inputs, spec, (2, 8, 8), [129, 1, 1, 69])
    torch.testing.assert_close(found, torch.stack(rows).flatten(1).float(), rtol=0, atol=2e-5)


class Total(Recurrent):
    def __init__(self, result=lambda y, total: (y, total)):
        super().__init__((2,))
        self.result = result

    def scan(self, x, total):
        y = total + x.cumsum(0)
        total += x.sum(0)  # in place, as the contract allows
        return self.result(y, total)


def ones_for(layer, state):
    batch = batch_of("cpu", *BATCHES["decodes"], padding=1)
    return Stream(
        Step(TorchBackend(), batch, {layer: (state,)}, torch.float32), (5, 2), torch.ones(5, 2)
    )


def test_a_plugins_scan_cannot_overwrite_a_cached_prefix_state():
    layer, state = Total(), 10.0 * torch.arange(1, SLOTS + 1)[:, None].repeat(1, 2)
    assert layer(ones_for(layer, state)).tensor()[:4, 0].tolist() == [11, 21, 21, 1]
    assert state[:, 0].tolist() == [11, 20, 30, 40, 50, 21, 21, 1, 90]


@pytest.mark.parametrize(
    "result",
    [
        lambda y, total: y,
        lambda y, total: (),
        lambda y, total: (total, y),
        lambda y, total: (y, total[:1]),
        lambda y, total: (y, None),
        lambda y, total: (None, total),
        lambda y, total: (y.repeat(2, 1), total),
    ],
)
def test_a_scan_that_returns_something_else_is_refused(result):
    layer = Total(result)
    with pytest.raises(ArchzooError, match=r"Total.scan must return the output \[1, width\]"):
        layer(ones_for(layer, torch.zeros(SLOTS, 2)))


@pytest.mark.parametrize("make", [Total, lambda: CausalConv(2, 2).to_empty(device="cpu")])
def test_a_second_use_in_one_step_is_refused(make):
    layer = make()
    x = ones_for(layer, torch.zeros(SLOTS, *layer._states()[0][0]))
    with pytest.raises(ArchzooError, match="ran twice"):
        layer(layer(x))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Recurrent, "needs a shape"),
        (lambda: Recurrent(4, 8), "needs a shape"),
        (lambda: Recurrent((0,)), "needs a shape"),
        (lambda: Recurrent((1,)).scan(), "must define scan"),
        (lambda: Total()(torch.ones(1, 2)), "only Streams"),
        (lambda: CausalConv(8, 1), "2 to 16 tokens"),
        (lambda: GatedDeltaNet(8, 3, key_heads=2, key_dim=4, value_dim=4), "cannot share"),
        (lambda: GatedDeltaNet(8, 2, key_dim=4, value_dim=512), "1 to 256"),
    ],
)
def test_misuse_is_refused_by_name(make, words):
    with pytest.raises(ArchzooError, match=words):
        make()
