"""The scales of an FP8 KV cache, from a checkpoint's tensors or from a file."""

import json
import os
import re
from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, Field, NonNegativeInt

from archzoo.errors import BadCheckpoint, BadRequest
from archzoo.quant.stored import FLOATS, LazyTensor, checked, parsed

Scales = dict[int, tuple[float, float]]
"""For each block that has them, the scales of its keys and of its values."""

_ATTENTION = r"\.(?:self_attn|self_attention|attention|attn|mixer)\.(?:\w+\.)?"
_SCALE = re.compile(
    rf"(?:^|\.)(\d{{1,9}})(?:\.\w+)?{_ATTENTION}(k|v|kv|q|prob)"
    r"(?:(_zero_point)|_scale|_proj\.output_scale|_output_scale|_cache\.scale"
    r"|_fake_quantizer\.qscale_act)$"
)
_NAMES = "fp8", "fp8_e4m3", "float8_e4m3fn"
_LIMITS = torch.finfo(torch.float32)


class _Cache(BaseModel):
    dtype: Literal["float8_e4m3fn"]
    scaling_factor: dict[
        NonNegativeInt,
        dict[NonNegativeInt, Annotated[float, Field(gt=_LIMITS.tiny, lt=_LIMITS.max)]],
    ] = Field(min_length=1)


class _ScaleFile(BaseModel):
    model_type: str | None = None
    kv_cache: _Cache


def wants_fp8(kv_cache_dtype: str | torch.dtype) -> bool:
    name = str(kv_cache_dtype).removeprefix("torch.")
    if name != "auto" and name not in _NAMES:
        raise BadRequest(f"kv_cache_dtype={kv_cache_dtype!r} is not supported; use auto or fp8")
    return name != "auto"


def is_cache_scale(name: str) -> bool:
    """Also true of the scales of queries and of probabilities, which stay unquantised."""
    return _SCALE.search(name) is not None


def stored_scales(tensors: Mapping[str, LazyTensor]) -> Scales:
    """Of scales for each head, the largest stands for all. One of a pair stands for both."""
    found: dict[int, dict[str, float]] = {}
    for name, tensor in tensors.items():
        if (match := _SCALE.search(name)) and not match[3] and match[2] in ("k", "v", "kv"):
            values = checked(tensor, *FLOATS).read().float()
            if not values.numel() or not 0 < values.min() <= values.max() < inf:
                raise BadCheckpoint(f"{name} must be positive and finite to scale the KV cache")
            found.setdefault(int(match[1]), {})[match[2]] = values.max().item()
    return {
        block: (own.get("k", max(own.values())), own.get("v", max(own.values())))
        for block, own in found.items()
    }


def file_scales(path: str | os.PathLike[str], model_type: str | None, blocks: int) -> Scales:
    """One factor for each rank and block. TP shards the heads, so the largest is taken."""
    try:
        raw = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise BadRequest(f"kv_cache_scales={path!r} is not a readable JSON file: {error}") from None
    file = parsed(_ScaleFile, raw, f"the scale file {path}")
    if file.model_type not in (None, model_type):
        raise BadCheckpoint(f"{path} has scales for {file.model_type}, not for {model_type}")
    ranks = file.kv_cache.scaling_factor
    for rank, factors in ranks.items():
        if factors.keys() != set(range(blocks)):
            raise BadCheckpoint(f"{path}: rank {rank} needs a scale for layers 0 to {blocks - 1}")
    largest = [max(factors[block] for factors in ranks.values()) for block in range(blocks)]
    return {block: (scale, scale) for block, scale in enumerate(largest)}
