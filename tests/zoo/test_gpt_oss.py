"""gpt-oss as it was published, with its experts in MXFP4, against transformers' dequantiser."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

import archzoo
from archzoo import ArchzooError
from archzoo.cli.main import app
from archzoo.kernels.specs import Packed
from archzoo.layers import Activation, GatedMLP
from archzoo.layers.module import held_bytes
from archzoo.testing import module_of
from zoo import kit

KEYS = kit.SIZES | {
    "intermediate_size": 96,
    "head_dim": 16,
    "num_local_experts": 5,
    "num_experts_per_tok": 3,
    "sliding_window": 7,
    "swiglu_limit": 1.5,
}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
DOWN = "model.layers.1.mlp.experts.down_proj"


def with_stated_gate(reference):
    """Older releases of transformers read neither key."""
    config = reference.config
    for layer in reference.model.layers:
        layer.mlp.experts.limit = config.swiglu_limit
        layer.mlp.experts.alpha = getattr(config, "swiglu_alpha", 1.702)
    return reference


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder, its config and tensors, and transformers' model of it."""
    folder, generator = tmp_path_factory.mktemp("mxfp4"), torch.Generator().manual_seed(0)
    plain = kit.build("gpt_oss", **KEYS)
    tensors = {name: tensor.bfloat16() for name, tensor in plain.state_dict().items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        grid = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(120, 124, grid, generator=generator).byte()
    config = plain.config.to_dict() | {"quantization_config": MXFP4}
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        kit.write(folder, config, tensors),
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    return folder, config, tensors, with_stated_gate(reference.float())


def test_it_gives_the_logits_of_the_dequantised_weights(published):
    folder, *_, reference = published
    kit.assert_matches(folder, reference)


def test_it_takes_the_memory_of_its_file_with_real_or_random_weights(published):
    folder, _, tensors, _ = published
    for random in False, True:
        with archzoo.load(folder, "cpu", "bfloat16", random_weights=random) as model:
            assert held_bytes(module_of(model)) == sum(t.nbytes for t in tensors.values())
            assert model.logits([[3, 4]])[0].isfinite().all()


def test_it_can_be_checked_and_converted_and_packed_again_without_loss(published, tmp_path):
    folder, config, tensors, reference = published
    for words in ["check", folder, "--tokens=40"], ["convert", folder, tmp_path / "copy"]:
        assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0
    torch.testing.assert_close(
        load_file(tmp_path / "copy" / "model.safetensors"), tensors, rtol=0, atol=0
    )
    kit.write(tmp_path, config | {"quantization_config": None}, reference.state_dict())
    with kit.load(tmp_path, quantize="mxfp4-experts") as model:
        block = module_of(model).blocks[0]
        assert block.mlp.down.weight.kind == "mxfp4"
        assert not isinstance(block.attn.qkv.weight, Packed)
        kit.assert_close(model.logits([kit.ids()])[0], kit.forward(reference, kit.ids()))


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("_scales", None, f"lacks {DOWN}_scales"),
        ("_scales", lambda t: t.mT, r"call for \[5, 64, 3\]"),
        ("_scales", lambda t: t.float(), "is F32, but its format stores U8"),
        ("_scales", lambda t: t | 255, "stands for NaN"),
        ("_blocks", lambda t: t.flatten(-2), "MXFP4 is stored as"),
        ("_blocks", None, f"missing tensors: {DOWN}"),
    ],
)
def test_corrupt_mxfp4_tensors_are_refused(published, tmp_path, suffix, damage, message):
    _, config, tensors, _ = published
    tensors = dict(tensors)
    tensor = tensors.pop(DOWN + suffix)
    if damage is not None:
        tensors[DOWN + suffix] = damage(tensor).contiguous()
    with pytest.raises(ArchzooError, match=message):
        kit.load(kit.write(tmp_path, config, tensors))


def test_the_gate_takes_its_alpha_from_the_config(tmp_path):
    reference = with_stated_gate(kit.build("gpt_oss", **KEYS, swiglu_alpha=0.6))
    reference.save_pretrained(tmp_path)
    kit.assert_matches(tmp_path, reference)
    with pytest.raises(ArchzooError, match="alpha needs 'silu'"):
        GatedMLP(8, 8, act=Activation("gelu", alpha=2))
