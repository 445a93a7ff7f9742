"""Turning generated tokens into text, all at once or incrementally."""

import codecs
import re
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import Any

from archzoo.tokenizer.stop_strings import StopStrings

_REPLACEMENT = "\ufffd"
"""What decoding gives for the bytes of an incomplete or invalid character."""
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), _REPLACEMENT)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CONTEXT = 6
"""Prompt tokens decoded along with the new ones, since a token's leading space depends on them."""
_MAX_INCOMPLETE = 3
"""The most bytes, and so tokens, of an incomplete UTF-8 character."""


class Decoder:
    """A transformers tokenizer's `decode`, and what a `Detokenizer` must know of single tokens.

    Ids past the vocabulary, which a padded embedding allows, give no text.
    """

    def __init__(self, tokenizer: Any, size: int, skip_special_tokens: bool) -> None:
        self._tokenizer, self._size, self._skip = tokenizer, size, skip_special_tokens
        self.skipped, self.byte = cache(self._skipped), cache(self._byte)

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode(ids, self._skip)

    def spelling(self, token: int) -> str:
        return self._decode([token], False)

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """The text that `new` adds to the prompt: the same that a `Detokenizer` gives."""
        context, before = self.context(prompt)
        decoded = self.decode([*context, *new])
        if _REPLACEMENT not in decoded:
            return decoded[len(before) :]
        detokenizer = Detokenizer(self, prompt)
        for token in new:
            detokenizer.push(token)
        detokenizer.finish()
        return detokenizer.text

    def context(self, prompt: Sequence[int]) -> tuple[list[int], str]:
        """The prompt's last few tokens that give complete characters, and their text."""
        shown = (token for token in reversed(prompt) if self.skipped(token) is None)
        tail = list(islice(shown, _CONTEXT))[::-1]
        for end in range(len(tail), 0, -1):
            for start in range(end):
                if _REPLACEMENT not in (text := self.decode(tail[start:end])):
                    return tail[start:end], text
        return [], ""

    def _decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        known = [token for token in ids if token < self._size]
        text: str = self._tokenizer.decode(
            known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return text

    def _skipped(self, token: int) -> str | None:
        """The spelling of a token that `decode` leaves out; None for any other."""
        if token >= self._size or self._tokenizer.convert_ids_to_tokens(token) is None:
            return ""
        # Tokenizer classes mark special tokens in different ways, so this asks `decode`.
        return None if self.decode([token]) else self.spelling(token) or None

    def _byte(self, token: int) -> int | None:
        """The value of a byte-fallback token, such as `<0xE6>`; None for any other."""
        name = str(self._tokenizer.convert_ids_to_tokens(token))
        found = _BYTE_TOKEN.fullmatch(name)
        return int(found[1], 16) if found and self.spelling(token) != name else None


class Detokenizer:
    """Its text only grows, and never holds part of a character or of a possible stop string.

    Each token costs a bounded number of decoded tokens, whatever came before it.
    """

    def __init__(self, decoder: Decoder, prompt: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._decoder, self._output = decoder, StopStrings(stop)
        self._context, self._context_text = decoder.context(prompt)
        self._pending: list[int] = []  # the tokens since the last complete character
        self._emitted = 0  # how much of their text is in the output
        self._bytes = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._taken = self._marked = self._skipped_taken = 0
        self._finished = False

    @property
    def stop_string(self) -> str | None:
        """The stop string that has appeared, if any."""
        return self._output.found

    @property
    def text(self) -> str:
        return self._output.text(0, self._finished)

    def take(self) -> str:
        """What has been added to `text` since the last call."""
        piece = self._output.text(self._taken, self._finished)
        self._taken += len(piece)
        return piece

    def take_with_skipped(self) -> tuple[str, list[str]]:
        """As `take`, and apart from it, but with the skipped tokens in place; and those tokens."""
        piece, start = self._output.text(self._marked, self._finished), self._marked
        self._marked += len(piece)
        new = self._output.skipped[self._skipped_taken :]
        due = [(at - start, spelling) for at, spelling in new if at <= self._marked]
        self._skipped_taken += len(due)
        for at, spelling in reversed(due):
            piece = piece[:at] + spelling + piece[at:]
        return piece, [spelling for _, spelling in due]

    def push(self, token: int) -> bool:
        """Add one token. True once a stop string has appeared; later tokens are ignored."""
        if (spelling := self._decoder.skipped(token)) is not None:
            self._output.add(spelling, skipped=True)
        elif (byte := self._decoder.byte(token)) is not None and (self._context or byte > 0x7F):
            # `decode` would let one invalid byte spoil the valid characters beside it.
            new = self._bytes.decode(bytes([byte])).translate(_ESCAPED_BYTES)
            self._output.add(self._held() + new)
            self._set_context([token])
        else:
            self._output.add(self._flush_bytes() + self._advance(token))
        return self.stop_string is not None

    def finish(self, end_token: int | None = None) -> None:
        """Release what was held back. The end token gives no text, but can end a stop string."""
        if not self._finished:
            self._output.add(self._flush_bytes() + self._held())
            if end_token is not None:
                count = len(self._output.skipped)
                self._output.add(self._decoder.spelling(end_token), skipped=True)
                del self._output.skipped[count:]
        self._finished = True

    def _advance(self, token: int) -> str:
        """The complete characters that the token adds."""
        self._pending.append(token)
        text = self._pending_text()
        if not text.endswith(_REPLACEMENT):
            new = text[self._emitted :]
            self._set_context(self._pending)
            return new
        new = text[self._emitted : -1]
        if len(self._pending) > 2 * _MAX_INCOMPLETE:
            del self._pending[:-_MAX_INCOMPLETE]
            text = self._pending_text()
        self._emitted = len(text) - 1
        return new

    def _held(self) -> str:
        return _REPLACEMENT if self._pending else ""

    def _pending_text(self) -> str:
        return self._decoder.decode([*self._context, *self._pending])[len(self._context_text) :]

    def _set_context(self, tokens: list[int]) -> None:
        self._context, self._context_text = tokens, self._decoder.decode(tokens)
        self._pending, self._emitted = [], 0

    def _flush_bytes(self) -> str:
        return self._bytes.decode(b"", final=True).translate(_ESCAPED_BYTES)
