"""In a 16-bit model, a router is as precise as it is stored, and so are its logits."""

import pytest
import torch
from safetensors.torch import load_file

from archzoo import testing
from archzoo.checkpoint.source import Source
from archzoo.convert import convert
from zoo import kit
from zoo.routed import GLM

GATE = "model.layers.1.mlp.gate.weight"


def saved(folder, dtype):
    """All is in bfloat16 but the router, whose rows differ by less than bfloat16's precision."""
    reference = kit.build("glm4_moe", **GLM).bfloat16()
    reference.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    noise = torch.randn(tensors[GATE].shape, generator=torch.Generator().manual_seed(0))
    tensors[GATE] = (tensors[GATE][:1].float() * (1 + 1e-3 * noise)).to(dtype)
    kit.write(folder, reference.config.to_dict(), tensors)
    return tensors[GATE]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_are_the_fp32_product_with_the_stored_weight(tmp_path, dtype):
    stored, seen = saved(tmp_path, dtype), []
    with kit.load(tmp_path, dtype="bfloat16") as model:
        (router,) = testing.routers(model)
        choose = router.choose
        router.choose = lambda logits, x: seen.append((logits, x.tensor())) or choose(logits, x)
        model.logits([kit.ids()])
        assert router.weight.dtype == dtype
    logits, x = seen[-1]
    torch.testing.assert_close(logits, x.float() @ stored.float().T, atol=1e-5, rtol=0)


def test_convert_does_not_round_it(tmp_path):
    stored = saved(source := tmp_path / "source", torch.float32)
    convert(Source(source), tmp_path / "copy", None, "bfloat16", 1 << 30)
    assert torch.equal(load_file(tmp_path / "copy/model.safetensors")[GATE], stored)
