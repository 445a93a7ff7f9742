"""Log-probabilities in OpenAI's two forms, which name tokens by their text."""

import codecs
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from archzoo import Completion, Delta
from archzoo_server.wire import Json

_LOWEST = -9999.0
"""OpenAI's stand-in for -inf, which JSON lacks."""
_BYTE_LEVEL = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._size = tokenizer, max(tokenizer.get_vocab().values()) + 1
        self._before = tokenizer.encode("a", add_special_tokens=False)
        """Decoded before a token, since a text's first token may lose its leading space."""
        self.bytes, self.name = cache(self._bytes), cache(self._name)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        text: str = self._tokenizer.decode(
            [token for token in ids if token < self._size],
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text

    def _bytes(self, token: int) -> bytes:
        text = self.decode([*self._before, token]).removeprefix(self.decode(self._before))
        if "\ufffd" in text:  # part of a character
            piece = str(self._tokenizer.convert_ids_to_tokens(token))
            if found := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(found[1])
            if set(piece) <= _BYTE_LEVEL.keys():
                return bytes(map(_BYTE_LEVEL.__getitem__, piece))
        return text.encode()

    def _name(self, token: int) -> str:
        try:
            return self.bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes(token))


def chat_logprobs(vocabulary: Vocabulary, result: Completion | Delta) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        name, data = vocabulary.name(token), list(vocabulary.bytes(token))
        return {"token": name, "logprob": max(logprob, _LOWEST), "bytes": data}

    tops = result.top_logprobs or [{}] * len(result.token_ids)
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
        for token, logprob, top in zip(result.token_ids, result.logprobs or [], tops, strict=True)
    ]


class TextLogprobs:
    """The form of /v1/completions, for one choice. It keeps count of the offset between deltas."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.offset = vocabulary, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(
        self,
        ids: Sequence[int],
        logprobs: Sequence[float | None],
        tops: Sequence[Mapping[int, float]] | None,
        text: str | None = None,
    ) -> Json:
        """`text` is what the tokens stand for, if it is whole. It may lack special tokens."""
        rows = zip(ids, logprobs, tops or [{}] * len(ids), strict=True)
        return {
            "tokens": [self._vocabulary.name(token) for token in ids],
            "token_logprobs": [None if p is None else max(p, _LOWEST) for p in logprobs],
            "top_logprobs": [None if p is None else self._top({**top, t: p}) for t, p, top in rows],
            "text_offset": self._offsets(ids, text),
        }

    def _top(self, top: Mapping[int, float]) -> dict[str, float]:
        """Where two tokens have one name, the likelier stands for both."""
        named: dict[str, float] = {}
        for token, logprob in top.items():
            named.setdefault(self._vocabulary.name(token), max(logprob, _LOWEST))
        return named

    def _offsets(self, ids: Sequence[int], text: str | None) -> list[int]:
        offsets, at = [], 0
        for token in ids:
            offsets.append(self.offset + at)
            piece = self._decoder.decode(self._vocabulary.bytes(token))
            for form in piece, piece.removeprefix(" "):
                if text is None or text.startswith(form, at):
                    at += len(form)
                    break
        self.offset += at if text is None else len(text)
        return offsets
