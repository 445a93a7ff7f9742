"""The warm-up's dry run, in which kernels are compiled on many threads and not launched."""

import os
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

import triton.language as tl  # noqa: E402
from triton.compiler import CompiledKernel  # noqa: E402

from compile_cases import backend_for  # noqa: E402


@pytest.fixture
def backend(monkeypatch):
    """Its GPU is Triton's driver throughout, and notes the launchers that are built."""
    backend = backend_for(90)
    gpu, backend.launchers = backend.gpu, []
    gpu.launcher_cls = lambda source, metadata: backend.launchers.append(metadata.name)
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    return backend


def test_a_kernel_is_compiled_once_and_its_outputs_are_zeros(backend):
    @triton.jit
    def ones(out, PDL: tl.constexpr):
        tl.store(out + tl.arange(0, 16), 1)

    def steps():
        for _ in range(3):
            torch.full((4096,), 7)  # leaves its values where the next tensor may lie
            out = torch.empty(4096, dtype=torch.int64, memory_format=torch.contiguous_format)
            backend.gpu.launch(ones, (1,), out)
            assert not out.any()

    backend.precompile(steps)
    assert backend.launchers == ["ones"] and backend.gpu.compile_only is None


def test_a_plugins_kernel_compiles_as_it_would_anywhere(backend):
    """An autotuner, for one, skips the configurations that fail to compile."""

    @triton.jit
    def own(out, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK <= 16)
        tl.store(out + tl.arange(0, BLOCK), 1)

    seen = SimpleNamespace()

    def steps():
        with pytest.raises(triton.CompilationError):
            own.warmup(torch.zeros(32), 32, grid=(1,))
        seen.kernel = own.warmup(torch.zeros(32), 16, grid=(1,))

    backend.precompile(steps)
    assert isinstance(seen.kernel, CompiledKernel)
