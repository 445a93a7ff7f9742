"""A GGUF model's tensors, as transformers would store them.

Q8_0 and Q4_0 are integers with one scale for every 32, so they are presented as compressed-tensors,
which archzoo keeps packed. The `gguf` package dequantises the other types.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from numpy.typing import NDArray
from torch import Tensor

from archzoo import ArchzooWarning, BadCheckpoint, StoredTensor, Unsupported
from archzoo_gguf.container import Contents, Entry
from archzoo_gguf.families import ROPE_DIVISORS, Family, Keys, family_of

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PACKED = {"Q8_0": (8, "int-quantized"), "Q4_0": (4, "pack-quantized")}
_GROUP = 32
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")

Bytes = Callable[[], NDArray[np.uint8]]


def config(model: Contents, packed: bool) -> dict[str, Any]:
    """The keys of config.json that follow from the tensors' types."""
    family, kinds, groups = family_of(model), Counter[str](), dict[str, Any]()
    for name, entry in _unfused(model):
        kinds[entry.kind.name] += prod(entry.shape)
        if packed and _stays_packed(entry):
            bits, storage = _PACKED[entry.kind.name]
            scheme = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": _GROUP}
            new = {"targets": [], "weights": scheme, "format": storage}
            module = _renamed(name, family).removesuffix(".weight")
            target = "re:" + re.escape(module).replace(r"\{e\}", r"\d+") + "$"
            group = groups.setdefault(entry.kind.name, new)
            group["targets"].append(target if "{e}" in module else module)
    dtype = _FLOATS.get(kinds.most_common(1)[0][0], torch.bfloat16)
    found: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch.")}
    if groups:
        method = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
        found["quantization_config"] = method | {"config_groups": groups}
    return found


def stored_tensors(model: Contents, path: Path, packed: bool) -> Iterator[StoredTensor]:
    """Those that lie in `path`."""
    family, keys = family_of(model), Keys(model)
    if packed and path == next(iter(model.entries.values())).path:
        _warn_of_dequantising(model)
    for name, entry in _unfused(model):
        if entry.path != path or name == ROPE_DIVISORS:
            continue
        ours = _renamed(name, family)
        rotated = family.interleaved and re.search(r"\.attn_[qk]\.", name)
        if rotated and len(entry.shape) == 1:  # a bias: make each value a row
            entry = entry._replace(data=entry.data.reshape(entry.shape[0], -1))
        if rotated and (keys.head_dim % 2 or entry.shape[0] % keys.head_dim):
            raise BadCheckpoint(f"{path}: {name} does not hold heads of {keys.head_dim} rows")
        parts, shape = {ours: entry.data}, entry.shape
        if "{e}" in ours:
            parts = {ours.replace("{e}", str(e)): part for e, part in enumerate(entry.data)}
            shape = shape[1:]
        elif "_inp_shexp" in name:
            shape = (1, shape[-1])
        offset = family.norm_offset * name.endswith("norm.weight")
        for part, data in parts.items():
            raw: Bytes = partial(_by_halves, data, keys.head_dim) if rotated else data.view
            if packed and _stays_packed(entry):
                yield from _as_compressed(part, shape, entry.kind.name, raw)
            else:
                dtype = entry.kind.name if entry.kind.name in _FLOATS and not offset else "F32"
                yield StoredTensor(
                    part, shape, dtype, partial(_values, raw, entry.kind, shape, offset)
                )


def _unfused(model: Contents) -> Iterator[tuple[str, Entry]]:
    """The tensors, with fused QKV and the experts' fused gate and up projections split by rows."""
    keys = Keys(model)
    for name, entry in model.entries.items():
        if ".attn_qkv." in name:
            heads = keys("attention.head_count")
            kv = keys("attention.head_count_kv", heads) * keys.head_dim
            fused, axis, sizes = "qkv", 0, {"q": heads * keys.head_dim, "k": kv, "v": kv}
        elif ".ffn_gate_up_exps." in name and len(entry.shape) == 3:
            fused, axis, sizes = "gate_up", 1, dict.fromkeys(("gate", "up"), entry.shape[1] // 2)
        else:
            yield name, entry
            continue
        if entry.shape[axis] != (total := sum(sizes.values())):
            raise BadCheckpoint(f"{entry.path}: {name} has {entry.shape[axis]} rows, not {total}")
        rows, start = entry.data.reshape(*entry.shape[: axis + 1], -1), 0
        for part, size in sizes.items():
            data = rows[:, start : start + size] if axis else rows[start : start + size]
            shape = (*entry.shape[:axis], size, *entry.shape[axis + 1 :])
            yield name.replace(fused, part), entry._replace(shape=shape, data=data)
            start += size


def _renamed(name: str, family: Family) -> str:
    """An unknown name stays as it is, for the loader to report."""
    if found := _NAME.fullmatch(name):
        block, module, attribute = found.groups()
        if block is None and module in _OUTER:
            return f"{_OUTER[module]}.{attribute}"
        if block is not None and module in family.block:
            return f"model.layers.{block}.{family.block[module]}.{attribute}"
    return name


def _stays_packed(entry: Entry) -> bool:
    return entry.kind.name in _PACKED and len(entry.shape) > 1


def _warn_of_dequantising(model: Contents) -> None:
    entries = model.entries.values()
    grown = [e for e in entries if GGML_QUANT_SIZES[e.kind][0] > 1 and not _stays_packed(e)]
    if grown:
        kinds = ", ".join(sorted({entry.kind.name for entry in grown}))
        stored, count = sum(e.data.size for e in grown), sum(prod(e.shape) for e in grown)
        message = (
            f"no kernel reads {kinds}, so {_size(stored)} of this file are dequantised and take "
            f"{_size(2 * count)} in 16 bits or {_size(4 * count)} in float32; "
            f"{' and '.join(_PACKED)} stay packed"
        )
        warnings.warn(message, ArchzooWarning, stacklevel=2)


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def _by_halves(data: NDArray[np.uint8], head_dim: int) -> NDArray[np.uint8]:
    """Whole rows move, so this works on quantised bytes."""
    return data.reshape(-1, head_dim // 2, 2, data.shape[-1]).swapaxes(1, 2).reshape(data.shape)


def _values(raw: Bytes, kind: GGMLQuantizationType, shape: tuple[int, ...], offset: int) -> Tensor:
    if kind.name in _FLOATS:
        values = torch.from_numpy(raw().copy()).view(_FLOATS[kind.name])
    else:
        try:
            values = torch.from_numpy(dequantize(raw(), kind))
        except NotImplementedError:
            raise Unsupported(f"the gguf package cannot dequantise {kind.name}") from None
    return (values.float() - offset if offset else values).reshape(shape)


def _as_compressed(
    name: str, shape: tuple[int, ...], kind: str, raw: Bytes
) -> Iterator[StoredTensor]:
    rows, columns = prod(shape[:-1]), shape[-1]

    def field(start: int, stop: int | None) -> Tensor:
        """Each block is a scale of two bytes, then its codes."""
        return torch.from_numpy(raw().reshape(rows, columns // _GROUP, -1)[..., start:stop].copy())

    def nibbles() -> Tensor:
        """From value j beside value j + 16, to neighbours side by side."""
        even, odd = field(2, None).unflatten(-1, (-1, 2)).unbind(-1)
        halves = (even & 15) | (odd << 4), (even >> 4) | (odd & 240)
        return torch.cat(halves, -1).flatten(1).view(torch.int32)

    grid = rows, columns // _GROUP
    yield StoredTensor(
        f"{name}_scale", grid, "F16", lambda: field(0, 2).flatten(1).view(torch.half)
    )
    if kind == "Q8_0":
        yield StoredTensor(name, shape, "I8", lambda: field(2, None).view(torch.int8).view(shape))
    else:
        yield StoredTensor(f"{name}_packed", (rows, columns // 8), "I32", nibbles)
        yield StoredTensor(f"{name}_shape", (2,), "I64", lambda: torch.tensor([rows, columns]))
