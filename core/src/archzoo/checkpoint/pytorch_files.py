"""The reader of files written by `torch.save`. It runs none of their code."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from archzoo.checkpoint.safetensors_files import DTYPES
from archzoo.errors import BadCheckpoint, Unsupported
from archzoo.registry.reader import StoredTensor

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "module")
"""Where trainers keep the weights, beside their optimiser and their counters."""
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def tensors(path: Path, options: Mapping[str, Any]) -> Iterator[StoredTensor]:
    state = _load(path)
    nested = [
        key
        for key in _STATE_DICT_KEYS
        if isinstance(state, dict) and isinstance(state.get(key), dict)
    ]
    if nested:
        state = state[nested[0]]
    entries = state.items() if isinstance(state, dict) else ()
    found = {
        name: value
        for name, value in entries
        if isinstance(name, str) and isinstance(value, Tensor) and not name.endswith("_extra_state")
    }
    if not found:
        raise BadCheckpoint(
            f"{path} holds no state dict, by itself or under {', '.join(_STATE_DICT_KEYS)}"
        )
    for name, tensor in found.items():
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not plain or tensor.is_meta or tensor.is_quantized:
            raise BadCheckpoint(
                f"{path}: {name} is not a plain tensor with data; save the full state dict"
            )
        dtype = _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
        yield StoredTensor(name, tuple(tensor.shape), dtype, tensor.detach)


def _load(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=_is_archive(path))
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise Unsupported(
                f"{path} holds a Python object ({named[1]}), and opening it could run code; "
                "save the weights alone, with torch.save(model.state_dict(), path)"
            ) from None
    except (RuntimeError, EOFError, zipfile.BadZipFile):
        pass  # torch's own messages advise turning weights_only off
    raise BadCheckpoint(f"{path} is cut short or is not a PyTorch state dict; fetch it again")


def _is_archive(path: Path) -> bool:
    """Whether it can be mapped. Files from before torch 1.6 cannot."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return False
        with zipfile.ZipFile(file) as archive:
            # Mapped, compressed bytes would pass for weights.
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise BadCheckpoint(
                    f"{path} was compressed after it was saved; use the file that torch.save wrote"
                )
    return True
