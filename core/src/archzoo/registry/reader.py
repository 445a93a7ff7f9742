"""What a plugin registers in order to read a kind of weights file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archzoo.errors import BadRequest

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class StoredTensor(NamedTuple):
    """A tensor's header, and the way to its data."""

    name: str
    shape: tuple[int, ...]
    dtype_name: str
    """As safetensors spells it: BF16, F32, I8, F8_E4M3."""
    fetch: Callable[[], Tensor]
    """Gives the data, which nobody will write to. It may be called more than once."""

    @property
    def dtype(self) -> torch.dtype | None:
        """None unless it is an ordinary float, which can be cast without losing a scale."""
        return _FLOATS.get(self.dtype_name)

    def read(self, device: torch.device | None = None) -> Tensor:
        """The data, on the CPU unless a device is given."""
        if device is None or device.type == "cpu":
            return self.fetch()
        upload = getattr(self.fetch, "upload", None)
        tensor: Tensor = self.fetch().to(device) if upload is None else upload(device)
        return tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Reader:
    """One format of weights file. Its functions take a file and the user's `reader_options`."""

    suffixes: Sequence[str]
    """How the files' names end. Where several readers fit, the longest suffix wins."""
    tensors: Callable[[Path, Mapping[str, Any]], Iterable[StoredTensor]]
    """The file's tensors, under transformers' names."""
    files: Callable[[Path, Mapping[str, Any]], Mapping[str, str]] | None = None
    """For a format that holds its own config: the text of config.json, tokenizer.json and so on."""
    plugin: str = ""
    """The name of the plugin that registered it; the registry fills this in."""

    def __post_init__(self) -> None:
        listed = () if isinstance(self.suffixes, str) else self.suffixes
        if not listed or not all(isinstance(s, str) and s.startswith(".") for s in listed):
            raise BadRequest(f"suffixes must be a list like ['.npz'], not {self.suffixes!r}")
        if not callable(self.tensors) or not (self.files is None or callable(self.files)):
            raise BadRequest("a Reader's tensors and files must be functions")
