"""From the options of the harness's `hf` model to those of `archzoo.load`."""

import inspect
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from archzoo.api.load import load
from archzoo.api.model import Model
from archzoo.checkpoint.source import Source
from archzoo.errors import BadRequest, Unsupported
from archzoo.tokenizer.tokenizer import Tokenizer

_NO_EFFECT = (
    *("batch_size", "max_batch_size", "logits_cache", "use_fast_tokenizer", "attn_implementation"),
    *("max_memory_per_gpu", "max_cpu_memory", "offload_folder", "low_cpu_mem_usage"),
)
"""They change how `hf` computes, and not what."""
_REMEDIES = {
    **dict.fromkeys(("parallelize", "tp_plan", "device_map"), "use tensor_parallel under torchrun"),
    **dict.fromkeys(("autogptq", "gptqmodel"), "a GPTQ checkpoint loads without it"),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), "use quantize, or a quantised checkpoint"),
    "delta": "add the delta to the weights, and save them",
    "mixed_precision_dtype": "use dtype",
    "softmax_dtype": "the softmax is always in float32",
}


def load_options(given: dict[str, Any]) -> dict[str, Any]:
    """Those that are for `load`. One that is neither for it nor without effect is refused."""
    options = {k: v for k, v in given.items() if k not in _NO_EFFECT and v not in (None, "")}
    if options.get("softmax_dtype") in ("float32", torch.float32):
        del options["softmax_dtype"]
    if options.get("backend") in ("default", "causal"):
        del options["backend"]
    for name, remedy in _REMEDIES.items():
        if options.pop(name, None):
            raise Unsupported(f"{name} is not supported; {remedy}")
    if unknown := options.keys() - {*inspect.signature(load).parameters, "peft", "gguf_file"}:
        raise BadRequest(f"{min(unknown)} is no option of archzoo.load or of the harness's model")
    return options


def load_model(source: str | os.PathLike[str], options: dict[str, Any]) -> tuple[Model, Tokenizer]:
    """The model and its tokenizer. With `peft`, as in `hf`, that stays the base model's."""
    options = dict(options)
    peft, file = options.pop("peft", None), options.pop("gguf_file", None)
    if peft and "adapter" in options:
        raise BadRequest("pass either peft or adapter, not both")
    if file:
        source = f"{os.fspath(source)}/{options.pop('subfolder', '')}/{file}".replace("//", "/")
    if "revision" in options:  # --model_args reads one of digits as a number
        options["revision"] = str(options["revision"])
    split = any(options.get(f"{kind}_parallel", 1) != 1 for kind in ("tensor", "pipeline"))
    if split and options.get("device") == "cuda:0":  # the harness's own default
        options["device"] = "cuda"
    model = load(source, **options)
    text = model._text
    if peft:
        model.set_adapter(peft)
    return model, text


def open_tokenizer(given: Any, own: Tokenizer, options: dict[str, Any]) -> Tokenizer:
    """`given` is a folder, a hub id or a transformers tokenizer."""
    trust = bool(options.get("trust_remote_code"))
    if isinstance(given, str | os.PathLike):
        return Tokenizer(own._source.beside(given), own._config, trust)
    if not hasattr(given, "save_pretrained"):
        raise BadRequest(f"tokenizer is a folder, a hub id or a tokenizer, not {given!r:.60}")
    with TemporaryDirectory() as folder:
        given.save_pretrained(folder)
        text = Tokenizer(Source(Path(folder)), own._config, trust)
    vars(text)["tokenizer"] = given
    return text
