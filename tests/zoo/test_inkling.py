"""Inkling and MiMo against transformers: as published, and through the calls that read a model."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.core_model_loading import revert_weight_conversion

import archzoo
from archzoo import testing
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.engine.kv_cache.page_tables import PageTables
from archzoo.kernels.specs import Packed
from tensor_ranks import Threads, everywhere
from zoo import kit
from zoo.test_native import INKLING, INKLING2, INKLING2_LOOP, build

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
WRAPPERS = {
    "inkling_text": ("inkling_mm_model", "InklingForConditionalGeneration", INKLING),
    "inkling2_text": ("inkling2", "Inkling2ForConditionalGeneration", INKLING2),
    "inkling2_loop_text": ("inkling2_loop", "Inkling2LoopForConditionalGeneration", INKLING2_LOOP),
}
MXFP8 = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [1, 32]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def published(model_type, reference):
    """The wrapper's config, and the tensors under the names that transformers gives them in it."""
    wrapper, name, keys = WRAPPERS[model_type]
    config = {"model_type": wrapper, "architectures": [name], "text_config": keys}
    parsed = transformers.AutoConfig.for_model(
        wrapper, text_config=dict(keys), vision_config={"text_hidden_size": 64}
    )
    with torch.device("meta"):
        outer = getattr(transformers, name)._from_config(parsed)
    outer.model.language_model, outer.lm_head = reference.model, reference.lm_head
    held = {name: tensor for name, tensor in outer.state_dict().items() if not tensor.is_meta}
    return config, dict(revert_weight_conversion(outer, held))


def nvfp4_stack(shape, draws):
    """Random codes, scales and factors for each expert, and the weights that they stand for."""
    codes = torch.randint(16, shape, generator=draws, dtype=torch.uint8)
    scales = torch.rand(*shape[:2], shape[2] // 16, generator=draws).add(0.5)
    scales, factors = scales.to(torch.float8_e4m3fn), torch.linspace(0.02, 0.05, shape[0])
    values = E2M1[codes.long()] * scales.float().repeat_interleave(16, 2) * factors[:, None, None]
    return codes[..., ::2] + 16 * codes[..., 1::2], scales, factors, values


def quantised(tensors, storage):
    """The stored tensors, and the plain ones that they stand for."""
    stored, plain, draws = dict(tensors), dict(tensors), torch.Generator().manual_seed(0)
    for name in (name for name in tensors if ".mlp.experts." in name):
        shape = tensors[name].shape
        if storage == "MXFP8" or (storage == "mixed" and ".layers.5." in name):
            stored[name] = torch.randn(shape, generator=draws).mul(30).to(torch.float8_e4m3fn)
            powers = torch.randint(117, 121, (*shape[:2], shape[2] // 32), generator=draws)
            plain[name] = stored[name].float() * 2.0 ** (powers - 127).repeat_interleave(32, 2)
            stored[f"{name}_scale"] = powers.byte()
            continue
        stored[name], scales, factors, plain[name] = nvfp4_stack(shape, draws)
        if storage == "mixed":
            more = {"_scale": scales, "_amax": factors * 1536}
            more["_outer_scale_denominator"] = torch.tensor([1536.0])
        else:
            more = {".scale": scales, ".scale2": factors, ".input_amax": torch.ones(1)}
            more[".original_shape"] = torch.tensor(shape)
        stored |= {name + suffix: tensor for suffix, tensor in more.items()}
    return stored, plain


@pytest.mark.sample("inkling_text-NVFP4")
@pytest.mark.parametrize(
    ("model_type", "storage"),
    [
        ("inkling2_text", "mixed"),
        ("inkling2_text", "MXFP8"),
        ("inkling_text", "NVFP4"),
        ("inkling2_loop_text", "mixed"),
        ("inkling2_loop_text", "MXFP8"),
    ],
)
def test_as_published_with_packed_experts(tmp_path, model_type, storage):
    reference = build(model_type)
    config, tensors = published(model_type, reference)
    stored, plain = quantised(tensors, storage)
    for name, weight in plain.items():
        if ".mlp.experts." in name:
            experts = reference.model.layers[int(name.split(".")[3])].mlp.experts
            if name.endswith("w13_weight"):
                experts.gate_up_proj.copy_(torch.cat([weight[:, ::2], weight[:, 1::2]], 1))
            else:
                experts.down_proj.copy_(weight)
    stored |= {f"model.{part}.0.weight": torch.ones(1) for part in ("visual", "audio", "mtp")}
    if model_type != "inkling2_loop_text":  # transformers reads that one's without being told
        config["quantization_config"] = MXFP8 if storage == "MXFP8" else NVFP4
    expected = kit.forward(reference, kit.ids())
    kit.assert_gives(kit.write(tmp_path, config, stored), expected)
    module = testing.module_of(kit.load(tmp_path))
    packed = [m for m in module.modules() if isinstance(vars(m).get("weight"), Packed)]
    assert len(packed) == sum(".mlp.experts." in name for name in plain)
    split = everywhere(Threads(), 2, tmp_path, lambda model: model.logits([kit.ids()])[0])
    kit.assert_close(split, expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize("model_type", ["inkling_text", "inkling2_text", "mimo_v2_flash"])
def test_attention_patterns_have_the_bias_and_the_sinks(tmp_path, model_type):
    reference, tokens = build(model_type), kit.ids()
    reference.save_pretrained(tmp_path)
    expected = reference(torch.tensor([tokens]), output_attentions=True, use_cache=False).attentions
    model = kit.load(tmp_path, max_batch_tokens=16)
    for layer in 0, len(expected) - 1:
        found = model.activations([kit.ids(5, 1), tokens], "attention_pattern", layer)[1]
        kit.assert_close(found, expected[layer])


@pytest.mark.slow
def test_the_heads_padding_holds_no_tokens(tmp_path):
    reference = build("inkling_text")
    reference.save_pretrained(tmp_path)
    model = kit.load(tmp_path)
    with pytest.raises(archzoo.BadRequest, match="97"):
        model.score([[1, 97]])
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(reference, config).requires_grad_(False)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model.set_adapter(tmp_path / "adapter")
    kit.assert_close(model.logits([kit.ids()])[0], kit.forward(adapted, kit.ids()))


@pytest.mark.slow
def test_a_head_without_its_padding_on_two_ranks(tmp_path):
    reference = build("inkling2_text")
    reference.save_pretrained(tmp_path, save_original_format=False)
    head = load_file(tmp_path / "model.safetensors")["lm_head.weight"]

    def read(model):
        return torch.cat([model.logits([kit.ids()])[0], model.get_weight("lm_head.weight").T])

    expected = torch.cat([kit.forward(reference, kit.ids()), head.T])
    kit.assert_close(everywhere(Threads(), 2, tmp_path, read), expected)


def test_mimos_values_take_their_own_size_and_its_windows_save_memory():
    """By default, 9 layers have 4 KV heads and no window, and 39 have 8 and one."""
    length, whole = 131072, 2 * (192 + 128) * (9 * 4 + 39 * 8)
    module = testing.blueprint(archzoo.architectures()["mimo_v2_flash"], {}).module
    plan = CachePlan(module, torch.bfloat16, length)
    pages = PageTables(0, 64, plan.windows).footprint(length)
    assert plan.slot_bytes * len(plan.windows) < 1.2 * whole
    assert plan.nbytes(pages * 64, 0) < 0.15 * whole * length  # the full layers' share is 0.10


@pytest.mark.parametrize(
    ("model_type", "keys", "cause"),
    [
        ("inkling_text", {"conv_kernel_size": 1}, "conv_kernel_size can be 2 to 16"),
        ("inkling_text", {"n_shared_experts": 0}, "n_shared_experts"),
        ("inkling_text", {"num_experts_per_tok": 257}, "num_experts_per_tok=257"),
        ("inkling_text", {"use_sconv": False}, "use_sconv"),
        ("inkling2_text", {"unpadded_vocab_size": 300000}, "unpadded_vocab_size=300000"),
        ("inkling2_text", {"n_shared_experts": 2}, "n_shared_experts"),
        ("mimo_v2_flash", {"hybrid_layer_pattern": [1] * 48}, "hybrid_layer_pattern differs"),
        ("mimo_v2_flash", {"swa_rope_theta": 5.0}, "swa_rope_theta differs"),
        ("mimo_v2_flash", {"add_full_attention_sink_bias": True}, "add_full_attention_sink_bias"),
    ],
)
def test_refused(tmp_path, model_type, keys, cause):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{cause}"):
        archzoo.load(kit.write(tmp_path, {"model_type": model_type} | keys))
