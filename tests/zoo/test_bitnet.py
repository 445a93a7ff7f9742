"""BitNet as Microsoft publishes it, against transformers' quantised layers."""

from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations import bitnet

import archzoo
from archzoo import testing
from archzoo.kernels.specs import Packed
from zoo import kit
from zoo.published import PLAIN

MODES = [("autobitlinear", "offline"), ("autobitlinear", "online"), ("bitlinear", "offline")]


def publish(folder, linear_class, mode, keys=PLAIN, **settings):
    model = kit.build("bitnet", **keys)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if mode == "offline" and "_proj.weight" in name]:
        mean = tensors[name].abs().mean().view(1)
        tensors[name] = bitnet.pack_weights((tensors[name] / mean).round().clamp(-1, 1))
        tensors[f"{name}_scale"] = 1 / mean if linear_class == "bitlinear" else mean
    settings |= {"quant_method": "bitnet", "linear_class": linear_class, "quantization_mode": mode}
    return kit.write(folder, model.config.to_dict() | {"quantization_config": settings}, tensors)


@pytest.mark.slow
@pytest.mark.parametrize(("linear_class", "mode"), MODES)
@torch.no_grad()
def test_logits_are_those_of_transformers_with_unrounded_activations(tmp_path, linear_class, mode):
    pytest.importorskip("accelerate")
    publish(tmp_path, linear_class, mode)
    with (
        torch.compiler.set_stance("force_eager"),
        mock.patch.object(bitnet.ActQuant, "apply", lambda x: x),
        mock.patch.object(bitnet.BitLinear, "activation_quant", lambda _, x: (x, 1.0)),
    ):
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        expected = kit.forward(reference, kit.ids())
    kit.assert_gives(tmp_path, expected)
    with kit.load(tmp_path) as model:
        assert isinstance(testing.module_of(model).blocks[0].attn.qkv.weight, Packed)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [PLAIN["hidden_size"], 256])
@pytest.mark.parametrize(("linear_class", "mode"), MODES)
def test_a_gpu_gives_the_logits_of_a_cpu(tmp_path, linear_class, mode, hidden):
    keys = PLAIN | {"hidden_size": hidden, "intermediate_size": 3 * hidden}
    with kit.load(publish(tmp_path, linear_class, mode, keys)) as plain:
        expected = plain.logits([kit.ids()])[0]
    with archzoo.load(tmp_path, "cuda", "float32", max_length=64, cache_tokens=512) as model:
        assert isinstance(testing.module_of(model).blocks[0].attn.qkv.weight, Packed)
        kit.assert_close(model.logits([kit.ids()])[0].cpu(), expected)
        rows = kit.decoded(model, (kit.ids(), kit.PROMPT))[0]
        kit.assert_close(rows.cpu(), expected[kit.PROMPT - 1 : -1])


@pytest.mark.parametrize(
    ("mode", "keys", "settings", "cause"),
    [
        ("offline", {}, {"use_rms_norm": True}, "use_rms_norm"),
        ("offline", {"attention_bias": True}, {}, "_proj.bias"),
        ("online", {}, {"modules_to_not_convert": ["o_proj"]}, "modules_to_not_convert"),
    ],
)
def test_refused(tmp_path, mode, keys, settings, cause):
    with pytest.raises(archzoo.Unsupported, match=cause):
        kit.load(publish(tmp_path, "autobitlinear", mode, PLAIN | keys, **settings))
