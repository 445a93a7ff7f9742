"""Matmuls whose inputs are quantised to FP8."""

import pytest
import torch

from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.reference.elementwise import dense, through_fp8
from archzoo.kernels.specs import Act, Add, Packed

TORCH, FP8 = TorchBackend(), torch.float8_e4m3fn
SCALES = pytest.mark.parametrize(("width", "group"), [(208, 208), (256, 128), (96, 32)])


def weight_of(rig, *shape, group):
    scales = rig.random(*shape[:-1], shape[-1] // group, dtype=torch.float32).abs() + 0.5
    return Packed(rig.random(*shape, scale=50).to(FP8), scales / (50 * shape[-1] ** 0.5))


def exact_inputs(rig, rows, width, group):
    """FP8 holds them exactly, each group under a scale of its own."""
    codes = rig.random(rows, width // group, group, scale=50).to(FP8).float()
    codes[..., 3] = -448
    scales = rig.random(rows, width // group, 1, dtype=torch.float32).round() - 6
    return (codes * scales.exp2()).flatten(1).to(rig.dtype)


def assert_close(ours, reference, bound=1.6e-2):
    """Tensor cores add FP8 products with about bfloat16's precision, whatever the model's dtype."""
    assert ((ours.float() - reference).norm(dim=-1) <= bound * reference.norm(dim=-1)).all()


def test_the_definition_of_fp8_activations():
    x = torch.tensor([[896.0, 35.0, 0.0, 0.0, 7.0, -0.27]])
    assert through_fp8(x, 2).tolist() == [[896.0, 36.0, 0.0, 0.0, 7.0, -0.28125]]


@SCALES
@pytest.mark.parametrize("rows", [5, 70, 600])
def test_matmuls(rig, rows, width, group):
    rig.backend.fp8_activations = True
    x, weight = exact_inputs(rig, rows, width, group), weight_of(rig, 200, width, group=group)
    x[1] = 0
    arguments = x, weight, rig.random(200), None, Act("silu", gated=True)
    assert_close(rig.backend.in_proj(*arguments), TORCH.in_proj(*rig.widen(arguments)))
    arguments = x, weight, None, Add(rig.random(rows, 200, scale=0.1), 0.5)
    assert_close(rig.backend.out_proj(*arguments), TORCH.out_proj(*rig.widen(arguments)))


@SCALES
def test_inputs_are_rounded_as_torch_rounds_them(rig, width, group):
    """Each lies 2.5% above an FP8 value, which is less than half a step."""
    rig.backend.fp8_activations = True
    exact, weight = exact_inputs(rig, 9, width, group), weight_of(rig, 64, width, group=group)
    largest = exact.unflatten(1, (-1, group)).abs().amax(-1).repeat_interleave(group, 1)
    x = torch.where(exact.abs() == largest, exact, exact * 1.025)
    expected = through_fp8(x.float(), group) @ dense(weight, torch.float32).T
    assert_close(rig.backend.out_proj(x, weight, None, Add()), expected, 8e-3)


@pytest.mark.parametrize("rows", [5, 130])
@pytest.mark.parametrize("group", [64, 128])
@pytest.mark.parametrize("quantised", ["gate_up", "down"])
def test_experts(rig, quantised, rows, group):
    """For `down`, the experts pass their inputs on to it, so that FP8 still holds them exactly."""
    rig.backend.fp8_activations = True
    identity = torch.eye(128, device=rig.device, dtype=rig.dtype).repeat(4, 1, 1)
    if quantised == "down":
        gate_up, down = (
            torch.cat([0 * identity, identity], 1),
            weight_of(rig, 4, 128, 128, group=group),
        )
        biases = torch.cat([identity.sum(1), 0 * identity.sum(1)], 1), None
    else:
        gate_up, down, biases = weight_of(rig, 4, 256, 128, group=group), identity, (None, None)
    routing = TORCH.route(rig.random(rows, 4, dtype=torch.float32), 2, True)
    x, act = exact_inputs(rig, rows, 128, group), Act("relu", True)
    arguments = x, None, gate_up, down, act, routing, Add(), biases
    assert_close(rig.backend.experts(*arguments), TORCH.experts(*rig.widen(arguments)))
