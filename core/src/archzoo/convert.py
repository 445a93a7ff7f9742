"""From any readable checkpoint to safetensors under transformers' names."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors.torch import save_file
from torch import Tensor

from archzoo.api.lora import holds_adapter, holds_model, locate_base, other_base
from archzoo.checkpoint.discovery import inner_path
from archzoo.checkpoint.source import Source
from archzoo.checkpoint.writer import new_folder, write_shards
from archzoo.device import parse_dtype
from archzoo.errors import ArchzooError, BadCheckpoint, BadRequest, describe
from archzoo.layers.module import held_dtype
from archzoo.loader.bindings import Alternatives, bind
from archzoo.loader.blueprint import Blueprint
from archzoo.loader.fill import keep_fp32_routers
from archzoo.loader.match import TIED, Match, drop_absent_head, is_spare, match
from archzoo.loader.names import unwrap
from archzoo.loader.params import ParamSlice
from archzoo.loader.tensors import open_tensors
from archzoo.lora.config import CONFIG as ADAPTER_CONFIG
from archzoo.lora.peft import stored_tensors
from archzoo.quant.formats.detect import side_format
from archzoo.quant.matrix import Quantised
from archzoo.registry.reader import StoredTensor
from archzoo.tokenizer.files import PATTERNS, SETTINGS

_MODULES = "modules.json"
_SIDE_FILES = (*PATTERNS, "*_config.json", _MODULES, "config_sentence_transformers.json")
_PAPERS = ("README.md", "LICENSE*", "NOTICE*")


class _Module(BaseModel):
    path: str = ""


_MODULE_LIST = TypeAdapter(list[_Module])


def convert(source: Source, folder: Path, plugin: str | None, dtype: str, shard_size: int) -> int:
    """Write a folder that loads as the source does. Returns the number of tensors.

    Their bytes stay as they are unless a dtype is given.
    """
    cast, count = parse_dtype(dtype), 0
    source.options.setdefault("dequantize", True)
    with new_folder(folder, source.folder) as staging:
        has_adapter = holds_adapter(source)
        has_model = not has_adapter or holds_model(source)
        if has_model:
            count += _write_model(source, staging, plugin, cast, shard_size)
        if has_adapter:
            count += _write_adapter(source, staging, cast, has_model)
        for name in _side_files(source):
            _copy_file(source, name, staging)
    return count


def _write_model(
    source: Source, folder: Path, plugin: str | None, cast: torch.dtype | None, shard_size: int
) -> int:
    plan = Blueprint.read(source, plugin)
    weight_map = plan.architecture._weight_map(plan.config)
    rules, config = bind(plan.module, weight_map), dict(plan.raw)
    with open_tensors(source, rules) as stored:
        found = plan.format or side_format(stored, source.json)
        gathered = stored if found is None else found.gather(stored)
        rules = drop_absent_head(plan.module, config, rules, stored, source.matching(["*.json"]))
        matches = match(rules, gathered, weight_map.ignore, plan.module.head.tied)
        if cast is not None:
            if found is not None:
                raise BadRequest("a quantised checkpoint is copied as it is; drop --dtype")
            config.pop("torch_dtype", None)
            config["dtype"] = str(cast).removeprefix("torch.")
        # A multimodal config's class expects its own prefixes, and a backbone is known by its own.
        own_names = plan.config._wrapper or plan.config.section in config or plan.module._headless
        names = {} if own_names else _names(matches)
        if plan.module.head.tied:
            stored = _tie(stored, matches, rules, names, config)
        kept = {
            _renamed(name, names): tensor
            for name, tensor in stored.items()
            if name in names or not is_spare(name, name, ())
        }
        keep_fp32_routers(matches)
        exact = {t.name for b, t in matches if any(map(_stays_fp32, b.slots))}
        casts = {name: None if t.name in exact else cast for name, t in kept.items()}
        write_shards(folder, ((k, _copy(t, casts[k])) for k, t in kept.items()), shard_size)
        _write_json(folder / "config.json", config)
        with open_tensors(Source(folder)) as written:
            _verify(written, kept, casts)
    return len(kept)


def _write_adapter(
    source: Source, folder: Path, cast: torch.dtype | None, beside_model: bool
) -> int:
    """It stays an adapter, since a merge would round it into the weights."""
    config = dict(source.json(ADAPTER_CONFIG) or {})
    if isinstance(base := config.get("base_model_name_or_path"), str) and base:
        is_source = beside_model and other_base(source) is None
        config["base_model_name_or_path"] = None if is_source else locate_base(source, base)
    _write_json(folder / ADAPTER_CONFIG, config)
    kept = {tensor.name: tensor for tensor in stored_tensors(source)}
    tensors = {name: _copy(tensor, cast) for name, tensor in kept.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    written = {tensor.name: tensor for tensor in stored_tensors(Source(folder))}
    _verify(written, kept, dict.fromkeys(kept, cast))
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
        raise BadRequest(f"{tensor.name} has values too large for {dtype}; use bfloat16")
    return copy.contiguous()


def _side_files(source: Source) -> list[str]:
    """All but the weights and their configs that the tokenizer, a loader or a reader needs."""
    has_code = any("auto_map" in (source.json(name) or ()) for name in ("config.json", SETTINGS[0]))
    patterns = [*_SIDE_FILES, *_PAPERS, *["*.py"] * has_code]
    patterns += [f"{folder}/*" for folder in _module_folders(source)]
    return [name for name in source.matching(patterns) if name != ADAPTER_CONFIG]


def _module_folders(source: Source) -> Iterator[str]:
    """The subfolders of a sentence-transformers model's pooling and dense layers."""
    try:
        modules = _MODULE_LIST.validate_json(source.text(_MODULES) or "[]")
    except ValidationError as error:
        raise BadCheckpoint(f"{_MODULES} of {source.name}: {describe(error)}") from None
    for module in modules:
        if (folder := inner_path(module.path, _MODULES)) != ".":
            yield folder
            for route in (source.json(f"{folder}/router_config.json") or {}).get("types", ()):
                yield inner_path(f"{folder}/{route}", _MODULES)


def _copy_file(source: Source, name: str, folder: Path) -> None:
    """Text is written as plain UTF-8."""
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith((".json", ".jinja", "merges.txt")):
        (folder / name).write_bytes((source.text(name) or "").encode())
    else:
        shutil.copyfile(source.find_all([name])[0], folder / name)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _verify(
    written: Mapping[str, StoredTensor],
    kept: Mapping[str, StoredTensor],
    casts: Mapping[str, torch.dtype | None],
) -> None:
    """Read both sides afresh, and compare every byte."""

    def content(tensor: Tensor) -> Tensor:
        return tensor.flatten().view(torch.uint8)

    for name, original in kept.items():
        copy = written.get(name)
        if (
            copy is None
            or copy.shape != original.shape
            or not torch.equal(content(copy.read()), content(_copy(original, casts[name])))
        ):
            raise ArchzooError(f"{name} did not read back as it was written; check the disk")
