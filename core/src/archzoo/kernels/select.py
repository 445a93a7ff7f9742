"""Choosing a backend for a device."""

import os
from importlib.util import find_spec

import torch

from archzoo.errors import BadRequest, Unsupported
from archzoo.kernels.backend import Backend
from archzoo.kernels.cpu.backend import CpuBackend
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.reference.batch_invariant import BatchInvariantBackend

NAMES = ("torch", "triton", "flashinfer")


def obstacle(name: str, device: torch.device) -> str | None:
    """Why a backend cannot run on this device, or None if it can."""
    if name == "torch":
        return None
    if find_spec("triton") is None:
        return "the triton package is not installed"
    if device.type != "cuda":
        if name == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
            return None
        return "it needs a CUDA device"
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    if name == "flashinfer" and find_spec("flashinfer") is None:
        return "the flashinfer-python package is not installed (the flashinfer extra)"
    return None


def select_backend(name: str, device: torch.device, deterministic: bool = False) -> Backend:
    if name == "auto":
        name = "triton" if device.type == "cuda" and not obstacle("triton", device) else "torch"
    if name not in NAMES:
        raise BadRequest(f"backend={name!r} is unknown; use auto, {', '.join(NAMES)}")
    if reason := obstacle(name, device):
        raise Unsupported(f"backend={name!r} cannot run on {device}: {reason}")
    if deterministic and name == "torch" and device.type == "cpu":
        return BatchInvariantBackend()
    if deterministic and name != "triton":
        raise Unsupported(f"backend={name!r} cannot be deterministic on {device}; triton can")
    if name == "triton":
        from archzoo.kernels.triton.backend import TritonBackend

        return TritonBackend(device, deterministic)
    if name == "flashinfer":
        from archzoo.kernels.flashinfer import FlashInferBackend

        return FlashInferBackend(device)
    return CpuBackend() if device.type == "cpu" else TorchBackend()
