"""Tokenizers that are not a tokenizer.json: SentencePiece, tiktoken, or a checkpoint's own code."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from archzoo.checkpoint.source import Source
from archzoo.errors import ArchzooError
from archzoo.tokenizer.files import SETTINGS, staged

FILES = ("*.model", "*.tiktoken", "vocab.*", "merges.txt")


def open_other(source: Source, config: Mapping[str, Any], trust_remote_code: bool) -> Any:
    """A transformers tokenizer, or an error that says what to install or pass."""
    code = _own_code(source.json("tokenizer_config.json") or {}) or _own_code(config)
    steps = []
    if packages := _missing_packages(source.folder, converted=code is None):
        steps.append(f"run `pip install {' '.join(packages)}`")
    # Left to itself, transformers may guess at a stand-in for the code, which gives other ids.
    if code is not None and not trust_remote_code:
        steps.append(
            f"allow the checkpoint's own code ({code}) with trust_remote_code=True "
            "(--trust-remote-code on the command line)"
        )
    if steps:
        raise ArchzooError(f"to read its tokenizer, {' and '.join(steps)}")

    from transformers import AutoTokenizer
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        if code is None:
            with staged(source, ["config.json", *FILES]) as folder:
                return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        source.fetch([*SETTINGS, "chat_template.jinja", "*.py"])
        own = get_class_from_dynamic_module(code, source.folder)
        tokenizer = _modernised(own).from_pretrained(source.folder)
        tokenizer(["a"])  # code written for transformers 4 may fail only when it is used
    except Exception as error:
        raise ArchzooError(f"its tokenizer failed: {' '.join(str(error).split())}") from error
    return tokenizer


def _own_code(settings: Mapping[str, Any]) -> str | None:
    """The `module.Class` that `auto_map` names; of a slow and a fast one, the slow."""
    named = settings.get("auto_map")
    named = named.get("AutoTokenizer") if isinstance(named, Mapping) else named
    classes = named if isinstance(named, list) else [named]
    return next((name for name in classes if isinstance(name, str)), None)


def _missing_packages(folder: Path, converted: bool) -> list[str]:
    needed = {}
    for path in (*folder.glob("*.model"), *folder.glob("*.tiktoken")):
        if not _is_sentencepiece(path):
            needed["tiktoken"] = "tiktoken"
            continue
        needed["sentencepiece"] = "sentencepiece"
        if converted:
            needed["protobuf"] = "google.protobuf"
    return [package for package, module in needed.items() if not _is_installed(module)]


def _is_sentencepiece(path: Path) -> bool:
    """Both formats go by `.model`. One is text; the other opens with a protobuf field's tag."""
    with path.open("rb") as file:
        return file.read(1) == b"\x0a"


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _modernised(own: Any) -> Any:
    """The class, with the two repairs that most code written for transformers 4 needs."""

    class Modernised(own):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # The base class reads the vocabulary, which old code loads only after calling it.
            path = kwargs.get("vocab_file")
            if path and not hasattr(own, "sp_model") and _is_sentencepiece(Path(path)):
                self.sp_model = import_module("sentencepiece").SentencePieceProcessor(str(path))
            super().__init__(*args, **kwargs)

        def _pad(self, *args: Any, **kwargs: Any) -> Any:
            if "padding_side" not in inspect.signature(own._pad).parameters:
                kwargs.pop("padding_side", None)
            return super()._pad(*args, **kwargs)

    Modernised.__name__ = own.__name__
    return Modernised
