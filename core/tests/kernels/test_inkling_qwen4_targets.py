"""Compile the kernels of the Inkling and Qwen4 plugins at published sizes, without a GPU."""

import os

import pytest
import torch

pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from archzoo.layers import StateBatch
from archzoo_inkling import kernels as inkling
from archzoo_qwen4 import kernels as qwen4
from compile_cases import FP32, GPUS, assert_fit, backend_for, empty

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("capability", GPUS, ids=lambda capability: f"sm_{capability}"),
]
IDS = empty(16, dtype=torch.int32)
STEPS = [StateBatch(IDS, IDS, IDS, IDS, True, prefills) for prefills in (False, True)]


def test_inkling_fits_the_gpu(capability, monkeypatch):
    monkeypatch.setattr(inkling, "launch", (gpu := backend_for(capability).gpu).launch)
    pool, weight = empty(2, 1024, 3, dtype=FP32), empty(1024, 4, dtype=FP32)
    for batch in STEPS:
        inkling.short_conv(empty(16, 1024), pool, batch, weight, 0, 1.0)
        inkling.short_conv(empty(16, 1056), pool, batch, weight, 128, 0.3)
    inkling.l2_clip(empty(16, 6144), empty(48, 128), 128, 8.0, 1e-6)
    inkling.depth_attention(empty(16, 4608), empty(16, 8 * 4608), empty(4608, dtype=FP32), 8, 1e-6)
    inkling.distance_bias(empty(16, 1024), empty(16, 1024))
    logits, bias = empty(16, 258, dtype=FP32), empty(256, dtype=FP32)
    for chosen in None, empty(16, 6, dtype=torch.int32):
        inkling.route(logits, chosen, bias, bias[:1], 6, 8.0)
    assert_fit(gpu, 9)


def test_qwen4_fits_the_gpu(capability, monkeypatch):
    monkeypatch.setattr(qwen4, "launch", (gpu := backend_for(capability).gpu).launch)
    h, tables = empty(16, 10240), [empty(n, dtype=torch.int64) for n in (3, 16, 16)]
    qwen4.stream_norm(h, h[0], 2560, 1e-6)
    qwen4.gated_add(h, qwen4.gated_mean(h, h, 4), empty(16, 4))
    for batch in STEPS:
        qwen4.ngram_hash(IDS, empty(2, 2, dtype=FP32), batch, *tables, 248044)
        qwen4.dilated_conv(h, empty(2, 9, 10240, dtype=FP32), batch, empty(10240, 1, 4), 3)
    qwen4.gated_value(h, h, empty(16, 2560), 1e-6)
    assert_fit(gpu, 8)
