"""Each kernel test runs on a GPU (marked `gpu`) and in Triton's interpreter.

Triton decides between the two when it is imported, so `test_interpreter.py` starts the interpreted
cases in processes of their own.
"""

import os

import pytest
import torch

from archzoo.kernels.select import select_backend

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The largest relative L2 error against fp32 torch: rounding the inputs' products and the result.
BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class Rig:
    """A Triton backend, and tensors for it in one dtype."""

    def __init__(self, device, dtype):
        self.device, self.dtype = torch.device(device), dtype
        self.backend = select_backend("triton", self.device)
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape, scale=1.0, dtype=None):
        values = torch.randn(shape, generator=self.generator) * scale
        return values.to(self.device, dtype or self.dtype)

    def deterministic(self):
        from archzoo.kernels.triton.backend import TritonBackend

        return TritonBackend(self.device, deterministic=True)

    def check(self, ours, reference):
        """Row by row, so that one wrong row cannot hide among many."""
        assert ours.shape == reference.shape
        error = (ours.float() - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-6)
        assert error.max() < BOUNDS[self.dtype]

    @classmethod
    def widen(cls, value):
        """The same arguments in fp32, for the torch backend."""
        if isinstance(value, torch.Tensor):
            return value.float() if value.is_floating_point() else value
        if hasattr(value, "_fields"):
            return type(value)(*map(cls.widen, value))
        return tuple(map(cls.widen, value)) if isinstance(value, tuple) else value


def pytest_generate_tests(metafunc):
    if "rig" not in metafunc.fixturenames:
        return
    names = ["float32", "float16", "bfloat16"]
    if INTERPRETED:  # it has no bfloat16, and is too slow to run everything twice
        names = ["float32"]
    if metafunc.definition.get_closest_marker("one_dtype"):
        names = ["float32"]
    # The interpreter is slow, so `make test` runs a test's first and last case only.
    device, marks = ("cpu", pytest.mark.sample(2)) if INTERPRETED else ("cuda", pytest.mark.gpu)
    cases = [pytest.param((device, getattr(torch, n)), id=n, marks=marks) for n in names]
    metafunc.parametrize("rig", cases, indirect=True)


@pytest.fixture
def rig(request):
    return Rig(*request.param)


@pytest.fixture
def make_rig():
    return Rig
