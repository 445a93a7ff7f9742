"""Opening a SentencePiece, tiktoken or BPE vocabulary, also with a checkpoint's own code."""

import inspect
import json
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from archzoo.errors import Unsupported
from archzoo.tokenizer.files import CONFIG, TokenizerFiles, staged


def open_slow(files: TokenizerFiles, config: Mapping[str, Any], trust_remote_code: bool) -> Any:
    """A transformers tokenizer, or an error that says what to install or pass."""
    code = own_code(files, config)
    steps = []
    if packages := _missing_packages(files, converted=code is None):
        steps.append(f"run `pip install {' '.join(packages)}`")
    # transformers may substitute one of its own classes for the code, which gives other ids.
    if code is not None and not trust_remote_code:
        steps.append(
            f"allow the checkpoint's own code ({code}) with trust_remote_code=True "
            "(--trust-remote-code on the command line)"
        )
    if steps:
        raise Unsupported(f"to read its tokenizer, {' and '.join(steps)}")

    from transformers import AutoTokenizer
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if code is None:
        names = {key: config[key] for key in config.keys() & {"model_type", "tokenizer_class"}}
        with staged(files.staged_files() | {"config.json": json.dumps(names).encode()}) as folder:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    source = files.source
    source.fetch(["*.py"])
    own = get_class_from_dynamic_module(code, source.folder)
    tokenizer = _for_transformers_5(own).from_pretrained(source.folder)
    tokenizer(["a"])  # code written for transformers 4 may fail only when it is used
    return tokenizer


def own_code(files: TokenizerFiles, config: Mapping[str, Any]) -> str | None:
    """The `module.Class` that an `auto_map` names; of a slow and a fast one, the slow."""
    for settings in files.json(CONFIG), config:
        named = settings.get("auto_map")
        named = named.get("AutoTokenizer") if isinstance(named, Mapping) else named
        for name in named if isinstance(named, list) else [named]:
            if isinstance(name, str):
                return name
    return None


def _missing_packages(files: TokenizerFiles, converted: bool) -> list[str]:
    needed = {}
    for name in files.vocabulary:
        if not name.endswith((".model", ".tiktoken")):
            continue
        if not _is_sentencepiece(files.read(name)):
            needed["tiktoken"] = "tiktoken"
            continue
        needed["sentencepiece"] = "sentencepiece"
        if converted:
            needed["protobuf"] = "google.protobuf"
    return [package for package, module in needed.items() if not _is_installed(module)]


def _is_sentencepiece(content: bytes) -> bool:
    """Both formats use `.model`. tiktoken's is text; this one opens with a protobuf field's tag."""
    return content.startswith(b"\x0a")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _for_transformers_5(own: Any) -> Any:
    """A subclass with the two fixes that most code written for transformers 4 needs."""

    class Patched(own):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # The base class reads the vocabulary, which old code loads only after calling it.
            path = kwargs.get("vocab_file")
            if path and not hasattr(own, "sp_model") and _is_sentencepiece(Path(path).read_bytes()):
                self.sp_model = import_module("sentencepiece").SentencePieceProcessor(str(path))
            super().__init__(*args, **kwargs)

        def _pad(self, *args: Any, **kwargs: Any) -> Any:
            if "padding_side" not in inspect.signature(own._pad).parameters:
                kwargs.pop("padding_side", None)
            return super()._pad(*args, **kwargs)

    Patched.__name__ = own.__name__
    return Patched
