"""Compile KDA's kernels at published sizes and at the largest, without a GPU."""

import os

import pytest
import torch

pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from archzoo.layers import StateBatch
from archzoo_kimi import kernels
from compile_cases import BF16, FP32, GPUS, assert_fit, backend_for, empty


@pytest.mark.slow
@pytest.mark.parametrize("capability", GPUS, ids=lambda capability: f"sm_{capability}")
@pytest.mark.parametrize(("size", "dtype"), [(128, BF16), (256, BF16), (256, FP32)], ids=str)
def test_kda_fits_the_gpu(capability, size, dtype, monkeypatch):
    gpu, ids = backend_for(capability).gpu, empty(16, dtype=torch.int32)
    monkeypatch.setattr(kernels, "launch", gpu.launch)
    streams = [empty(16, 32 * n, dtype=dtype) for n in (3 * size, size, size, 1)]
    pool, batch = empty(2, 32, size, size, dtype=FP32), StateBatch(ids, ids, ids, ids, True, True)
    weights = kernels.Weights(pool[0], pool[0], None, empty(size, dtype=dtype), 1e-5)
    kernels.delta_rule(*streams, pool, batch, weights)
    kernels.delta_rule(*streams, pool, batch._replace(deterministic=True), weights)
    assert_fit(gpu, 5)
