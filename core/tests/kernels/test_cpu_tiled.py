"""Tiled int8 and int4 weights, against their plain form dequantised and multiplied in float64."""

import pytest
import torch

import archzoo
import tiny_models
from archzoo.kernels.cpu import tiled
from archzoo.kernels.cpu.backend import CpuBackend
from archzoo.kernels.cpu.tiled import Tiled
from archzoo.kernels.reference.elementwise import dense
from archzoo.kernels.specs import Packed

pytestmark = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="needs x86 with AVX2"
)
CPU = CpuBackend()
FORMATS = {
    "Q8_0": {"bits": 8, "group": 32},
    "int8 by row": {"bits": 8, "group": 256, "scales": torch.float32},
    "int8 with zeros": {"bits": 8, "group": 64, "zeros": True},
    "Q4_0": {"bits": 4, "group": 32},
    "int4 with zeros": {"bits": 4, "group": 128, "zeros": True, "scales": torch.bfloat16},
    "act-order": {"bits": 4, "group": 32, "zeros": True, "order": True},
}


def packed(*rows, bits, group, scales=torch.float16, zeros=False, order=False):
    draws = {"generator": torch.Generator().manual_seed(0)}
    codes = torch.randint(256, (*rows, 32 * bits), dtype=torch.uint8, **draws)
    grid, (low, high) = (*rows, 256 // group), (-128, 128) if bits == 8 else (0, 16)
    return Packed(
        codes.view(torch.int8) if bits == 8 else codes,
        torch.randn(grid, **draws).to(scales),
        torch.randint(low, high, grid, dtype=torch.int8, **draws) if zeros else None,
        torch.randperm(256, **draws).int() if order else None,
    )


def arranged(weight):
    found = CPU.arrange(weight, torch.float32)
    assert isinstance(found, Tiled)
    return found


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("outputs", "chunk"), [(192, 1 << 22), (601, 1 << 22), (601, 1 << 16)])
def test_products_are_right_to_fp32_rounding(monkeypatch, name, outputs, chunk):
    monkeypatch.setattr(tiled, "CHUNK", chunk)
    plain = packed(outputs, **FORMATS[name])
    weight, matrix = arranged(plain), dense(plain, torch.float32).double()
    for rows in 1, 0, 2, 4, 8, 9:
        x = torch.randn(rows, 256, generator=torch.Generator().manual_seed(1)) + 0.5
        y, expected = CPU.in_proj(x, weight, plain.scales[:, 0].float()), x.double() @ matrix.T
        assert y.is_contiguous() and y.dtype == torch.float32
        error = y - expected - plain.scales[:, 0]
        assert (error.norm(dim=1) < 1e-6 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("name", FORMATS)
def test_it_reads_as_the_plain_form_does(name):
    plain = packed(301, **FORMATS[name])
    weight, matrix = arranged(plain), dense(plain, torch.float32)
    assert (weight.shape, weight.kind, weight.group) == (plain.shape, plain.kind, plain.group)
    assert torch.equal(dense(weight, torch.float32), matrix)
    assert torch.equal(weight.dense(), matrix)
    for index in 5, slice(90, 200), torch.tensor([300, 0, 7, 7], dtype=torch.int32):
        assert torch.equal(dense(weight[index], torch.float32), matrix[index])


@pytest.mark.parametrize("name", ["Q8_0", "int4 with zeros"])
def test_a_stack_gives_its_matrices_without_a_copy(name):
    plain = packed(3, 200, **FORMATS[name])
    weight, matrices = arranged(plain), dense(plain, torch.float32)
    assert torch.equal(dense(weight, torch.float32), matrices)
    assert torch.equal(weight[2].dense(), matrices[2])
    assert weight[2].codes.untyped_storage() is weight.codes.untyped_storage()


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_tiles_add_less_than_a_sixth_to_the_memory_after_use(name):
    plain = packed(768, **FORMATS[name])
    weight = arranged(plain)
    weight.product(torch.ones(1, 256))
    views = [t for part in (weight, *weight._chunks) for t in part.tensors]
    assert sum(s.nbytes() for s in {t.untyped_storage() for t in views}) < plain.nbytes * 7 / 6


def test_what_has_no_kernel_stays_plain(monkeypatch):
    plain = packed(192, **FORMATS["Q8_0"])
    fp8 = Packed(plain.codes.view(torch.float8_e4m3fn), plain.scales)
    assert CPU.arrange(plain, torch.bfloat16) is plain and CPU.arrange(fp8, torch.float32) is fp8
    monkeypatch.setattr(tiled, "_format", lambda bits: None)
    assert CPU.arrange(plain, torch.float32) is plain


LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "head_dim": 8}


@pytest.mark.parametrize(
    ("model_type", "name", "config"),
    [("llama", "int8", {}), ("mixtral", "int4-32", {}), ("deepseek_v3", "int8", LATENT)],
)
def test_a_model_with_tiles_gives_the_logits_of_one_without(
    tmp_path, monkeypatch, model_type, name, config
):
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    tiny_models.save(tmp_path, model_type=model_type, **sizes, **config)
    found = []
    for least in 1 << 30, 0:
        monkeypatch.setattr(tiled, "MIN_WEIGHTS", least)
        with archzoo.load(tmp_path, "cpu", quantize=name) as model:
            weight = model._engine.runner.model.blocks[0].attn.o.weight
            assert isinstance(weight, Tiled) == (not least)
            found.append(model.logits([[3]]) + model.logits([list(range(3, 20))]))
    torch.testing.assert_close(*found)
