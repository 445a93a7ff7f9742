"""Compile the kernels of JetMoE, Doge and Kolibri 1.1 at published sizes, without a GPU."""

import os

import pytest
import torch

pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from archzoo.layers import Paged
from archzoo_doge import kernels as doge
from archzoo_jetmoe import kernels as jetmoe
from archzoo_kolibri import kernels as kolibri
from compile_cases import BF16, FP32, GPUS, assert_fit, backend_for, empty

IDS = empty(16, dtype=torch.int32)


@pytest.mark.slow
@pytest.mark.parametrize("capability", GPUS, ids=lambda capability: f"sm_{capability}")
def test_they_fit_the_gpu(capability, monkeypatch):
    gpu = backend_for(capability).gpu
    for module in doge, jetmoe, kolibri:
        monkeypatch.setattr(module, "launch", gpu.launch)
    for rows, dtype in (1, BF16), (512, BF16), (512, FP32):
        x, ids = empty(rows, 2048, dtype=dtype), empty(rows, 2, dtype=dtype)
        jetmoe.routed_linear(x, ids, empty(8, 2048, 2048, dtype=dtype))
    scores = empty(16, 4, 32768, dtype=FP32)
    doge.copy_scores(Paged(empty(8, 64, 4), IDS, IDS, IDS, 64, 1, False), scores, 2048)
    kolibri.restrict(scores[:, :1], IDS, empty(16, 1024, dtype=torch.int32), 2184, 16, 8, 128)
    assert_fit(gpu, 5)
