"""NVFP4 and MXFP4 as their writers store them, against those writers' own dequantised weights."""

import pytest
import torch

import archzoo
import quantised_models as write
from archzoo import ArchzooError, ArchzooWarning
from archzoo.checkpoint.source import Source
from archzoo.convert import convert
from archzoo.kernels.reference.elementwise import dense
from archzoo.layers.module import held_bytes
from archzoo.quant.quantiser import parse_quantize
from archzoo.testing import module_of
from tensor_ranks import Threads, everywhere
from tiny_models import assert_logits_match, close, edit_json, editing_weights, logits_of, tokens

Q = "model.layers.0.self_attn.q_proj"
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 1}


def compressed(preset):
    """The config and the `pack` of compressed-tensors, whose own functions do all the work."""
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.compressors import MXFP4PackedCompressor, NVFP4PackedCompressor
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, nvfp4 = preset_name_to_scheme(preset, ["Linear"]), preset.startswith("NV")

    def pack(_, weight):
        overall = generate_gparam(weight.min(), weight.max()) if nvfp4 else None
        groups = weight.unflatten(1, (-1, scheme.weights.group_size))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, overall)
        state = {"weight": weight, "weight_scale": scale}
        state |= (
            {"weight_global_scale": overall, "input_global_scale": torch.ones(1)} if nvfp4 else {}
        )
        stored = (NVFP4PackedCompressor if nvfp4 else MXFP4PackedCompressor).compress(state, scheme)
        return stored, fake_quantize(weight, scale, zero, scheme.weights, global_scale=overall)

    storage = f"{preset[:5].lower()}-pack-quantized"
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=storage)
    return config.model_dump(mode="json"), pack


def modelopt():
    """The same codes under ModelOpt's names, where the overall scale multiplies."""
    _, theirs = compressed("NVFP4")

    def pack(module, weight):
        stored, values = theirs(module, weight)
        own = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}
        overall = 1 / stored["weight_global_scale"][0]
        return own | {"weight_scale_2": overall, "input_scale": torch.tensor(0.1)}, values

    return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, pack


def saved(folder, config, pack, **keys):
    write.save(folder, **keys)
    return write.requantise(folder, config, pack)


def kinds(folder, reference):
    """Of the first block's attention and MLP, once the logits have matched."""
    with archzoo.load(folder, "cpu") as model:
        assert_logits_match(model, reference)
        block = module_of(model).blocks[0]
        return [layer.weight.kind for layer in (block.attn.qkv, block.mlp.gate_up, block.mlp.down)]


@pytest.mark.parametrize("keys", [{}, MIXTRAL], ids=["dense", "experts"])
@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4A16"])
def test_compressed_tensors(tmp_path, preset, keys):
    """Fused projections and experts each keep an overall scale of their own."""
    reference = saved(tmp_path, *compressed(preset), **keys)
    assert kinds(tmp_path, reference) == [preset[:5].lower()] * 3


def test_modelopts_names_with_fp8_attention_and_memory_near_the_file(tmp_path):
    (config, four_bits), layers = modelopt(), {}

    def pack(module, weight):
        layers[module] = {"quant_algo": "FP8" if "attn" in module else "NVFP4"}
        if "attn" not in module:
            return four_bits(module, weight)
        codes = (weight * 64).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": torch.tensor(1 / 64)}, codes.float() / 64

    config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    reference = saved(tmp_path, config, pack, **MIXTRAL)
    assert kinds(tmp_path, reference) == ["fp8", "nvfp4", "nvfp4"]
    with editing_weights(tmp_path) as stored, archzoo.load(tmp_path, "cpu") as model:
        assert held_bytes(module_of(model)) < 1.05 * sum(t.nbytes for t in stored.values())


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, MIXTRAL], ids=["dense", "experts"])
def test_what_modelopt_itself_exports(tmp_path, keys):
    quantization = pytest.importorskip(
        "modelopt.torch.quantization", reason="needs `pip install nvidia-modelopt`"
    )
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    write.save(tmp_path / "plain", **keys)
    model, ids = write.from_pretrained(tmp_path / "plain"), torch.tensor([tokens(40)])
    quantization.quantize(model, quantization.NVFP4_DEFAULT_CFG, lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=tmp_path / "packed")
    with (
        editing_weights(tmp_path / "packed") as packed,
        editing_weights(tmp_path / "plain") as plain,
    ):
        for name, weight in plain.items():
            if packed[name].dtype == torch.uint8:
                scales = {
                    "scale": packed[f"{name}_scale"],
                    "double_scale": packed[f"{name}_scale_2"],
                }
                codes = NVFP4QTensor(weight.shape, weight.dtype, packed[name])
                plain[name] = codes.dequantize(block_sizes={-1: 16}, **scales)
    assert kinds(tmp_path / "packed", write.from_pretrained(tmp_path / "plain")) == ["nvfp4"] * 3


def stacked(folder):
    """Mixtral with each kind of expert matrix in one tensor, and an overall scale for each."""
    (config, pack), reference = modelopt(), write.save(folder, **MIXTRAL)
    reference.save_pretrained(folder, save_original_format=False)
    with editing_weights(folder) as stored:
        for name, stack in reference.state_dict().items():
            if stack.ndim == 3:
                parts, values = zip(*(pack(name, matrix) for matrix in stack), strict=True)
                names = {"": "weight", ".scale": "weight_scale", ".scale2": "weight_scale_2"}
                stored |= {name + k: torch.stack([p[v] for p in parts]) for k, v in names.items()}
                stored[f"{name}.input_amax"] = torch.ones(1)
                stored[f"{name}.original_shape"] = torch.tensor(stack.shape)
                stack.copy_(torch.stack(values))
    edit_json(folder / "config.json", quantization_config=config)
    return reference


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("in_one_stack", [False, True])
@pytest.mark.sample("True-2")
@pytest.mark.filterwarnings("ignore:no kernel reads")
def test_ranks_read_their_own_rows_and_columns(tmp_path, in_one_stack, ranks):
    """Among eight ranks, a share of the inputs is less than the kernels read, or than a group."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(write.SIZES, "num_attention_heads", 8)
        reference = stacked(tmp_path) if in_one_stack else saved(tmp_path, *modelopt(), **MIXTRAL)
    logits = everywhere(Threads(), ranks, tmp_path, lambda model: model.logits([tokens(12)])[0])
    close(logits, logits_of(reference, tokens(12)))


@pytest.mark.parametrize("in_one_stack", [False, True])
@pytest.mark.sample(1)
def test_a_converted_copy_is_read_and_released_whole_but_not_updated(tmp_path, in_one_stack):
    first, copy = tmp_path / "first", tmp_path / "copy"
    reference = stacked(first) if in_one_stack else saved(first, *modelopt(), **MIXTRAL)
    convert(Source(first), copy, None, "auto", 1 << 30)
    experts = "model.layers.0.mlp.experts.gate_up_proj"
    with archzoo.load(copy, "cpu") as model:
        for name in f"{Q}.weight", experts:
            torch.testing.assert_close(model.get_weight(name), reference.state_dict()[name])
        with pytest.raises(ArchzooError, match="is quantised in this model"):
            model.update_weights({experts: reference.state_dict()[experts]})
        packed = module_of(model).blocks[0].mlp.gate_up.weight
        model.release_weights()
        held = packed.codes, packed.scales, packed.row_scales
        assert [tensor.untyped_storage().nbytes() for tensor in held] == [0] * 3
        assert_logits_match(model, reference)


def test_deepseeks_fp4_experts_as_transformers_dequantises_them(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    _, theirs = compressed("MXFP4A16")

    def pack(module, weight):
        stored, _ = theirs(module, weight)
        codes = stored["weight_packed"].view(torch.int8)
        scales = stored["weight_scale"].view(torch.float8_e8m0fnu)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "scale": scales}, values

    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}
    assert kinds(tmp_path, saved(tmp_path, config, pack, **MIXTRAL)) == ["mxfp4"] * 3


def test_inputs_that_are_not_a_multiple_of_32_are_dequantised(tmp_path):
    reference = saved(tmp_path, *modelopt(), intermediate_size=48)
    with pytest.warns(ArchzooWarning, match="no kernel reads .*down_proj"):
        assert_logits_match(archzoo.load(tmp_path, "cpu"), reference)


@pytest.mark.parametrize(
    ("suffix", "edit", "cause"),
    [
        ("_scale_2", None, "lacks .*weight_scale_2"),
        ("_scale_2", lambda t: t * torch.inf, "no usable scale"),
        ("_scale_2", lambda t: t.repeat(3), r"weight_scale_2 is \[3\]"),
        ("_scale", lambda t: t[:, ::2].clone(), "not a scale for each 16 codes"),
        ("_scale", lambda t: t.float(), "F8_E4M3"),
        ("_scale", lambda t: (-t.float()).to(t.dtype), "negative"),
        ("_scale", None, "no quantization_config and scale explain"),
    ],
)
def test_damage_is_refused_by_name(tmp_path, suffix, edit, cause):
    saved(tmp_path, *modelopt(), num_hidden_layers=1)
    with editing_weights(tmp_path) as stored:
        tensor = stored.pop(f"{Q}.weight{suffix}")
        stored |= {} if edit is None else {f"{Q}.weight{suffix}": edit(tensor)}
    with pytest.raises(ArchzooError, match=cause):
        archzoo.load(tmp_path, "cpu")


def test_rounding_to_nvfp4_is_as_close_as_compressed_tensors_and_the_same_in_shards():
    def rounded(x):
        return dense(parse_quantize("nvfp4").pack(x, x.device, x.dtype), x.dtype)

    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    weight[0], weight[:, :32] = 0, weight[:, :32] * 30
    theirs = compressed("NVFP4")[1](None, weight)[1]
    assert (rounded(weight) - weight).norm() < 1.05 * (theirs - weight).norm()
    assert torch.equal(rounded(weight)[:, 128:], rounded(weight[:, 128:]))
