"""Experts without a gate, on plain and quantised weights, against their formula."""

import pytest
import torch
import torch.nn.functional as F

from archzoo.kernels.specs import Act, Add, Norm, Packed, PartialRouting, Routing

EXPERTS, TOP_K = 5, 3


def stack(rig, kind, outputs, inputs):
    """A weight as the kernels take it, and its values in fp32."""
    shape = EXPERTS, outputs, inputs
    if kind == "dense":
        weight = rig.random(*shape, scale=inputs**-0.5)
        return weight, weight.float()
    values = torch.randint(-8, 8, shape, generator=rig.generator).to(rig.device)
    scales = rig.random(EXPERTS, outputs, inputs // 32, dtype=torch.float32).abs() + 1
    scales /= 8 * inputs**0.5
    if kind == "int4":
        codes = (values[..., ::2] + 8 + 16 * (values[..., 1::2] + 8)).to(torch.uint8)
    else:
        codes = values.to(torch.int8 if kind == "int8" else torch.float8_e4m3fn)
    return Packed(codes, scales), values * scales.repeat_interleave(32, -1)


def agree(rig, kind, rows, hidden, width, held=EXPERTS):
    """The experts from `held` on are another rank's."""
    (up, ups), (down, downs) = stack(rig, kind, width, hidden), stack(rig, kind, hidden, width)
    x, gain, residual = rig.random(rows, hidden), rig.random(hidden), rig.random(rows, hidden)
    biases = rig.random(EXPERTS, width, scale=0.3), rig.random(EXPERTS, hidden, scale=0.3)
    weights, ids = rig.random(rows, EXPERTS, dtype=torch.float32).softmax(-1).topk(TOP_K)
    weights, ids = weights * (ids < held), ids.int()
    normed, expected = F.rms_norm(x.float(), [hidden], gain.float(), 0.05), residual.float() / 8
    for e in range(held):
        inner = (normed @ ups[e].T + biases[0][e]).clamp(min=0) ** 2
        share = (weights * (ids == e)).sum(1, keepdim=True)
        expected = expected + 0.5 * share * (inner @ downs[e].T + biases[1][e])
    routing = (Routing if held == EXPERTS else PartialRouting)(ids.where(ids < held, -1), weights)
    arguments = x, Norm(gain, None, 0.05), up, down, Act("relu2"), routing
    rig.check(rig.backend.experts(*arguments, Add(residual / 8, 0.5), biases), expected)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("kind", ["dense", "int4", "int8", "fp8"])
def test_ungated_experts(rig, kind, rows):
    agree(rig, kind, rows, 64, 96)


@pytest.mark.parametrize("rows", [1, 40])
def test_odd_sizes_and_the_choices_of_another_rank(rig, rows):
    agree(rig, "dense", rows, 72, 132, held=2)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 5, 40, 1100])
@pytest.mark.parametrize("kind", ["dense", "int4", "fp8"])
@pytest.mark.parametrize(("hidden", "width"), [(2688, 1856), (1024, 2688)])
def test_ungated_experts_at_full_size(make_rig, hidden, width, kind, rows):
    agree(make_rig("cuda", torch.bfloat16), kind, rows, hidden, width)
