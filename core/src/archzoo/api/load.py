"""From a source to a running model."""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from archzoo.api.draft import DraftLoader, MtpLoader
from archzoo.api.lora import model_and_adapter
from archzoo.api.model import Model
from archzoo.api.parallel import Parallelism
from archzoo.api.sentence_transformers import Embedder
from archzoo.checkpoint.source import Source
from archzoo.device import parse_device, parse_dtype
from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.build import build_engine
from archzoo.engine.kv_cache.layout import use_fp8
from archzoo.engine.options import NO_LIMIT, EngineOptions
from archzoo.errors import BadRequest, Unsupported
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.kernels.select import select_backend
from archzoo.kernels.specs import Packed
from archzoo.layers.module import own_weights
from archzoo.loader.blueprint import Blueprint
from archzoo.quant.kv_scales import file_scales, wants_fp8
from archzoo.quant.quantiser import parse_quantize
from archzoo.registry.architecture import Architecture
from archzoo.tokenizer.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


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
    draft: str | os.PathLike[str] | None = None,
    draft_tokens: int = 3,
    backend: str = "auto",
    quantize: str | None = None,
    activation_dtype: str = "auto",
    kv_cache_dtype: str | torch.dtype = "auto",
    kv_cache_scales: str | os.PathLike[str] | None = None,
    cache_tokens: int | None = None,
    cache_fraction: float = 0.5,
    max_batch_tokens: int | None = None,
    max_sequences: int = MAX_SEQUENCES,
    max_length: int | None = None,
    deterministic: bool = False,
    random_weights: bool = False,
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
) -> Model:
    """Load a checkpoint from a folder, a weights file or a hub id.

    device: "auto" takes a GPU if there is one.
    dtype: "auto" is the checkpoint's on a GPU and float32 on a CPU.
    trust_remote_code: lets a checkpoint's own tokenizer code run. Its model code never does.
    reader_options: for the plugin that reads the files, such as a key.
    plugin: settles a dispute between plugins, by name; or the `Architecture` to use outright.
    adapter: a PEFT LoRA adapter. An adapter given as `source` finds its own base.
    draft: for speculative decoding. "ngram" looks proposals up in the request's own text, and
        "mtp" runs the checkpoint's multi-token prediction layer. Anything else names a smaller
        model with the same tokenizer, or a draft checkpoint.
    draft_tokens: the most tokens that the draft proposes in a round.
    backend: "triton" (the default on a GPU), "flashinfer" or "torch".
    quantize: "fp8", "int8", "int4", "mxfp4" or "nvfp4", to quantise a 16-bit model as it loads.
    activation_dtype: "fp8" quantises the inputs of FP8 weights too, which is faster in a batch.
    kv_cache_dtype: "fp8" halves the KV cache; "auto" is the model's dtype.
    kv_cache_scales: a JSON file of scales for an FP8 cache, in place of the checkpoint's.
    cache_tokens: the size of the KV cache, in tokens.
    cache_fraction: without cache_tokens, the share of the GPU's free memory that the cache takes.
    max_batch_tokens: the most tokens in one step; longer prompts are cut into chunks.
    max_sequences: the most sequences that run at once.
    max_length: the longest sequence; by default the checkpoint's.
    deterministic: a request's logits and seeded samples do not depend on what runs beside it.
    random_weights: read only the config and the tokenizer, for benchmarks. They are packed if the
        config states MXFP4, ModelOpt's NVFP4 or block-wise FP8.
    tensor_parallel: under torchrun, the number of ranks that share each layer.
    pipeline_parallel: under torchrun, the number of stages, each with some of the blocks.
    """
    started, parallelism = time.perf_counter(), Parallelism(tensor_parallel, pipeline_parallel)
    with parallelism.joined(), torch.inference_mode(False):
        coordinator = parallelism.coordinator
        with coordinator.call("load"):
            quantiser, fp8_cache = parse_quantize(quantize), wants_fp8(kv_cache_dtype)
            if kv_cache_scales is not None and not fp8_cache:
                raise BadRequest("kv_cache_scales needs kv_cache_dtype='fp8'")
            device = parse_device(device, parallelism.local_rank)
            kernels = select_backend(backend, device, deterministic)
            options = EngineOptions(
                device=device,
                dtype=parse_dtype(dtype) or (torch.float32 if device.type == "cpu" else None),
                backend=kernels.name,
                deterministic=deterministic,
                quantize=quantize,
                activation_dtype=activation_dtype,
                kv_cache_dtype="fp8" if fp8_cache else "auto",
                random_weights=random_weights,
                max_length=NO_LIMIT if max_length is None else max_length,
                max_batch_tokens=max_batch_tokens,
                max_sequences=max_sequences,
                cache_tokens=cache_tokens,
                cache_fraction=cache_fraction,
                draft_tokens=draft_tokens,
                tensor_parallel=tensor_parallel,
                pipeline_parallel=pipeline_parallel,
            )
            files = Source(
                source, revision=revision, subfolder=subfolder, token=token, options=reader_options
            )
            files, lora = model_and_adapter(files, adapter)
            blueprint = Blueprint.read(files, plugin)
            module, config, scales = blueprint.module, blueprint.config, None
            options = replace(options, max_length=_max_length(blueprint, max_length))
            text = Tokenizer(files, blueprint.raw, trust_remote_code)
            embedder = Embedder.of(files, module.embed._hidden, device)
            if draft is not None and pipeline_parallel > 1:
                raise Unsupported(
                    "draft= does not work with pipeline_parallel; use tensor_parallel"
                )
            draft_loader: DraftLoader | MtpLoader | None = None
            if draft == "mtp":
                draft_loader = MtpLoader(files, blueprint, options)
            elif draft is not None and draft != "ngram":
                draft_loader = DraftLoader(files.beside(draft), module, text, options)
            parallelism.check(module)
            if kv_cache_scales is not None:
                scales = file_scales(kv_cache_scales, config.model_type, len(module.blocks))
            coordinator.agree(
                "load",
                config=blueprint.raw,
                adapter=lora is not None,
                draft=draft_loader.raw if isinstance(draft_loader, DraftLoader) else draft,
                **options.shared_by_ranks(),
            )
            parallelism.shard(module, device, quantiser, blueprint.format is not None)
        stored = blueprint.fill(
            files,
            device,
            options.dtype,
            kernels,
            random_weights,
            quantiser=quantiser,
            read_scales=fp8_cache and not scales,
            ranks=coordinator,
        )
        if lora is not None and lora.labels and module._classifier is None:
            blueprint.add_classifier(lora.labels).await_adapter(device, module._dtype)
        if activation_dtype == "fp8":
            with coordinator.call("load"):
                _use_fp8_activations(module, kernels, coordinator)
        if fp8_cache:
            use_fp8(module, scales or stored)
        loaded = None if draft_loader is None else draft_loader.load(kernels, coordinator)
        engine = build_engine(
            options, module, kernels, coordinator, "ngram" if draft == "ngram" else loaded
        )
        model = Model(blueprint.architecture, config, engine, text, embedder)
        if lora is not None:
            with coordinator.call("load"):
                model._adapt(lora)
    _log.info("loaded %s as %r in %.1f s", files.name, model, time.perf_counter() - started)
    return model


def _use_fp8_activations(module: nn.Module, kernels: Backend, coordinator: Coordinator) -> None:
    """Under PP, it is enough that some stage has FP8 weights."""
    weights = (weight for layer in module.modules() for weight in own_weights(layer).values())
    found = any(isinstance(weight, Packed) and weight.kind == "fp8" for weight in weights)
    if not any(coordinator.exchange("looking for FP8 weights", found)):
        raise BadRequest("activation_dtype='fp8' needs FP8 weights; pass quantize='fp8' too")
    kernels.fp8_activations = True


def _max_length(blueprint: Blueprint, given: int | None) -> int:
    limit = blueprint.max_positions or NO_LIMIT
    if given is not None and given > limit:
        raise BadRequest(f"max_length={given} is more than this model's {limit} positions")
    return given or min(blueprint.context_length, limit)
