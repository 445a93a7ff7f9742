"""Turning new tokens into text, all at once or as they come."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]
_CONTEXT = 6
"""Prompt tokens decoded along with the new ones, since a token's leading space depends on them."""
_PARTIAL = "\ufffd"


def continuation(decode: Decode, prompt: Sequence[int], new: Sequence[int]) -> str:
    """The text that `new` adds to the prompt."""
    context, before = _context(decode, prompt)
    return decode([*context, *new])[len(before) :]


class Detokenizer:
    """`text` only grows, and never holds half a character or what may yet become a stop string."""

    def __init__(self, decode: Decode, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._decode = decode
        self._stop = stop
        self._window, before = _context(decode, prompt)
        self._settled = len(self._window)  # the window's tokens up to here gave whole characters
        self._seen = len(before)  # characters of the window's text already taken
        self._held = ""

    def push(self, token: int) -> bool:
        """Take one token; True once a stop string has appeared."""
        self._window.append(token)
        decoded = self._decode(self._window)
        whole = decoded.rstrip(_PARTIAL)
        self._take(whole, final=False)
        if whole == decoded and (context := self._decode(self._window[self._settled :])):
            if _PARTIAL not in context:
                del self._window[: self._settled]
                self._seen = len(context)
            self._settled = len(self._window)
        return self.stopped

    def finish(self) -> None:
        """No more tokens will come: release what was held back."""
        if not self.stopped:
            self._take(self._decode(self._window), final=True)

    def _take(self, decoded: str, final: bool) -> None:
        held = self._held + decoded[self._seen :]
        self._seen = max(self._seen, len(decoded))
        if hits := [at for at in map(held.find, self._stop) if at >= 0]:
            self.stopped = True
            held = held[: min(hits)]
        ready = len(held)
        if self._stop and not final and not self.stopped:
            risky = (i for i in range(ready) if any(s.startswith(held[i:]) for s in self._stop))
            ready = next(risky, ready)
        self.text += held[:ready]
        self._held = held[ready:]


def _context(decode: Decode, prompt: Sequence[int]) -> tuple[list[int], str]:
    """The longest short tail of the prompt that is made of whole characters, and its text."""
    for size in range(_CONTEXT, 0, -1):
        context = list(prompt[-size:])
        if _PARTIAL not in (text := decode(context)):
            return context, text
    return [], ""
