"""Compile the kernels of xLSTM and Mamba-1 at published sizes, without a GPU."""

import os

import pytest
import torch

pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from archzoo.layers import StateBatch
from archzoo_mamba import kernels as mamba
from archzoo_xlstm import kernels as xlstm
from compile_cases import BF16, FP16, FP32, GPUS, assert_fit, backend_for, empty

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("capability", GPUS, ids=lambda capability: f"sm_{capability}"),
]
BATCH = StateBatch(*[empty(16, dtype=torch.int32)] * 4, True, True)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_the_matrix_lstm_fits_the_gpu(capability, dtype, monkeypatch):
    gpu = backend_for(capability).gpu
    monkeypatch.setattr(xlstm, "launch", gpu.launch)
    streams = empty(16, 12288, dtype=dtype), empty(16, 16, dtype=dtype)
    pools = empty(2, 8, 512, 256, dtype=FP32), empty(2, 8, 257, dtype=FP32)
    weights = xlstm.Weights(15.0, 1e-6, empty(4096, dtype=dtype), None, 1e-6)
    for batch in BATCH, BATCH._replace(deterministic=True):
        xlstm.matrix_lstm(*streams, *pools, batch, weights)
    assert_fit(gpu, 4)


def test_mamba_fits_the_gpu(capability, monkeypatch):
    gpu = backend_for(capability).gpu
    monkeypatch.setattr(mamba, "launch", gpu.launch)
    x, b, pool = empty(16, 7424), empty(16, 32), empty(2, 7424, 16, dtype=FP32)
    mamba.channel_scan(x, x, x, b, b, pool[0], pool[0], pool, BATCH)
    assert_fit(gpu)
