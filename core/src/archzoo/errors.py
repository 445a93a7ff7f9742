"""The one error and the one warning that users meet."""

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class ArchzooError(Exception):
    """Base of every error that a user's input can cause."""


class ArchzooWarning(UserWarning):
    """Something was accepted, but the user should know how."""


def warn(message: str) -> None:
    warnings.warn(message, ArchzooWarning, stacklevel=3)


def some(names: Iterable[object], limit: int = 6) -> str:
    """A comma-separated list, cut short when it is long."""
    items = [str(name) for name in names]
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def describe(error: "ValidationError") -> str:
    """Pydantic's findings on one line, each with its key and the offending value."""
    findings = []
    for item in error.errors():
        key = ".".join(map(str, item["loc"]))
        reason = item["msg"].removeprefix("Value error, ")
        if key and item["type"] != "missing":
            key += f"={item['input']!r:.80}"
        findings.append(f"{key}: {reason}" if key else reason)
    return "; ".join(findings)
