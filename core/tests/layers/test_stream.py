"""The lazy stream, against the same arithmetic done at once in plain torch."""

import gc
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from archzoo import ArchzooError, Op, Stream
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.layers import MLP, LayerNorm, RMSNorm
from archzoo.layers.stream import Step

WIDTH = 8


class Watchful(TorchBackend):
    """Counts each weight's products, and may split an output projection into parts."""

    def __init__(self, fused):
        self.fused, self.products, self.added, self.calls = fused, Counter(), set(), []

    def fuses(self, rows):
        return self.fused

    def in_proj(self, x, weight, *args, **options):
        self.calls.append("in_proj")
        self.products[weight] += 1
        return super().in_proj(x, weight, *args, **options)

    def out_proj(self, x, weight, bias, add):
        self.calls.append("out_proj")
        self.products[weight] += 1
        if add is not None and (add.residual is not None or add.scale != 1):
            self.added.add(weight)
        y = super().out_proj(x, weight, bias, add)
        return y if add is not None else torch.cat([y * 0.25, y * 0.75])

    def add_norm(self, *args):
        self.calls.append("add_norm")
        return super().add_norm(*args)


def filled(module):
    module.to_empty(device="cpu")
    for parameter in module.parameters():
        parameter.normal_(std=0.4)
    return module


def start(fused=True, rows=3):
    torch.manual_seed(0)
    backend, x = Watchful(fused), torch.randn(rows, WIDTH)
    return backend, Stream(Step(backend, None, {}, torch.float32), (rows, WIDTH), x), x.clone()


def rms_norm(a, x, *_):
    norm = filled(RMSNorm(WIDTH, 0.1))
    return norm(a), F.rms_norm(x, (WIDTH,), norm.weight, 0.1)


def layer_norm(a, x, *_):
    norm = filled(LayerNorm(WIDTH, 0.1))
    return norm(a), F.layer_norm(x, (WIDTH,), norm.weight, norm.bias, 0.1)


def mlp(a, x, *_):
    layer = filled(MLP(WIDTH, 5, act="silu", bias=True))
    inner = F.silu(F.linear(x, layer.up.weight, layer.up.bias))
    return layer(a), F.linear(inner, layer.down.weight, layer.down.bias)


OPERATIONS = {
    "rms": rms_norm,
    "layer": layer_norm,
    "mlp": mlp,
    "add": lambda a, x, b, y: (a + b, x + y),
    "subtract": lambda a, x, b, y: (a - b, x - y),
    "scale": lambda a, x, b, y: (0.5 * a, 0.5 * x),
    "divide": lambda a, x, b, y: (a / 4, x / 4),
    "gate": lambda a, x, b, y: (a * b.like(torch.tanh(b)), x * y.tanh()),
    "shift": lambda a, x, b, y: (a + 1, x + 1),
    "resolve": lambda a, x, b, y: (a.like(a.tensor()), x),
}
recent = st.integers(1, 4)


@settings(max_examples=400)
@given(
    program=st.lists(
        st.tuples(st.sampled_from([*OPERATIONS, "mlp", "add", "add"]), recent, recent), max_size=12
    ),
    fused=st.booleans(),
)
def test_any_program_matches_torch_resolves_values_once_and_overwrites_nothing(program, fused):
    backend, h, x = start(fused)
    values = [(h, x)]
    for name, first, second in program:
        operands = values[-min(first, len(values))] + values[-min(second, len(values))]
        values.append(OPERATIONS[name](*operands))
    results = [lazy.tensor() for lazy, _ in reversed(values)][::-1]
    calls = len(backend.calls)
    for result, (lazy, expected) in zip(results, values, strict=True):
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
        assert lazy.tensor() is result
    assert len(backend.calls) == calls
    # A product that went straight into an add was never stored, so a second use runs it again.
    repeated = [weight for weight, runs in backend.products.items() if runs > 1]
    assert all(weight in backend.added for weight in repeated)


def test_norms_and_adds_are_lazy_and_fuse_into_the_projections():
    backend, h, _ = start()
    for _ in range(2):
        h = h + 0.5 * filled(MLP(WIDTH, 5))(filled(RMSNorm(WIDTH, 0.1))(h))
    assert backend.calls == ["in_proj", "out_proj", "in_proj"]
    h.tensor()
    assert backend.calls == ["in_proj", "out_proj"] * 2


def test_a_sum_of_two_sublayers_fuses_both_adds():
    backend, h, x = start()
    (first, a), (second, b) = mlp(h, x), mlp(h, x)
    torch.testing.assert_close((h + 0.5 * (first + 3 * second)).tensor(), x + 0.5 * (a + 3 * b))
    assert "add_norm" not in backend.calls


@pytest.mark.parametrize("fused", [False, True])
def test_a_resolved_stream_frees_earlier_blocks(fused):
    _, h, _ = start(fused)
    first = weakref.ref(h.tensor())
    for _ in range(3):
        h = h + filled(MLP(WIDTH, 5))(filled(RMSNorm(WIDTH, 0.1))(h))
    gc.collect()
    assert first() is None


@pytest.mark.parametrize(
    "use",
    [
        lambda h, t: h + t,
        lambda h, t: t + h,
        lambda h, t: t * h,
        lambda h, t: h - t,
        lambda h, t: t - h,
        lambda h, t: 1 - h,
        lambda h, t: h / t,
        lambda h, t: 2 / h,
        lambda h, t: -h,
        lambda h, t: sum([h, h, h]),
        lambda h, t: torch.cat([h, h], dim=-1),
        lambda h, t: F.linear(input=h, weight=t[None]),
    ],
)
def test_tensors_numbers_and_torch_functions_mix_in(use):
    _, h, x = start()
    t = torch.randn(WIDTH)
    result = use(2 * h, t)
    result = result.tensor() if isinstance(result, Stream) else result
    torch.testing.assert_close(result, use(2 * x, t))


def test_an_op_runs_its_kernel_only_where_kernels_run():
    class Twice(Op):
        def reference(self, x):
            return 2 * x

        def kernel(self, x):
            return 3 * x

    backend, h, x = start()
    assert torch.equal(Twice()(h).tensor(), 2 * x)
    backend.runs_kernels = True
    assert torch.equal(Twice()(h).tensor(), 3 * x)
    del Twice.reference
    with pytest.raises(ArchzooError, match="must define reference"):
        Twice()(h)


def test_a_plugins_mistakes_are_explained():
    _, h, x = start()
    with pytest.raises(ArchzooError, match=r"takes a Stream, not Tensor; use h\.like"):
        RMSNorm(WIDTH, 0.1)(x)
    with pytest.raises(ArchzooError, match="width 9, not 8"):
        MLP(9, 5)(h)
    with pytest.raises(ArchzooError, match=r"\[tokens, width\], not \(1, 3, 8\)"):
        h.like(x[None])
