"""A GGUF file's vocabulary, as the files of a transformers tokenizer."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from archzoo import ArchzooWarning, BadCheckpoint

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
"""How text is cut before merges apply. The file holds only a name for it."""
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
_WHOLE_WORDS = ("llama-bpe", "tekken")
"""These take a word that is in the vocabulary whatever the merges say, and start with BOS."""
_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<end_of_turn>",
)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def files(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Nothing but the end tokens, if the file has no vocabulary that can be read rightly."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens = keys.get("tokens", [])
    types = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens) or len(keys.get("scores") or tokens) != len(tokens):
        raise BadCheckpoint("the GGUF file's tokens, token types and scores differ in number")
    ends = {keys.get(f"{role}_token_id") for role in ("eos", "eot", "eom")} - {None}
    ends |= {i for i, token in enumerate(tokens) if token in _ENDS}
    found = {"generation_config.json": json.dumps({"eos_token_id": sorted(ends)})}
    if not tokens:
        return found
    pre = _split_name(keys)
    if keys.get("model") == "llama":
        tokenizer, bos = _sentencepiece(keys, types), True
    elif keys.get("model") == "gpt2" and pre in _SPLITS:
        tokenizer, bos = _byte_level(keys, pre), pre in _WHOLE_WORDS
    else:
        _warn(
            f"the GGUF file's tokenizer ({keys.get('model')}, {pre}) is not supported; put the "
            "model's tokenizer.json and tokenizer_config.json beside the file, or use token ids"
        )
        return found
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
    found |= {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}
    if template := metadata.get("tokenizer.chat_template"):
        found["chat_template.jinja"] = str(template)
    return found


def _split_name(keys: Mapping[str, Any]) -> str:
    pre = str(keys.get("pre", "default"))
    if pre == "default" and keys.get("model") == "gpt2":
        pre = "qwen2" if keys["general.architecture"].startswith("qwen") else "gpt-2"
        _warn(f"the GGUF file does not say how its tokenizer cuts text; assuming as {pre} does")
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
