"""The ways in which a case ends before anything is measured."""

from pathlib import Path
from traceback import walk_tb

_OURS = "archzoo", "archzoo_conformance"


class Skip(Exception):
    """It cannot be checked, for this reason."""


class Mismatch(Exception):
    """The reference and the plugin disagree on the checkpoint's tensors."""


class Missing(Mismatch, KeyError):
    """The reference wants a tensor that is not there."""

    __str__ = Mismatch.__str__


def one_line(error: BaseException) -> str:
    """Our own errors speak for themselves. Any other gets its type, and where it arose."""
    text = " ".join(str(error).split())[:400]
    if type(error).__module__.partition(".")[0] in _OURS:
        return text
    places = [
        f" (at {Path(frame.f_code.co_filename).name}:{line})"
        for frame, line in walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", _OURS[1])
    ]
    return f"{type(error).__name__}: {text}{places[-1] if places else ''}"
