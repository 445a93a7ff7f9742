"""From a checkpoint's config to its format."""

from collections.abc import Callable, Mapping
from typing import Any

from archzoo.errors import BadCheckpoint, Unsupported
from archzoo.quant.formats.base import Format
from archzoo.quant.formats.bitnet import BitNet
from archzoo.quant.formats.bnb import BitsAndBytes
from archzoo.quant.formats.compressed import CompressedTensors
from archzoo.quant.formats.fp8 import Fp8, GptqModelFp8
from archzoo.quant.formats.gptq import Awq, Gptq
from archzoo.quant.formats.modelopt import ModelOpt
from archzoo.quant.formats.mxfp4 import Mxfp4
from archzoo.quant.stored import LazyTensor, parsed

KEYS = "quantization_config", "compression_config"
MLX_REFUSAL = (
    "MLX's quantised format is not supported; load the checkpoint that it was converted from, or "
    "unpack it with `mlx_lm.convert --hf-path FOLDER --mlx-path NEW --dequantize`"
)
_METHODS: dict[str, type[Format]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp8": Fp8,
    "modelopt": ModelOpt,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
    "gptq": Gptq,
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "bitnet": BitNet,
}
_AUTO_ROUND: dict[str, tuple[str, str]] = {
    "auto_round:auto_gptq": ("gptq", "gptq"),
    "auto_round:gptqmodel": ("gptq", "gptq_v2"),
    "auto_round": ("gptq", "gptq_v2"),
    "auto_round:auto_awq": ("awq", "gemm"),
}
"""The method and the format that each of AutoRound's `packing_format`s stands for."""
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def stated_format(config: Mapping[str, Any], section: str | None) -> Format | None:
    """What config.json says, at its top or in the language model's `section`."""
    for place in config, config.get(section or ""):
        for key in KEYS:
            if isinstance(place, Mapping) and place.get(key):
                return _format(place[key], f"config.json's {key}", None)
    return None


def side_format(
    tensors: Mapping[str, LazyTensor], read: Callable[[str], dict[str, Any] | None]
) -> Format | None:
    """What older tools say in a file of their own, sought if there may be codes, or the tensors."""
    if any(tensor.dtype is None and len(tensor.shape) in (2, 3) for tensor in tensors.values()):
        for name, method in _SIDE_FILES.items():
            if settings := read(name):
                return _format(settings, name, method)
    return ModelOpt(quant_algo=None) if any(_is_marked(name, tensors) for name in tensors) else None


def _is_marked(name: str, tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether this is a stack in NVFP4 or MXFP8 whose companions leave no doubt of that."""
    codes, scale = tensors[name], tensors.get(f"{name}_scale")
    if scale is None or len(codes.shape) != 3:
        return False
    is_mxfp8 = (codes.dtype_name, scale.dtype_name) == ("F8_E4M3", "U8")
    return is_mxfp8 or f"{name}_outer_scale_denominator" in tensors


def _format(settings: Any, where: str, default: str | None) -> Format:
    if not isinstance(settings, dict):
        raise BadCheckpoint(f"{where} must be an object, not {settings!r:.80}")
    if isinstance(inner := settings.get("quantization"), dict):  # ModelOpt's nested spelling
        settings = inner
    if "quant_algo" in settings:
        default = "modelopt"
    elif settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        default = "bitsandbytes"
    method = settings.get("quant_method") or settings.get("method") or default
    if method is None and settings.keys() - {"mode"} == {"bits", "group_size"}:
        raise Unsupported(f"{where} has quant_method=None, as MLX writes it: {MLX_REFUSAL}")
    if method == "auto-round":
        method, settings = _from_auto_round(settings, where)
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise Unsupported(
            f"{where} has quant_method={method!s:.80}, which is not supported; "
            f"use a checkpoint in 16 bits or in {', '.join(_METHODS)}, auto-round"
        )
    kind = _METHODS[method.lower()]
    if kind is Fp8 and settings.keys() & {"weight_scale_semantics", "weight_scale_method"}:
        kind = GptqModelFp8
    return parsed(kind, settings, f"{where} ({method})")


def _from_auto_round(settings: dict[str, Any], where: str) -> tuple[str, dict[str, Any]]:
    packing, data_type = str(settings.get("packing_format")), settings.get("data_type", "int")
    if packing not in _AUTO_ROUND or data_type != "int":
        raise Unsupported(
            f"{where} (auto-round) has packing_format={packing:.80} and data_type="
            f"{data_type!s:.80}; only integers packed as {', '.join(_AUTO_ROUND)} are supported"
        )
    method, layout = _AUTO_ROUND[packing]
    return method, settings | {"format": layout, "backend": None}
