from itertools import product

import pytest
import torch

from archzoo.kernels.backend import Backend
from archzoo.kernels.specs import Act, Add, Norm, Packed
from archzoo.kernels.torch_math import dense

TORCH = Backend()
# (kind of code, columns, group, zeros, reordered columns)
FORMATS = {
    "int4 in groups": ("int4", 256, 128, False, False),
    "int4 with zeros, reordered": ("int4", 160, 32, True, True),
    "int4 by row, odd width": ("int4", 100, 100, True, False),
    "int4, long rows": ("int4", 16512, 128, True, False),
    "int8 by row": ("int8", 208, 208, False, False),
    "int8 with zeros": ("int8", 192, 64, True, False),
    "fp8 by row": ("fp8", 208, 208, False, False),
    "fp8 in blocks": ("fp8", 256, 128, False, False),
}


def packed(rig, leading, kind, width, group, zeros, reordered):
    def integers(low, high, *shape):
        return torch.randint(low, high, (*leading, *shape), generator=rig.generator).to(rig.device)

    if kind == "int4":
        codes, size = integers(0, 256, width // 2).to(torch.uint8), 5
    elif kind == "int8":
        codes, size = integers(-128, 128, width).to(torch.int8), 70
    else:
        codes, size = rig.random(*leading, width, scale=50).to(torch.float8_e4m3fn), 50
    scales = integers(8, 16, width // group) / (8 * size * width**0.5)
    order = torch.randperm(width, generator=rig.generator).int().to(rig.device)
    offsets = integers(6, 11, width // group).to(torch.int8)
    return Packed(codes, scales, offsets if zeros else None, order if reordered else None)


def test_the_definition_of_a_packed_matrix():
    codes = torch.tensor([[0x21, 0xF0]], dtype=torch.uint8)
    order, zeros = torch.tensor([2, 0, 1, 3]).int(), torch.tensor([[1]], dtype=torch.int8)
    scales = torch.tensor([[0.5]])
    assert dense(Packed(codes, scales), torch.float32).tolist() == [[-3.5, -3, -4, 3.5]]
    assert dense(Packed(codes, scales, zeros, order), torch.float32).tolist() == [[0.5, -0.5, 0, 7]]


@pytest.mark.parametrize(
    ("name", "rows"),
    [*product(FORMATS, [1, 5]), ("int4 with zeros, reordered", 257), ("fp8 by row", 257)],
)
def test_products(rig, name, rows):
    weight = packed(rig, (44,), *FORMATS[name])
    width = weight.shape[1]
    x, bias = rig.random(rows, width), rig.random(44)
    centered = name.startswith("int8")
    shift = rig.random(width, scale=0.3) if centered else None
    norm = Norm(rig.random(width, scale=0.3) + 1, shift, 0.05, centered)
    arguments = x, weight, bias, norm, Act("silu", gated=True)
    rig.check(rig.backend.linear(*arguments), TORCH.linear(*rig.widen(arguments)))
    arguments = x, weight, None, Add(rig.random(rows, 44), 0.5)
    rig.check(rig.backend.project(*arguments), TORCH.project(*rig.widen(arguments)))


@pytest.mark.parametrize("name", FORMATS)
def test_embedding(rig, name):
    table, ids = packed(rig, (9,), *FORMATS[name]), torch.tensor([8, 0], device=rig.device).int()
    ours = rig.backend.embed(ids, table, 2.0, rig.dtype)
    rig.check(ours, TORCH.embed(ids, table, 2.0, torch.float32))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_experts(rig, kind, rows):
    gate_up = packed(rig, (4, 128), kind, 96, 32, kind == "int4", False)
    down = packed(rig, (4, 96), kind, 64, 64, False, False)
    routing = TORCH.route(rig.random(rows, 4, dtype=torch.float32), 2, True)
    arguments = rig.random(rows, 96), None, gate_up, down, Act("silu", True), routing, Add()
    rig.check(rig.backend.experts(*arguments), TORCH.experts(*rig.widen(arguments)))
