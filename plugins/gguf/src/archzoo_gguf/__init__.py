"""Reads GGUF files of the Llama, Qwen and Gemma families, with their config and tokenizer."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from archzoo import Reader, StoredTensor, hookimpl

# The gguf package is imported only once a GGUF file is opened.


def _tensors(path: Path, options: Mapping[str, Any]) -> Iterable[StoredTensor]:
    from archzoo_gguf import container, weights

    return weights.stored_tensors(container.read(path), path, _packed(options))


def _files(path: Path, options: Mapping[str, Any]) -> dict[str, str]:
    from archzoo_gguf import container, families, generation, pooling, tokenizer, weights

    model = container.read(path)
    config = families.config(model) | weights.config(model, _packed(options))
    return {
        "config.json": json.dumps(config, indent=2),
        "generation_config.json": json.dumps(generation.config(model.metadata), indent=2),
        **pooling.files(model),
        **tokenizer.files(model.metadata),
        **tokenizer.chat_templates(model.metadata),
    }


def _packed(options: Mapping[str, Any]) -> bool:
    return not options.get("dequantize")


@hookimpl
def archzoo_readers() -> list[Reader]:
    return [Reader(suffixes=[".gguf"], tensors=_tensors, files=_files)]
