"""Opening a tokenizer.json or a tekken.json.

AutoTokenizer rebuilds a tokenizer.json's normalizer and pre-tokenizer from the tokenizer's class,
which gives wrong ids where a checkpoint names the class of another family. So the file's pipeline
is kept here, and the class gives only its default special tokens and its handling of a leading
space (`legacy` and `add_prefix_space`).
"""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from tokenizers import pre_tokenizers

from archzoo.tokenizer.files import CONFIG, SETTINGS, TOKENIZER_JSON, TokenizerFiles, staged

_GENERIC_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_TEKKEN_SPECIALS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "pad_token": "<pad>",
    "unk_token": "<unk>",
}
_ROLES = {"bos_token", "eos_token", "pad_token", "unk_token"}
_PREPEND = {"type": "Prepend", "prepend": "▁"}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def open_tekken(files: TokenizerFiles) -> Any:
    """The format fixes the names of its special tokens, which a chat template needs.

    AutoTokenizer adds BOS where it can hand the file to mistral-common, and not otherwise.
    """
    bos = {"add_bos_token": True} if find_spec("mistral_common") else {}
    return _from_files(files.staged_files(_TEKKEN_SPECIALS | bos))


def open_tokenizer_json(files: TokenizerFiles, config: Mapping[str, Any]) -> Any:
    contents, settings = files.staged_files(), files.json(CONFIG)
    if settings.get("fix_mistral_regex"):  # transformers follows it only beside a config
        keys = config.keys() & {"model_type", "transformers_version"}
        contents["config.json"] = json.dumps({key: config[key] for key in keys}).encode()
    stated, prefix_space = {*settings, *files.json(SETTINGS[1])}, settings.get("add_prefix_space")
    # Most checkpoints leave nothing to the class, and importing AutoTokenizer is slow.
    complete = stated >= _ROLES and not prefix_space and b'"ByteLevel"' in contents[TOKENIZER_JSON]
    if complete or (prototype := _class_prototype(settings, config)) is None:
        return _from_files(contents)
    theirs = prototype.backend_tokenizer
    if isinstance(theirs.pre_tokenizer, pre_tokenizers.Metaspace):
        document = json.loads(contents[TOKENIZER_JSON])
        _follow_metaspace(document, json.loads(theirs.to_str()), bool(prefix_space))
        contents[TOKENIZER_JSON] = json.dumps(document).encode()
    tokenizer = _from_files(contents)
    if prefix_space:
        for ours, wanted in zip(_byte_levels(tokenizer), _byte_levels(prototype), strict=False):
            ours.add_prefix_space = wanted.add_prefix_space
    for role, token in prototype.special_tokens_map.items():
        # A default that the vocabulary lacks would get an id that the model has never seen.
        if role not in stated and tokenizer.backend_tokenizer.token_to_id(token) is not None:
            setattr(tokenizer, role, token)
            if token not in tokenizer.added_tokens_encoder:
                tokenizer.add_tokens([token], special_tokens=True)
    return tokenizer


def _from_files(contents: Mapping[str, bytes]) -> Any:
    from transformers import PreTrainedTokenizerFast

    with staged(contents) as folder:
        return PreTrainedTokenizerFast.from_pretrained(folder)


def _class_prototype(settings: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    """An instance, with no vocabulary, of the class that AutoTokenizer would choose.

    None if that is the generic class or the checkpoint's own code.
    """
    stated = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if "auto_map" in settings or stated in _GENERIC_CLASSES[1:]:
        return None
    from transformers import AutoTokenizer, PreTrainedConfig
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    bare: Any = PreTrainedConfig()  # the family's config class takes most of a second to import
    bare.model_type = str(config.get("model_type"))
    name = stated or TOKENIZER_MAPPING_NAMES.get(bare.model_type)
    if name in _GENERIC_CLASSES:
        return None
    kept = {key: settings[key] for key in settings.keys() & {"legacy", "add_prefix_space"}}
    with staged({CONFIG: json.dumps(kept | {"tokenizer_class": name}).encode()}) as folder:
        try:
            prototype = AutoTokenizer.from_pretrained(folder, config=bare, trust_remote_code=False)
        except Exception:  # the generic class, and any that cannot do without its vocabulary
            return None
    return prototype if prototype.is_fast else None


def _follow_metaspace(document: dict[str, Any], theirs: Mapping[str, Any], forced: bool) -> None:
    """Give a SentencePiece pipeline the class's rule for the space before a text.

    A file that adds no such space gets one only if `forced`: its model was trained without.
    """
    normalizer, old = document.get("normalizer"), document.get("pre_tokenizer")
    steps = [] if normalizer is None else normalizer.get("normalizers", [normalizer])
    new = theirs["pre_tokenizer"]
    if old is None and _REPLACE in steps:
        adds_space = _PREPEND in steps
    elif old is not None and old["type"] == "Metaspace":
        adds_space = old.get("prepend_scheme") != "never" and old.get("add_prefix_space", True)
        new = new | {"split": old.get("split", True)}
    else:
        return
    if adds_space or forced:
        rest = [step for step in steps if step not in (_PREPEND, _REPLACE)]
        document["normalizer"] = {"type": "Sequence", "normalizers": rest} if rest else None
        document |= {"pre_tokenizer": new, "decoder": theirs["decoder"]}


def _byte_levels(tokenizer: Any) -> list[Any]:
    whole = tokenizer.backend_tokenizer.pre_tokenizer
    steps: Any = whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]
    return [step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)]
