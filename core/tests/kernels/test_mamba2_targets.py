"""Compile Mamba-2's kernels and ungated experts at published sizes, without a GPU."""

import os
from math import inf

import pytest
import torch

pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from archzoo.kernels.specs import Act, Add, Routing
from archzoo.layers import StateBatch
from archzoo_nemotron.kernels import norm, scan
from archzoo_nemotron.mamba2 import slot_width
from compile_cases import BF16, FP16, FP32, GPUS, assert_fit, backend_for, empty, weight_of


@pytest.mark.slow
@pytest.mark.parametrize("capability", GPUS, ids=lambda capability: f"sm_{capability}")
@pytest.mark.parametrize(
    ("n", "dtype"), [(128, BF16), (256, BF16), (256, FP16), (256, FP32)], ids=str
)
def test_mamba2_fits_the_gpu(capability, n, dtype, monkeypatch):
    gpu, ids, each = (
        backend_for(capability).gpu,
        empty(16, dtype=torch.int32),
        empty(64, dtype=FP32),
    )
    for module in norm, scan:
        monkeypatch.setattr(module, "launch", gpu.launch)
    monkeypatch.setattr(scan, "_on_hopper", lambda x: gpu.warp_specialises)
    xbc, zdt = empty(16, 4096 + 16 * n, dtype=dtype), empty(16, 4096 + 64, dtype=dtype)
    pool, batch = empty(2, 64, slot_width(64, n), dtype=FP32), StateBatch(*[ids] * 4, True, True)
    y = scan.selective_scan(xbc, zdt, pool, batch, (64, n), each, each, each, (0.0, inf))
    exact = batch._replace(deterministic=True)
    scan.selective_scan(xbc, zdt, pool, exact, (64, n), each, each, each, (0.0, inf))
    norm.grouped_rms_norm(y, y[0], 512, 1e-5)
    assert_fit(gpu, 5)
    in_gluon = [k.metadata.shared for k in gpu.compiling if k.name == "hopper_scan"]
    assert len(in_gluon) == (gpu.warp_specialises and n == 128)
    assert all(shared <= 113 << 10 for shared in in_gluon), "two programs must fit an SM"


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90], ids=lambda capability: f"sm_{capability}")
@pytest.mark.parametrize("kind", ["dense", "mxfp4", "fp8 by row"])
def test_ungated_experts_fit_the_gpu(capability, kind):
    backend = backend_for(capability)
    weights = weight_of(kind, 8, 1856, 2688), weight_of(kind, 8, 2688, 1856)
    for rows in 1, 16, 1024:
        x, routing = empty(rows, 2688), (empty(rows, 6, dtype=d) for d in (torch.int32, FP32))
        backend.experts(x, None, *weights, Act("relu2"), Routing(*routing), Add(x))
    assert_fit(backend.gpu, 6)
