from itertools import product

import pytest
import torch

from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.reference.elementwise import dense
from archzoo.kernels.specs import Act, Add, Norm, Packed, PartialRouting

TORCH = TorchBackend()
# (kind of code, columns, group, zeros, reordered columns)
FORMATS = {
    "int4 in groups": ("int4", 256, 128, False, False),
    "int4 with zeros, reordered": ("int4", 160, 32, True, True),
    "int4 by row, odd width": ("int4", 100, 100, True, False),
    "int4, long rows": ("int4", 16512, 128, True, False),
    "int4 by row": ("int4", 96, 96, False, False),
    "mxfp4": ("mxfp4", 288, 32, False, False),
    "nvfp4": ("nvfp4", 288, 16, False, False),
    "int8 by row": ("int8", 208, 208, False, False),
    "int8 with zeros": ("int8", 192, 64, True, False),
    "fp8 by row": ("fp8", 208, 208, False, False),
    "fp8 in blocks": ("fp8", 256, 128, False, False),
}


def packed(rig, leading, kind, width, group, zeros, reordered):
    def integers(low, high, *shape):
        return torch.randint(low, high, (*leading, *shape), generator=rig.generator).to(rig.device)

    if kind == "mxfp4":
        codes, scales = integers(0, 256, width // 2), integers(120, 124, width // 32)
        return Packed(codes.to(torch.uint8), scales.to(torch.uint8))
    if kind == "nvfp4":  # with every finite scale, subnormal ones too
        codes, scales = (
            integers(0, *sizes).to(torch.uint8) for sizes in ((256, width // 2), (127, width // 16))
        )
        by_row = integers(1, 16, 1) / (2000 * width**0.5)
        return Packed(codes, scales.view(torch.float8_e4m3fn), row_scales=by_row)
    if kind == "int4":
        codes, size = integers(0, 256, width // 2).to(torch.uint8), 5
    elif kind == "int8":
        codes, size = integers(-128, 128, width).to(torch.int8), 70
    else:
        codes, size = rig.random(*leading, width, scale=50).to(torch.float8_e4m3fn), 50
    scales = integers(8, 16, width // group) / (8 * size * width**0.5)
    if kind == "int4" and group == 128:  # these are unpacked two at a time
        scales = scales.to(rig.dtype)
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
    [
        *product(FORMATS, [1, 5]),
        ("int4 with zeros, reordered", 257),
        ("nvfp4", 257),
        ("fp8 by row", 257),
    ],
)
def test_matmuls(rig, name, rows):
    weight = packed(rig, (44,), *FORMATS[name])
    width = weight.shape[1]
    x, bias = rig.random(rows, width), rig.random(44)
    centered = name.startswith("int8")
    shift = rig.random(width, scale=0.3) if centered else None
    norm = Norm(rig.random(width, scale=0.3) + 1, shift, 0.05, centered)
    arguments = x, weight, bias, norm, Act("silu", gated=True)
    rig.check(rig.backend.in_proj(*arguments), TORCH.in_proj(*rig.widen(arguments)))
    arguments = x, weight, None, Add(rig.random(rows, 44), 0.5)
    rig.check(rig.backend.out_proj(*arguments), TORCH.out_proj(*rig.widen(arguments)))


@pytest.mark.parametrize("name", FORMATS)
def test_embedding(rig, name):
    table, ids = packed(rig, (9,), *FORMATS[name]), torch.tensor([8, 0], device=rig.device).int()
    ours = rig.backend.embed(ids, table, 2.0, rig.dtype)
    rig.check(ours, TORCH.embed(ids, table, 2.0, torch.float32))


@pytest.mark.parametrize("rows", [1, 3])
def test_every_mxfp4_code_in_every_place_of_a_word(rig, rows):
    """Each output is one weight, so a wrong small code cannot hide in a sum."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codes = torch.diag(torch.ones(32)) * torch.arange(16)[:, None, None]
    codes = (codes[..., ::2] + 16 * codes[..., 1::2]).flatten(0, 1).to(rig.device, torch.uint8)
    weight = Packed(codes, torch.full_like(codes[:, :1], 125))
    x = torch.arange(1, 33).expand(rows, 32).contiguous()
    ours = rig.backend.in_proj(x.to(rig.device, rig.dtype), weight, fp32=True).cpu()
    torch.testing.assert_close(ours, (values[:, None] * x[:, None] / 4).flatten(1))


@pytest.mark.parametrize("rows", [1, 3])
def test_every_nvfp4_scale_in_both_halves_of_a_span(rig, rows):
    scales = torch.arange(127, dtype=torch.uint8).repeat(2, 1).T.contiguous()
    scales[:, 1] = scales[:, 1].flip(0)
    scales, by_row = scales.view(torch.float8_e4m3fn), torch.arange(1.0, 128)[:, None]
    codes = torch.full((127, 16), 0x77, dtype=torch.uint8)  # sixes
    weight = Packed(codes.to(rig.device), scales.to(rig.device), row_scales=by_row.to(rig.device))
    for half in 0, 1:
        x = (torch.arange(32) // 16 == half).expand(rows, 32).to(rig.device, rig.dtype)
        ours = rig.backend.in_proj(x.contiguous(), weight, fp32=True).cpu()
        torch.testing.assert_close(ours, (96 * scales.float() * by_row)[:, half].expand(rows, -1))


def expert_arguments(rig, kind, rows, hidden=64, width=32):
    gate_up = packed(rig, (4, 2 * width), kind, hidden, 32, kind == "int4", False)
    down = packed(rig, (4, hidden), kind, width, width, False, False)
    routing = TORCH.route(rig.random(rows, 4, dtype=torch.float32), 3, True)
    norm, act = Norm(rig.random(hidden, scale=0.3) + 1, None, 0.05), Act(1.3, True, 1.5, 1.0)
    add = Add(rig.random(rows, hidden, scale=0.1), 0.5)
    biases = rig.random(4, 2 * width, scale=0.5), rig.random(4, hidden, scale=0.3)
    return [rig.random(rows, hidden), norm, gate_up, down, act, routing, add, biases]


def check_experts(rig, ours, reference=None):
    rig.check(rig.backend.experts(*ours), TORCH.experts(*rig.widen(tuple(reference or ours))))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "nvfp4", "mxfp4"])
def test_experts(rig, kind, rows):
    check_experts(rig, expert_arguments(rig, kind, rows))


def test_experts_whose_choices_straddle_chunks(rig):
    check_experts(rig, expert_arguments(rig, "fp8", 1, 32, 176))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 5, 40, 300])
@pytest.mark.parametrize("kind", ["int4", "fp8", "mxfp4", "nvfp4"])
def test_wide_experts(make_rig, kind, rows):
    rig = make_rig("cuda", torch.bfloat16)
    check_experts(rig, expert_arguments(rig, kind, rows, 2880, 1440))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("packs", [True, False])
def test_biased_experts_skip_the_choices_of_another_rank(rig, packs, rows):
    ours = expert_arguments(rig, "mxfp4", rows)
    if not packs:
        ours[2:4] = [dense(weight, rig.dtype) for weight in ours[2:4]]
    ids, weights = ours[5]
    here = ids >= 2
    reference = [*ours[:5], ours[5]._replace(weights=weights * here), *ours[6:]]
    ours[5] = PartialRouting(torch.where(here, ids, -1), weights * here)
    check_experts(rig, ours, reference)
