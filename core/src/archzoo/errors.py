"""The errors and the warning that users meet."""

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class ArchzooError(Exception):
    """Base of every error that a user's input can cause."""


class BadRequest(ArchzooError):
    """A call's prompts or arguments are wrong, or past a limit. The model stays usable."""


class BadCheckpoint(ArchzooError):
    """A checkpoint's or an adapter's files are missing, damaged or at odds with each other."""


class Unsupported(ArchzooError):
    """The input is well formed, but archzoo or this device cannot run it."""


class EngineDead(ArchzooError):
    """The model can take no more calls: it is closed, has lost a rank, or was forked mid-call."""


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
