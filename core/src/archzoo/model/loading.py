"""From a source to a running model."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from archzoo.checkpoint import loader
from archzoo.checkpoint.adapter_files import AdapterFiles
from archzoo.checkpoint.backbone import drop_absent_head
from archzoo.checkpoint.bindings import Ways, bind
from archzoo.checkpoint.matching import Match, match
from archzoo.checkpoint.source import Source
from archzoo.checkpoint.tensors import open_tensors
from archzoo.engine.cache import use_fp8
from archzoo.engine.engine import Engine
from archzoo.errors import ArchzooError, warn
from archzoo.kernels.selection import select_backend
from archzoo.layers.causal_lm import CausalLM
from archzoo.model.adapters import base_of, holds_adapter
from archzoo.model.model import Model
from archzoo.model.text import Text
from archzoo.quant.cache_scales import file_scales, stored_scales, wants_fp8
from archzoo.quant.format import Format
from archzoo.quant.matrix import Quantised
from archzoo.quant.methods import side_format, stated_format
from archzoo.quant.quantiser import parse_quantize
from archzoo.quant.stored import Held
from archzoo.registry.architecture import Architecture
from archzoo.registry.config import Config
from archzoo.registry.plugins import architectures

_DTYPES = {
    torch.float32: ("float32", "fp32", "float"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "half"),
}


@dataclass(frozen=True)
class Blueprint:
    """All that follows from config.json: a model with no memory yet."""

    raw: dict[str, Any]
    architecture: Architecture
    config: Config
    module: CausalLM
    format: Format | None = None
    """How the config says that the weights are quantised."""

    @classmethod
    def read(cls, source: Source, plugin: str | Architecture | None) -> "Blueprint":
        raw = source.config()
        chosen = (
            plugin if isinstance(plugin, Architecture) else architectures()._choose(raw, plugin)
        )
        config = chosen.config._parse(raw)
        stated = stated_format(raw, config.section)
        return cls(raw, chosen, config, chosen._build(config).eval(), stated)

    @contextmanager
    def tensors(self, source: Source, rules: list[Ways]) -> Iterator[Mapping[str, Held]]:
        """The stored tensors, with those of each quantised weight as one."""
        with open_tensors(source, rules) as tensors:
            found = self.format or side_format(tensors, source.json)
            yield tensors if found is None else found.gather(tensors)

    @property
    def stated_dtype(self) -> torch.dtype | None:
        return _known_dtype(self.raw.get("dtype") or self.raw.get("torch_dtype"))


def load(
    source: str | os.PathLike[str],
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
    reader_options: Mapping[str, Any] | None = None,
    plugin: str | Architecture | None = None,
    adapter: str | os.PathLike[str] | None = None,
    backend: str = "auto",
    quantize: str | None = None,
    kv_cache_dtype: str | torch.dtype = "auto",
    kv_cache_scales: str | os.PathLike[str] | None = None,
    cache_tokens: int | None = None,
    max_batch_tokens: int | None = None,
    max_length: int | None = None,
    deterministic: bool = False,
    random_weights: bool = False,
) -> Model:
    """Load a checkpoint from a folder, a weights file or a hub id.

    device: "auto" takes a CUDA card if there is one.
    dtype: "auto" is the checkpoint's on a GPU and float32 on a CPU.
    trust_remote_code: lets a checkpoint's own tokenizer code run. Its model code never does.
    reader_options: for the plugin that reads the files, such as a key.
    plugin: settles a dispute between plugins, by name; or the `Architecture` to use outright.
    adapter: a PEFT LoRA adapter. An adapter given as `source` finds its own base.
    backend: "triton" (the default on a GPU), "flashinfer" or "torch".
    quantize: "fp8", "int8" or "int4", to quantise a 16-bit checkpoint as it loads.
    kv_cache_dtype: "fp8" halves the cache; "auto" is the model's dtype.
    kv_cache_scales: a JSON file of scales for an FP8 cache, in place of the checkpoint's.
    cache_tokens: the size of the key-value cache; by default half of the card's free memory.
    max_batch_tokens: the most tokens in one step; longer prompts are cut into chunks.
    max_length: the longest sequence; by default the checkpoint's.
    deterministic: a request's logits and seeded samples do not depend on what runs beside it.
    random_weights: read only the config and the tokenizer, for benchmarks.
    """
    sizes = {
        "cache_tokens": cache_tokens,
        "max_batch_tokens": max_batch_tokens,
        "max_length": max_length,
    }
    for name, size in sizes.items():
        if size is not None and (type(size) is not int or size < 1):
            raise ArchzooError(f"{name} must be a positive integer, not {size!r}")
    quantiser, fp8_cache = parse_quantize(quantize), wants_fp8(kv_cache_dtype)
    if kv_cache_scales is not None and not fp8_cache:
        raise ArchzooError("kv_cache_scales needs kv_cache_dtype='fp8'")
    place = parse_device(device)
    wanted = parse_dtype(dtype) or (torch.float32 if place.type == "cpu" else None)
    kernels = select_backend(backend, place, deterministic)
    files = Source(
        source, revision=revision, subfolder=subfolder, token=token, options=reader_options
    )
    lora = None if adapter is None else AdapterFiles(files.beside(adapter))
    if holds_adapter(files):
        lora, files = lora or AdapterFiles(files), base_of(files)
    blueprint = Blueprint.read(files, plugin)
    module, wanted = blueprint.module, wanted or blueprint.stated_dtype
    max_length = _max_length(blueprint, max_length)
    text = Text(files, blueprint.raw, trust_remote_code)
    weight_map = blueprint.architecture._weight_map(blueprint.config)
    rules, scales = bind(module, weight_map), None
    if kv_cache_scales is not None:
        scales = file_scales(kv_cache_scales, blueprint.config.model_type, len(module.blocks))
    with torch.inference_mode(False):
        if random_weights:
            if blueprint.format is not None and quantiser is None:
                warn("random weights are not quantised as the config says; pass quantize")
            wanted = wanted or torch.bfloat16
            loader.randomize(module, place, wanted, kernels.transposes(place, wanted), quantiser)
        else:
            with blueprint.tensors(files, rules) as tensors:
                if fp8_cache:
                    scales = scales or stored_scales(tensors)
                rules = drop_absent_head(module, blueprint.raw, rules, tensors)
                matches = match(rules, tensors, weight_map.ignore, module.head.tied)
                wanted = wanted or _stored_dtype(matches)
                transposed = kernels.transposes(place, wanted)
                loader.load_weights(module, matches, place, wanted, transposed, quantiser)
        if fp8_cache:
            use_fp8(module, scales or {})
        engine = Engine(
            module,
            kernels,
            max_length=max_length,
            cache_tokens=cache_tokens,
            max_batch_tokens=max_batch_tokens,
        )
    model = Model(blueprint.architecture, blueprint.config, module, engine, text, max_length)
    if lora is not None:
        model._adapt(lora)
    return model


def parse_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError):
        place = None
    if place is None or place.type not in ("cpu", "cuda"):
        raise ArchzooError(f"device={device!r} is not supported; use auto, cpu, cuda or cuda:N")
    if place.type == "cpu":
        return torch.device("cpu")
    if (place.index or 0) >= torch.cuda.device_count():
        raise ArchzooError(
            f"device={device!r}: torch sees {torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", torch.cuda.current_device() if place.index is None else place.index)


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None for "auto"."""
    known = _known_dtype(dtype)
    if known is None and dtype != "auto":
        raise ArchzooError(
            f"dtype={dtype!r} is not supported; use auto, float32, bfloat16 or float16"
        )
    return known


def _known_dtype(dtype: object) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return next((known for known, names in _DTYPES.items() if name in names), None)


def _stored_dtype(matches: list[Match]) -> torch.dtype:
    """The dtype of most unquantised matrices, or if there are none, of the other tensors."""
    plain = [tensor for _, tensor in matches if not isinstance(tensor, Quantised)]
    counts = Counter(t.dtype for t in [t for t in plain if len(t.shape) > 1] or plain)
    return _known_dtype(max(counts, key=counts.__getitem__, default=None)) or torch.float32


def _max_length(blueprint: Blueprint, given: int | None) -> int:
    limits = [getattr(module, "max_positions", None) for module in blueprint.module.modules()]
    limit: int = min([limit for limit in limits if limit is not None], default=2**31 - 1)
    if given is not None and given > limit:
        raise ArchzooError(f"max_length={given} is more than this model's {limit} positions")
    return given or min(blueprint.config.max_position_embeddings, limit)
