"""Regular expressions that a checkpoint supplies."""

import regex  # type: ignore[import-untyped]

from archzoo.errors import ArchzooError


def matches(pattern: str, name: str) -> bool:
    """Whether the start of a module's name matches. No pattern may take for ever."""
    try:
        return regex.match(pattern, name, timeout=1.0) is not None
    except (regex.error, RecursionError, OverflowError, TimeoutError) as error:
        raise ArchzooError(f"the config's pattern {pattern!r:.80} is unusable: {error}") from None
