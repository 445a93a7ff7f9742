"""`Experts` against a loop over each token's experts."""

import pytest
import torch
import torch.nn.functional as F

from archzoo import ArchzooError, Stream
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.layers import Activation, Experts, Router, Routing
from archzoo.layers.stream import Step


def filled(module):
    torch.manual_seed(0)
    module.to_empty(device="cpu")
    for parameter in module.parameters():
        parameter.normal_(std=0.4)
    return module


def streams(*tensors):
    step = Step(TorchBackend(), None, {}, torch.float32)
    return [Stream(step, tuple(tensor.shape), tensor) for tensor in tensors]


def mixed(layer, x, route, act):
    weights, ids = (route @ layer.router.weight.T).softmax(-1).topk(2)
    y = torch.zeros_like(x)
    for t, row in enumerate(x):
        for weight, e in zip(weights[t], ids[t], strict=True):
            y[t] += weight * (layer.down.weight[e] @ act(layer.gate_up.weight[e] @ row))
    return y


def test_the_router_may_read_a_stream_of_its_own():
    layer = filled(Experts(8, 6, Router(12, 5, 2)))
    x, route = torch.randn(7, 8), torch.randn(7, 12)
    expected = mixed(layer, x, route, lambda y: F.silu(y[:6]) * y[6:])
    torch.testing.assert_close(layer(*streams(x, route)).tensor(), expected)


def test_ungated_experts_in_a_narrower_space():
    layer = filled(Experts(4, 6, Router(12, 5, 2), act="relu2", gated=False))
    x, route = torch.randn(7, 4), torch.randn(7, 12)
    assert layer.gate_up.parts == {"up": 6}
    expected = mixed(layer, x, route, lambda y: y.clamp(min=0) ** 2)
    torch.testing.assert_close(layer(*streams(x, route)).tensor(), expected)


@pytest.mark.parametrize(
    ("options", "gated"),
    [
        (
            {"limit": 0.3, "limit_after": True},
            lambda g, u: F.silu(g).clamp(max=0.3) * F.hardtanh(u, -0.3, 0.3),
        ),
        ({"soft_caps": (0.5, 2)}, lambda g, u: (2 * g).tanh() * g.sigmoid() * (u / 2).tanh()),
    ],
    ids=["a limit after the function", "soft caps"],
)
def test_bounded_gates(options, gated):
    layer = filled(Experts(8, 6, Router(8, 5, 2), act=Activation("silu", **options)))
    x = torch.randn(7, 8)
    expected = mixed(layer, x, x, lambda y: gated(y[:6], y[6:]))
    torch.testing.assert_close(layer(*streams(x)).tensor(), expected)


@pytest.mark.parametrize(
    "options", [{"name": "gelu"}, {"limit": 1}, {"soft_caps": (0, 1)}], ids=str
)
def test_bad_soft_caps_are_refused(options):
    act = Activation(**{"name": "silu", "soft_caps": (1, 1)} | options)
    with pytest.raises(ArchzooError, match="soft_caps"):
        Experts(8, 6, Router(8, 5, 2), act=act)


def test_ungated_experts_refuse_a_gates_limit():
    with pytest.raises(ArchzooError, match="need a gated layer"):
        Experts(4, 6, Router(4, 5, 2), act=Activation("silu", limit=7.0), gated=False)


def test_the_routers_stream_must_have_its_width():
    layer = filled(Experts(8, 6, Router(12, 5, 2)))
    with pytest.raises(ArchzooError, match="Router takes a stream of width 12, not 8"):
        layer(*streams(torch.randn(7, 8)))


@pytest.mark.parametrize("row", [[3, 1, 3], [0, 1, 5], [-1, 1, 2]], ids=str)
def test_experts_that_repeat_or_do_not_exist_are_refused(row):
    routing = Routing(torch.tensor([[0, 1, 2], row]), torch.ones(2, 3))

    class Fixed(Router):
        def choose(self, logits, x):
            return routing

    (x,) = streams(torch.randn(2, 8))
    with pytest.raises(ArchzooError, match=r"Fixed sends .* distinct and in 0 to 4") as error:
        filled(Experts(8, 6, Fixed(8, 5, 3)))(x)
    assert str(row) in str(error.value)
    with pytest.raises(ArchzooError, match="a Routing sends"):
        filled(Experts(8, 6, None, count=5))(x, routing)
