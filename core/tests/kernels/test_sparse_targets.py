"""Compile sparse attention and the indexers' kernels at published sizes, without a GPU."""

import os

import pytest
import torch

pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

import compile_cases as cases
from archzoo.kernels.specs import Paged
from archzoo.layers import LayerNorm
from archzoo_deepseek.kernels import common, indexer
from archzoo_minimax.kernels import block_scores
from compile_cases import BF16, FP32, GPUS, assert_fit, backend_for, empty

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("dtype", [BF16, FP32], ids=str),
    pytest.mark.parametrize("capability", GPUS, ids=lambda capability: f"sm_{capability}"),
]


def paged(width, dtype, prefills, every=1):
    ids = empty(16, dtype=torch.int32)
    return Paged(empty(4, -(-64 // every), width, dtype=dtype), ids, ids, ids, 64, every, prefills)


def test_sparse_attention_fits_the_gpu(capability, dtype):
    backend = backend_for(capability)
    for phase in "decode", "prefill":
        cases.sparse(backend, phase, dtype)
    assert_fit(backend.gpu, 8)


def test_indexers_fit_the_gpu(capability, dtype, monkeypatch):
    gpu = backend_for(capability).gpu
    monkeypatch.setattr(common, "launch", gpu.launch)
    q, weights = empty(16, 64 * 128, dtype=dtype), empty(16, 64, dtype=dtype)
    norm = LayerNorm(128, 1e-6).to_empty(device="cpu")
    indexer.rotate(q, empty(16, 64, dtype=FP32), 128, 64, True, norm)
    for prefills in False, True:
        keys, scores = paged(128, dtype, prefills), empty(16, 4, 64, dtype=FP32)
        indexer.lightning_scores(q, keys, weights, scores, 2048)
        indexer.lightning_scores(q[:, :512], paged(128, dtype, prefills, 4), None, scores, 512)
        block_scores(q[:, :512], keys, scores, 16, 128, 1)
    assert_fit(gpu, 7)
