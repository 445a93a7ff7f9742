"""From any readable checkpoint to safetensors under transformers' names."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from archzoo.checkpoint.source import Source
from archzoo.checkpoint.writer import new_folder, write_shards
from archzoo.device import parse_dtype
from archzoo.errors import ArchzooError
from archzoo.layers.module import held_dtype
from archzoo.loader.bindings import Alternatives, bind
from archzoo.loader.blueprint import Blueprint
from archzoo.loader.match import TIED, Match, drop_absent_head, is_spare, match
from archzoo.loader.names import unwrap
from archzoo.loader.params import ParamSlice
from archzoo.loader.tensors import open_tensors
from archzoo.quant.formats.detect import side_format
from archzoo.quant.matrix import Quantised
from archzoo.registry.reader import StoredTensor
from archzoo.tokenizer.files import PATTERNS, SETTINGS

_SIDE_FILES = (*PATTERNS, "*_config.json")
_PAPERS = ("README.md", "LICENSE*", "NOTICE*")


def convert(source: Source, folder: Path, plugin: str | None, dtype: str, shard_size: int) -> int:
    """Returns the number of tensors. Their bytes stay as they are unless a dtype is given."""
    cast = parse_dtype(dtype)
    source.options.setdefault("dequantize", True)
    with new_folder(folder, source.folder) as draft:
        plan = Blueprint.read(source, plugin)
        weight_map = plan.architecture._weight_map(plan.config)
        rules, config = bind(plan.module, weight_map), dict(plan.raw)
        with open_tensors(source, rules) as stored:
            found = plan.format or side_format(stored, source.json)
            held = stored if found is None else found.gather(stored)
            rules = drop_absent_head(plan.module, config, rules, stored)
            matches = match(rules, held, weight_map.ignore, plan.module.head.tied)
            if cast is not None:
                if found is not None:
                    raise ArchzooError("a quantised checkpoint is copied as it is; drop --dtype")
                config.pop("torch_dtype", None)
                config["dtype"] = str(cast).removeprefix("torch.")
            # A multimodal config's class expects its own prefixes.
            names = {} if plan.config.section in config else _names(matches)
            if plan.module.head.tied:
                stored = _tie(stored, matches, rules, names, config)
            kept = {
                _renamed(name, names): tensor
                for name, tensor in stored.items()
                if name in names or not is_spare(name, name, ())
            }
            exact = {t.name for b, t in matches if any(map(_stays_fp32, b.slots))}
            casts = {name: None if t.name in exact else cast for name, t in kept.items()}
            write_shards(draft, ((k, _copy(t, casts[k])) for k, t in kept.items()), shard_size)
            _copy_side_files(source, draft)
            (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
            _verify(Source(draft), kept, casts)
    return len(kept)


def _stays_fp32(slot: ParamSlice) -> bool:
    return held_dtype(slot.module, slot.attribute, torch.bfloat16) == torch.float32


def _names(matches: Sequence[Match]) -> dict[str, str]:
    """The new name of each weight, and of its module, which its scales follow."""
    names = {t.name.removesuffix(".weight"): b.name.removesuffix(".weight") for b, t in matches}
    return names | {tensor.name: binding.name for binding, tensor in matches}


def _renamed(name: str, names: Mapping[str, str]) -> str:
    stem = name
    while stem and stem not in names:
        stem = stem.rpartition(".")[0]
    return names[stem] + name.removeprefix(stem) if stem else unwrap(name)


def _tie(
    stored: dict[str, StoredTensor],
    matches: Sequence[Match],
    rules: Sequence[Alternatives],
    names: dict[str, str],
    config: dict[str, Any],
) -> dict[str, StoredTensor]:
    """Keep a tied pair once, as the embedding. Of one that differs, the config must say so."""
    embed, head = (next((t for b, t in matches if b.slots[0].name == s), None) for s in TIED)
    if head is None:
        return stored
    if embed is None:
        if names and not isinstance(head, Quantised):
            bindings = (binding for ways in rules for binding in ways[0])
            names[head.name] = next(b.name for b in bindings if b.slots[0].name == TIED[0])
    elif isinstance(head, Quantised) or not torch.equal(embed.read(), head.read()):
        config["tie_word_embeddings"] = False
    else:
        return {name: tensor for name, tensor in stored.items() if name != head.name}
    return stored


def _copy(tensor: StoredTensor, cast: torch.dtype | None) -> Tensor:
    values = tensor.read()
    dtype = cast if cast is not None and tensor.dtype is not None else values.dtype
    copy = values.to(dtype, memory_format=torch.contiguous_format, copy=True)
    if dtype != values.dtype and (copy.isinf() & values.isfinite()).any():
        raise ArchzooError(f"{tensor.name} has values too large for {dtype}; use bfloat16")
    return copy.contiguous()


def _copy_side_files(source: Source, folder: Path) -> None:
    has_code = any("auto_map" in (source.json(name) or ()) for name in ("config.json", SETTINGS[0]))
    for name in source.matching([*_SIDE_FILES, *_PAPERS, *["*.py"] * has_code]):
        if name == "adapter_config.json":
            continue
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith((".json", ".jinja", "merges.txt")):
            (folder / name).write_bytes((source.text(name) or "").encode())
        else:
            shutil.copyfile(source.find_all([name])[0], folder / name)


def _verify(
    written: Source, kept: Mapping[str, StoredTensor], casts: Mapping[str, torch.dtype | None]
) -> None:
    """Read both sides afresh, and compare every byte."""

    def content(tensor: Tensor) -> Tensor:
        return tensor.flatten().view(torch.uint8)

    with open_tensors(written) as tensors:
        for name, original in kept.items():
            copy, cast = tensors.get(name), casts[name]
            same = copy is not None and copy.shape == original.shape
            if not (
                same and torch.equal(content(tensors[name].read()), content(_copy(original, cast)))
            ):
                raise ArchzooError(f"{name} did not read back as it was written; check the disk")
