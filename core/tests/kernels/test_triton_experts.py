import pytest
import torch

from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import Act, Add, Norm

TORCH = TorchBackend()


@pytest.mark.one_dtype
@pytest.mark.parametrize(("experts", "top_k", "normalize"), [(6, 2, False), (60, 5, True)])
def test_route(rig, experts, top_k, normalize):
    logits = rig.random(5, experts, scale=3)
    ours = rig.backend.route(logits, top_k, normalize)
    reference = TORCH.route(logits, top_k, normalize)
    assert torch.equal(ours.ids, reference.ids)
    rig.check(ours.weights, reference.weights)


@pytest.mark.one_dtype
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_garbage_still_gets_distinct_experts_that_exist(rig):
    rows = [[float(value)] * 6 for value in ("nan", "-nan", "inf", "-inf", 0)]
    for ids in rig.backend.route(torch.tensor(rows, device=rig.device), 5, True).ids.tolist():
        assert len(set(ids)) == 5 and set(ids) <= set(range(6))


@pytest.mark.parametrize("rows", [1, 5, 360])
@pytest.mark.parametrize(("hidden", "width"), [(64, 48), (72, 132)])
def test_experts(rig, rows, hidden, width):
    gate_up = rig.random(6, 2 * width, hidden, scale=hidden**-0.5)
    down = rig.random(6, hidden, width, scale=width**-0.5)
    logits = rig.random(rows, 6, dtype=torch.float32)
    logits[:, 4] = -100  # an expert that nobody chooses
    norm = Norm(rig.random(hidden, scale=0.3) + 1, None, 0.05)
    routing = TORCH.route(logits, 3, False)
    arguments = rig.random(rows, hidden), norm, gate_up, down, Act("silu", True), routing
    add = Add(rig.random(rows, hidden, scale=0.1), 0.5)
    reference = TORCH.experts(*rig.widen(arguments), rig.widen(add))
    rig.check(rig.backend.experts(*arguments, add), reference)
