"""From a source to a running model."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from archzoo.checkpoint import loader
from archzoo.checkpoint.bindings import bind
from archzoo.checkpoint.matching import Match, match
from archzoo.checkpoint.source import Source
from archzoo.checkpoint.tensors import open_tensors
from archzoo.engine.engine import Engine
from archzoo.errors import ArchzooError
from archzoo.kernels.selection import select_backend
from archzoo.layers.causal_lm import CausalLM
from archzoo.model.model import Model
from archzoo.model.text import Text
from archzoo.quant.quantiser import parse_quantize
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

    @classmethod
    def read(cls, source: Source, plugin: str | Architecture | None) -> "Blueprint":
        raw = source.config()
        chosen = (
            plugin if isinstance(plugin, Architecture) else architectures()._choose(raw, plugin)
        )
        config = chosen.config._parse(raw)
        return cls(raw, chosen, config, chosen._build(config).eval())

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
    backend: str = "auto",
    quantize: str | None = None,
    cache_tokens: int | None = None,
    max_batch_tokens: int | None = None,
    max_length: int | None = None,
    deterministic: bool = False,
    random_weights: bool = False,
) -> Model:
    """Load a checkpoint from a folder, a safetensors file or a hub id.

    device: "auto" takes a CUDA card if there is one.
    dtype: "auto" is the checkpoint's on a GPU and float32 on a CPU.
    trust_remote_code: lets a checkpoint's own tokenizer code run. Its model code never does.
    reader_options: for the plugin that reads the files, such as a key.
    plugin: settles a dispute between plugins, by name; or the `Architecture` to use outright.
    backend: "triton" (the default on a GPU), "flashinfer" or "torch".
    quantize: "fp8", "int8" or "int4", to quantise a 16-bit checkpoint as it loads.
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
    quantiser = parse_quantize(quantize)
    place = parse_device(device)
    wanted = parse_dtype(dtype) or (torch.float32 if place.type == "cpu" else None)
    kernels = select_backend(backend, place, deterministic)
    files = Source(
        source, revision=revision, subfolder=subfolder, token=token, options=reader_options
    )
    blueprint = Blueprint.read(files, plugin)
    module, wanted = blueprint.module, wanted or blueprint.stated_dtype
    max_length = _max_length(blueprint, max_length)
    text = Text(files, blueprint.raw, trust_remote_code)
    weight_map = blueprint.architecture._weight_map(blueprint.config)
    rules = bind(module, weight_map)
    with torch.inference_mode(False):
        if random_weights:
            wanted = wanted or torch.bfloat16
            loader.randomize(module, place, wanted, kernels.transposes(place, wanted), quantiser)
        else:
            with open_tensors(files) as tensors:
                matches = match(rules, tensors, weight_map.ignore, module.head.tied)
                wanted = wanted or _stored_dtype(matches)
                transposed = kernels.transposes(place, wanted)
                loader.load_weights(module, matches, place, wanted, transposed, quantiser)
        engine = Engine(
            module,
            kernels,
            max_length=max_length,
            cache_tokens=cache_tokens,
            max_batch_tokens=max_batch_tokens,
        )
    return Model(blueprint.architecture, blueprint.config, module, engine, text, max_length)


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
    """The dtype of most matrices."""
    counts = Counter(tensor.dtype for _, tensor in matches if len(tensor.shape) > 1)
    return _known_dtype(counts.most_common(1)[0][0]) or torch.float32


def _max_length(blueprint: Blueprint, given: int | None) -> int:
    limits = [getattr(module, "max_positions", None) for module in blueprint.module.modules()]
    limit: int = min([limit for limit in limits if limit is not None], default=2**31 - 1)
    if given is not None and given > limit:
        raise ArchzooError(f"max_length={given} is more than this model's {limit} positions")
    return given or min(blueprint.config.max_position_embeddings, limit)
