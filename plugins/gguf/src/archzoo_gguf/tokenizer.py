"""A GGUF file's vocabulary, as the files of a transformers tokenizer."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from archzoo import ArchzooWarning, BadCheckpoint
from archzoo_gguf.generation import marker_ids

_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LEAD + r"\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SPLITS = {
    "llama-bpe": _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "qwen2": _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "tekken": _CASED + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,
    "smollm": r"\p{N}",
    "gpt-2": None,
}
"""The pre-tokenizers' patterns. The file holds only the name of one."""
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
_WHOLE_WORDS = ("llama-bpe", "tekken")
"""These take a word that is in the vocabulary whatever the merges say, and start with BOS."""
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def files(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The tokenizer's files; none if the file has no vocabulary, or one of an unknown kind."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens = keys.get("tokens", [])
    types = list(keys.get("token_type") or [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens) or len(keys.get("scores") or tokens) != len(tokens):
        raise BadCheckpoint("the GGUF file's tokens, token types and scores differ in number")
    if not tokens:
        return {}
    for i in marker_ids(tokens):  # older converters gave some of them a normal token's type
        types[i] = TokenType.CONTROL
    pre = _pre_tokenizer(keys)
    if keys.get("model") == "llama":
        tokenizer, bos = _sentencepiece(keys, types), True
    elif keys.get("model") == "gpt2" and pre in _SPLITS:
        tokenizer, bos = _byte_level(keys, pre), pre in _WHOLE_WORDS
    else:
        _warn(
            f"the GGUF file's tokenizer ({keys.get('model')}, {pre}) is not supported; put the "
            "model's tokenizer.json and tokenizer_config.json beside the file, or use token ids"
        )
        return {}
    ids = {role: keys.get(f"{key}_token_id", -1) for role, key in _ROLES.items()}
    named = {role: tokens[i] for role, i in ids.items() if 0 <= i < len(tokens)}
    special = TokenType.CONTROL, TokenType.UNKNOWN
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind in special, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in special or kind == TokenType.USER_DEFINED
        ]
    )
    added = {"bos": keys.get("add_bos_token", bos), "eos": keys.get("add_eos_token", False)}
    before, after = ([named[role]] if on and role in named else [] for role, on in added.items())
    tokenizer.post_processor = TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in {*before, *after}],
    )
    settings = {f"{role}_token": token for role, token in named.items()}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}


def chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The default template and the named ones, under the file names that transformers saves."""
    found = {}
    for key, template in metadata.items():
        if template and (named := re.fullmatch(r"tokenizer\.chat_template(?:\.([\w-]+))?", key)):
            default = named[1] in (None, "default")
            stem = "chat_template" if default else f"additional_chat_templates/{named[1]}"
            found[f"{stem}.jinja"] = str(template)
    return found


def _pre_tokenizer(keys: Mapping[str, Any]) -> str:
    """Older files do not name theirs. Only Qwen's and Llama 3's can then be told for certain."""
    pre = str(keys.get("pre", "default"))
    if pre == "default" and keys["general.architecture"].startswith("qwen"):
        return "qwen2"
    if pre == "default" and {"<|begin_of_text|>", "<|start_header_id|>"} <= set(keys["tokens"]):
        return "llama-bpe"
    return _ALIASES.get(pre, pre)


def _vocabulary(tokens: Sequence[str]) -> dict[str, int]:
    return {token: i for i, token in enumerate(tokens)}


def _byte_level(keys: Mapping[str, Any], pre: str) -> Tokenizer:
    merges = [tuple(merge.split(" ", 1)) for merge in keys.get("merges", [])]
    vocabulary = _vocabulary(keys["tokens"])
    if not all(len(m) == 2 and m[0] + m[1] in vocabulary for m in merges):
        raise BadCheckpoint("the GGUF file has a merge that makes no token")
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=pre in _WHOLE_WORDS))
    pattern = _SPLITS[pre]
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps.append(pre_tokenizers.ByteLevel(False, use_regex=pre in ("smollm", "gpt-2")))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if pre == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(keys: Mapping[str, Any], types: Sequence[int]) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the piece with the best score."""
    tokens = keys["tokens"]
    vocabulary, scores = _vocabulary(tokens), keys.get("scores") or [0.0] * len(tokens)
    made = [i for i, kind in enumerate(types) if kind in (TokenType.NORMAL, TokenType.USER_DEFINED)]
    pieces = [tokens[i] for i in sorted(made, key=lambda i: -scores[i]) if len(tokens[i]) < 256]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = next(
        (t for t, kind in zip(tokens, types, strict=True) if kind == TokenType.UNKNOWN), None
    )
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    encode: list[Any] = [normalizers.Replace(" ", "▁")]
    decode: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", not keys["general.architecture"].startswith("gemma")):
        encode.insert(0, normalizers.Prepend("▁"))
        decode.append(decoders.Strip(left=1))
    tokenizer.normalizer = normalizers.Sequence(encode)
    tokenizer.decoder = decoders.Sequence(decode)
    return tokenizer


def _warn(message: str) -> None:
    warnings.warn(message, ArchzooWarning, stacklevel=3)
