"""Turning new tokens into text, all at once or as they come."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]
_CONTEXT = 6
"""Prompt tokens decoded along with the new ones, since a token's leading space depends on them."""
_PARTIAL = "\ufffd"


def continuation(decode: Decode, prompt: Sequence[int], new: Sequence[int]) -> str:
    """The text that `new` adds to the prompt: the same that a `Detokenizer` gives."""
    context, before = _context(decode, prompt)
    decoded = decode([*context, *new])
    if _PARTIAL not in decoded:
        return decoded[len(before) :]
    # With byte fallback, one broken character would spoil the whole ones just before it.
    detokenizer = Detokenizer(decode, prompt, ())
    for token in new:
        detokenizer.push(token)
    detokenizer.finish()
    return detokenizer.text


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
        """Take one token; True once a stop string has appeared. If interrupted, it takes none."""
        window, settled = [*self._window, token], self._settled
        decoded = self._decode(window)
        whole = decoded.rstrip(_PARTIAL)
        ready, held, stopped = self._split(whole[self._seen :], final=False)
        seen = max(self._seen, len(whole))
        if whole == decoded and (context := self._decode(window[settled:])):
            if _PARTIAL not in context:
                window, seen = window[settled:], len(context)
            settled = len(window)
        self._window, self._settled, self._seen, self._held = window, settled, seen, held
        self.text += ready
        self.stopped = stopped
        return stopped

    def finish(self) -> None:
        """No more tokens will come: release what was held back."""
        if not self.stopped:
            self.text += self._split(self._decode(self._window)[self._seen :], final=True)[0]

    def _split(self, new: str, final: bool) -> tuple[str, str, bool]:
        """The text to release, the text to hold back, and whether a stop string has appeared."""
        text = self._held + new
        if hits := [at for at in map(text.find, self._stop) if at >= 0]:
            return text[: min(hits)], "", True
        ready = len(text)
        if self._stop and not final:
            risky = (i for i in range(ready) if any(s.startswith(text[i:]) for s in self._stop))
            ready = next(risky, ready)
        return text[:ready], text[ready:], False


def _context(decode: Decode, prompt: Sequence[int]) -> tuple[list[int], str]:
    """The longest short tail of the prompt that is made of whole characters, and its text."""
    for size in range(_CONTEXT, 0, -1):
        context = list(prompt[-size:])
        if _PARTIAL not in (text := decode(context)):
            return context, text
    return [], ""
