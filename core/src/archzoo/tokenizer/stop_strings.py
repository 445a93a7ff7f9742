"""Finding stop strings in a text that arrives in pieces, in time linear in its length."""

from collections.abc import Iterator, Sequence


class StopStrings:
    """Collects the text, and says how much of it is certain to lie before any stop string.

    Skipped special tokens are no part of the text, but a stop string can hold them. Such a match
    cannot begin in the middle of one, or `end` would stop at every `<|im_end|>`.
    """

    def __init__(self, stop: Sequence[str]) -> None:
        self.found: str | None = None
        """The stop string that ended the text."""
        self._chars: list[str] = []
        self.skipped: list[tuple[int, str]] = []
        """Each skipped token, after its offset in the text."""
        self._in_text = [_Matcher(string) for string in stop]
        self._with_skipped = [_Matcher(string) for string in stop]
        # For each character, those of skipped tokens too: its offset in the text.
        self._offsets: list[int] = []
        self._inside_skipped: set[int] = set()

    def add(self, piece: str, skipped: bool = False) -> None:
        """Append a piece of text, or a skipped token. A stop string cuts the text at its start."""
        if self.found is not None:
            return
        if skipped and piece:
            self.skipped.append((len(self._chars), piece))
        if not self._in_text:
            self._chars += "" if skipped else piece
            return
        length, before, hits = len(self._chars), len(self._offsets), list[tuple[int, str]]()
        if skipped:
            self._offsets += [length] * len(piece)
            self._inside_skipped.update(range(before + 1, before + len(piece)))
        else:
            self._chars += piece
            self._offsets += range(length, length + len(piece))
            for matcher in self._in_text:
                hits += ((length + at, matcher.string) for at in matcher.feed(piece))
        for matcher in self._with_skipped:
            starts = {before + at for at in matcher.feed(piece)} - self._inside_skipped
            hits += ((self._offsets[at], matcher.string) for at in starts)
        if hits:
            start, self.found = min(hits)
            del self._chars[start:]

    def text(self, start: int, final: bool) -> str:
        """The text from `start` on; unless `final`, without an end that may begin a stop string."""
        end = len(self._chars)
        if self._in_text and not (final or self.found):
            end -= max(matcher.matched for matcher in self._in_text)
            if matched := max(matcher.matched for matcher in self._with_skipped):
                end = min(end, self._offsets[-matched])
        return "".join(self._chars[start:end])


class _Matcher:
    """Knuth-Morris-Pratt search for one string. Its table grows only as far as a match has gone."""

    def __init__(self, string: str) -> None:
        self.matched = 0
        """The length of the string's longest proper prefix with which the input ends."""
        self.string = string
        self._fallback = [0, 0]

    def feed(self, piece: str) -> Iterator[int]:
        """The start of each match that ends in the piece; negative if it lies before the piece."""
        string, fallback = self.string, self._fallback
        if not self.matched and string[0] not in piece:
            return
        for end, char in enumerate(piece, 1):
            self.matched = self._advance(self.matched, char)
            if self.matched == len(fallback):
                fallback.append(self._advance(fallback[-1], string[self.matched - 1]))
            if self.matched == len(string):
                self.matched = fallback[-1]
                yield end - len(string)

    def _advance(self, matched: int, char: str) -> int:
        while matched and self.string[matched] != char:
            matched = self._fallback[matched]
        return matched + (self.string[matched] == char)
