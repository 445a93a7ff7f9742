"""Writing to the terminal. Text from a checkpoint or a prompt is never markup or an escape."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, redirect_stdout, suppress
from typing import TextIO

BAD_INPUT = 2
"""The exit status after an `ArchzooError`."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """The text with its control characters spelled out, but for newlines and tabs."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def one_line(text: object) -> str:
    return plain(" ".join(str(text).split()))


def report(message: object) -> None:
    """One line on stderr."""
    with suppress(OSError):  # a log that is full must not end the work
        print(f"archzoo: {one_line(message)}", file=sys.stderr)


def write(text: str, stdout: TextIO | None = None) -> None:
    try:
        print(text, end="", file=stdout, flush=True)
    except OSError as error:
        error.filename = "stdout"  # for the message
        raise


def show(text: str, end: str = "\n") -> None:
    write(plain(text) + end)


def show_json(document: object) -> None:
    write(json.dumps(document, indent=2) + "\n")


def show_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Aligned columns that are never cut or wrapped, so that they can be searched."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show((indent + "  ".join(map(str.ljust, row, widths))).rstrip())


def stdout_kept_clear() -> AbstractContextManager[object]:
    """While this is entered, whatever a plugin or a library prints goes to stderr."""
    return redirect_stdout(sys.stderr)
