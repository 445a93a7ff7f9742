"""Quantised checkpoints, written by each format's own library, and the weights they stand for."""

import copy

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import tiny_models
from tiny_models import edit_json, editing_weights

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1}


def save(folder, **config):
    return tiny_models.save(folder, **SIZES | config)


def requantise(folder, config, pack, model_type="llama", skip=("head", "embed", ".gate.")):
    """Replace each stored matrix [out, in] with `pack(module's name, weight)`.

    `pack` gives the new tensors by suffix and the weight that they stand for. The result is the
    transformers model with those weights.
    """
    skip = [*skip, "wte", "wpe"]
    with editing_weights(folder) as stored:
        packed = dict(stored)
        for name, weight in stored.items():
            if weight.ndim == 2 and not any(word in name for word in skip):
                module, turned = name.removesuffix(".weight"), model_type == "gpt2"
                tensors, values = pack(module, weight.T if turned else weight)
                del packed[name]
                packed |= {f"{module}.{k}": v.contiguous() for k, v in tensors.items()}
                stored[name] = (values.T if turned else values).float().contiguous()
    reference = from_pretrained(folder)
    with editing_weights(folder) as stored:
        stored.clear()
        stored.update(packed)
    edit_json(folder / "config.json", quantization_config=config)
    return reference


def from_pretrained(folder, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder, **options)).requires_grad_(
        False
    )


def _ranges(weight, bits, group, symmetric):
    """A scale and a zero for each group, [out, groups]. GPTQ v1 cannot store a zero of 0."""
    group = weight.shape[1] if group == -1 else group
    peaks = torch.stack([part.abs().amax(1) for part in weight.split(group, 1)], 1)
    scales = (peaks / 2 ** (bits - 1)).half().float()
    spread = torch.randint(-1, 2, scales.shape, generator=torch.Generator().manual_seed(0))
    return scales, 2 ** (bits - 1) + spread * (not symmetric)


def _linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_(weight)
    return linear


def gptq(weight, bits=4, group=32, symmetric=False, version=1, shuffle=None):
    """auto-round packs it, and gives it back when it multiplies an identity matrix."""
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    rows, columns = weight.shape
    kind = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear
    layer = kind(bits, group, columns, rows, False, g_idx=True)
    layer.device = "cpu"
    layer.pack(_linear(weight), *_ranges(weight, bits, group, symmetric), None, "cpu")
    if shuffle is not None:
        layer.g_idx = layer.g_idx[torch.randperm(columns, generator=torch.manual_seed(shuffle))]
    tensors = copy.deepcopy(layer.state_dict())
    values = []
    for start in range(0, rows, 32):  # with g_idx, it cannot give more outputs than it has inputs
        layer.outfeatures, own = 32, slice(start, start + 32)
        layer.qweight, layer.scales = tensors["qweight"][:, own], tensors["scales"][:, own].float()
        layer.qzeros = tensors["qzeros"][:, start // 32 * bits :][:, :bits]
        values.append(layer(torch.eye(columns)).T)
    return tensors, torch.cat(values)


def awq(weight, group=32, symmetric=False):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    scales, zeros = (part.T.contiguous() for part in _ranges(weight, 4, group, symmetric))
    layer = WQLinear_GEMM.from_linear(_linear(weight), 4, group, False, scales, zeros, "cpu")
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
    return layer.state_dict(), values.T


def compressed(folder, groups, ignore=("lm_head",), **config):
    """compressed-tensors writes the checkpoint, and then decompresses the model."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny_models.build(**SIZES | config)
    groups = {f"group_{i}": group for i, group in enumerate(copy.deepcopy(groups))}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if args := getattr(getattr(module, "quantization_scheme", None), "weights", None):
            weight, scale = module.weight, module.weight_scale
            rows, columns = scale.shape if scale.ndim == 2 else (1, 1)
            tiles = weight.view(rows, len(weight) // rows, columns, -1)
            low, high = tiles.amin((1, 3)).view(scale.shape), tiles.amax((1, 3)).view(scale.shape)
            scale.data, zero = calculate_qparams(low, high, args)
            module.weight_zero_point.data = zero
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    reference = tiny_models.build(**SIZES | config)
    weights = model.state_dict()
    reference.load_state_dict({name: weights[name] for name in reference.state_dict()})
    return reference


def bitsandbytes(folder, options, **config):
    """transformers quantises and saves it, and bitsandbytes dequantises each layer."""
    import bitsandbytes as bnb
    from transformers import BitsAndBytesConfig

    reference = save(folder / "original", **config)
    model = AutoModelForCausalLM.from_pretrained(
        folder / "original", quantization_config=BitsAndBytesConfig(**options), device_map="cpu"
    )
    model.save_pretrained(folder)
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            # As one row: on some CPUs it misreads blocks that straddle rows.
            state = copy.copy(module.weight.quant_state)
            shape, state.shape = state.shape, torch.Size([1, state.shape.numel()])
            values = bnb.functional.dequantize_4bit(module.weight.data, state).view(shape)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            values = bnb.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        else:
            continue
        plain = reference.get_submodule(name)
        plain.weight.copy_(values.T if isinstance(plain, Conv1D) else values)
    return reference
