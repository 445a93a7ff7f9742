import pytest
import torch

from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import Act, Add, LoraUpdate, Norm

TORCH = TorchBackend()
ROWS = [1, 3, 33, 257]


def norm_of(rig, kind, width):
    if kind is None:
        return None
    gain = rig.random(width, scale=0.3)
    if kind == "layer":
        return Norm(gain + 1, rig.random(width, scale=0.3), 0.05, centered=True)
    return Norm(gain, None, 0.05, offset=1.0)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("width", "outputs", "norm", "bias", "act", "fp32"),
    [
        (64, 128, "rms", False, None, False),
        (2400, 70, "rms", True, Act("silu", gated=True), False),
        (4096, 24, "layer", True, Act("gelu"), False),
        (100, 97, "layer", True, None, True),
        (72, 96, None, False, Act("silu", True, limit=0.4, limit_after=True), False),
        (72, 96, None, False, Act("silu", True, soft_caps=(0.5, 0.8)), False),
        (72, 96, None, False, Act("quick_gelu", True, limit=0.7, up_offset=1.0), False),
    ],
)
def test_in_proj(rig, rows, width, outputs, norm, bias, act, fp32):
    x = rig.random(rows, width) + 0.5
    weight = rig.random(outputs, width, scale=width**-0.5)
    arguments = x, weight, rig.random(outputs) if bias else None, norm_of(rig, norm, width), act
    before = x.clone()
    ours = rig.backend.in_proj(*arguments, fp32)
    rig.check(ours, TORCH.in_proj(*rig.widen(arguments)))
    assert ours.dtype == (torch.float32 if fp32 else rig.dtype)
    assert torch.equal(x, before)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("width", "outputs"), [(7168, 256), (100, 9)])
def test_a_router_in_fp32_is_not_rounded_to_its_16_bit_inputs(rig, rows, width, outputs):
    dtype = torch.float16 if rig.dtype == torch.float32 else rig.dtype
    x, bias = rig.random(rows, width, dtype=dtype), rig.random(outputs, dtype=torch.float32)
    weight = rig.random(outputs, width, scale=width**-0.5, dtype=torch.float32)
    exact = x.double() @ weight.double().T + bias
    for backend in rig.backend, TORCH:
        logits = backend.in_proj(x, weight, bias, fp32=True)
        assert (logits - exact).norm() < 2e-5 * exact.norm()


@pytest.mark.one_dtype
@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"])
def test_activations(rig, function):
    arguments = rig.random(1, 32, scale=3), torch.eye(32, device=rig.device), None, None
    act = Act(function)
    rig.check(rig.backend.in_proj(*arguments, act), TORCH.in_proj(*arguments, act))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("width", "outputs", "bias"), [(3000, 50, True), (2048, 64, False)])
def test_out_proj(rig, rows, width, outputs, bias):
    weight = rig.random(outputs, width, scale=width**-0.5)
    arguments = rig.random(rows, width), weight, rig.random(outputs) if bias else None
    add = Add(rig.random(rows, outputs), 0.5)
    wide = rig.widen(arguments)
    rig.check(rig.backend.out_proj(*arguments, add), TORCH.out_proj(*wide, rig.widen(add)))
    rig.check(rig.backend.out_proj(*arguments, None).float().sum(0), TORCH.out_proj(*wide, None)[0])


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("width", "rank", "norm", "several"), [(3000, 48, None, True), (72, 16, "rms", False)]
)
def test_lora_shrink(rig, rows, width, rank, norm, several):
    foreign = rig.random(rows, rank) > 0 if several else None
    down = rig.random(rank, width, scale=width**-0.5)
    arguments = rig.random(rows, width), down, norm_of(rig, norm, width)
    expected = TORCH.in_proj(*rig.widen(arguments[:2]), norm=rig.widen(arguments[2]))
    for _ in range(2):  # the counters must be left zeroed
        ours = rig.backend.lora_shrink(*arguments, foreign)
        rig.check(ours, expected * ~foreign if several else expected)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("width", "outputs", "rank", "norm", "act"),
    [
        (200, 140, 144, "rms", Act("silu", gated=True)),
        (64, 97, 16, None, Act("gelu")),
        (2048, 64, 384, None, None),
    ],
)
def test_lora_proj(rig, rows, width, outputs, rank, norm, act):
    weight = rig.random(outputs, width, scale=width**-0.5)
    arguments = rig.random(rows, width), weight, rig.random(outputs), norm_of(rig, norm, width)
    low, up = rig.random(rows, rank), rig.random(outputs, rank, scale=rank**-0.5)
    y = TORCH.in_proj(*rig.widen(arguments)) + low.float() @ up.float().T
    parts = rig.backend.lora_proj(*arguments, act, LoraUpdate(low, up), split=act is None)
    rig.check(parts.float().sum(0), y if act is None else TORCH.activate(y, act))


@pytest.mark.parametrize(
    ("parts", "width", "branch", "residual", "scale", "norm"),
    [
        (1, 64, None, False, 1.0, "rms"),
        (3, 100, None, True, 0.3, "layer"),
        (1, 2304, "rms", True, 1.0, "rms"),
        (2, 100, "layer", True, 1.0, None),
        (1, 64, None, False, 2.0, None),
    ],
)
def test_add_norm(rig, parts, width, branch, residual, scale, norm):
    x = rig.random(parts, 3, width) + 0.5
    add = Add(rig.random(3, width) if residual else None, scale)
    arguments = norm_of(rig, branch, width), add, norm_of(rig, norm, width)
    ours = rig.backend.add_norm(x, rig.dtype, *arguments)
    reference = TORCH.add_norm(x.float(), torch.float32, *rig.widen(arguments))
    rig.check(ours[0], reference[0])
    assert (ours[1] is None) == (norm is None)
    if norm is not None:
        rig.check(ours[1], reference[1])


def test_embed(rig):
    table, ids = rig.random(11, 1100), torch.tensor([3, 0, 10], device=rig.device).int()
    rig.check(rig.backend.embed(ids, table, 3.0), TORCH.embed(ids, table.float(), 3.0))


@pytest.mark.one_dtype
def test_resolve_tokens_takes_tokens_from_the_last_step(rig):
    tokens = torch.tensor([5, -1, -3, 0, -2] * 60, device=rig.device).int()
    sampled = torch.tensor([70, -1, 90], device=rig.device).int()
    assert rig.backend.resolve_tokens(tokens, sampled).tolist() == [5, 70, 90, 0, 0] * 60
    assert TORCH.resolve_tokens(tokens, sampled).tolist() == [5, 70, 90, 0, 0] * 60


@pytest.mark.one_dtype
@pytest.mark.parametrize("shape", [(12,), (4, 12), (1, 12)])
def test_the_rope_table_is_accurate_at_far_positions(rig, shape):
    positions = torch.tensor([0, 257, 4095, 131071], device=rig.device).int()
    frequencies = rig.random(*shape).abs()
    ours = rig.backend.rotation(positions, frequencies, 1.2)
    rig.check(ours, TORCH.rotation(positions, frequencies, 1.2))


@pytest.mark.parametrize("shape", [(3, 1100), (1, 1100), (1100,), (3, 1), (1,)], ids=str)
def test_multiply(rig, shape):
    x, wider = rig.random(3, 1100), rig.random(*shape[:-1], shape[-1] + 7)
    for y in wider[..., 7:], wider[..., 7:].float():
        product = rig.backend.multiply(x, y)
        assert product.dtype == x.dtype
        rig.check(product, x.float() * y.float())


@pytest.mark.parametrize("rows", [2, 7])
def test_a_router_reads_its_weight_once_for_each_of_a_few_rows(rig, rows):
    weight, norm = rig.random(40, 1100, scale=1100**-0.5), Norm(rig.random(1100), None, 1e-5)
    arguments = rig.random(rows, 1100), weight, rig.random(40), norm, None, True
    logits = rig.backend.in_proj(*arguments)
    assert logits.dtype == torch.float32
    rig.check(logits, TORCH.in_proj(*rig.widen(arguments)))
