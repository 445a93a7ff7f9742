"""What copy tools and downloads leave in place of a file."""

import re
from pathlib import Path

_SIGNS = {
    rb"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull`",
    rb"/annex/objects/": "is a git-annex pointer; run `git annex get`",
    rb"(\.\.[/\\])+blobs[/\\]|XSym\n|IntxLNK": (
        "is a link that was copied as a file; copy the folder again, following links (`cp -rL`)"
    ),
    rb"(?i)\s*<(!doctype|html|\?xml)": "is a web page; download the file itself",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ": "is compressed; unpack it first",
    rb"\0{64}": "starts with zeros, as an unfinished download does; fetch it again",
    rb"\Z": "is empty or cut short; fetch it again",
}


def diagnose(path: Path) -> str | None:
    """The rest of a sentence about a file that could not be read, if its start gives it away."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as error:
        return f"cannot be opened: {error.strerror}"
    return next((damage for sign, damage in _SIGNS.items() if re.match(sign, start)), None)
