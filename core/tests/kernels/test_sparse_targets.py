"""Compile sparse attention and the indexers' kernels at published sizes, without a GPU."""

import os

import pytest
import torch

pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

import compile_cases as cases
from archzoo.kernels.specs import Paged
from archzoo.layers import StateBatch
from archzoo_deepseek.kernels import common, compressed, hyper, indexer
from archzoo_minimax import kernels as minimax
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
    for module in indexer, minimax:
        monkeypatch.setattr(module, "launch", gpu.launch)
    q, weights = empty(16, 64 * 128, dtype=dtype), empty(16, 64, dtype=dtype)
    indexer.rotate(q, empty(16, 64, dtype=FP32), (q, q, 1e-6, 0.0, True), 128, 64, True, 1)
    for prefills in False, True:
        keys, scores = paged(128, dtype, prefills), empty(16, 4, 64, dtype=FP32)
        indexer.lightning_scores(q, keys, weights, scores, 2048)
        indexer.lightning_scores(q[:, :512], paged(128, dtype, prefills, 4), None, scores, 512)
        minimax.block_scores(q[:, :512], keys, scores, 16, 128, 1)
    assert_fit(gpu, 7)


def test_deepseek_v4_fits_the_gpu(capability, dtype, monkeypatch):
    gpu, ids = backend_for(capability).gpu, empty(16, dtype=torch.int32)
    for module in hyper, compressed:
        monkeypatch.setattr(module, "launch", gpu.launch)
    monkeypatch.setattr(common, "has_large_tiles", lambda x: gpu.large_tiles)
    h, fn = empty(16, 4 * 4096, dtype=dtype), empty(24, 4 * 4096, dtype=FP32)
    hyper.write(h, h[:, :4096], hyper.read(h, fn, fn, fn, 4, 1e-6, 1e-6, 20))
    hyper.write(h, h[:, :4096], hyper.read(h, fn[:8], fn, fn, 4, 1e-6, 1e-6, 0, 2.0))
    hyper.read(h, fn[:4], fn, fn, 4, 1e-6, 1e-6, 0)
    for rate, width in (4, 1024), (128, 512):
        pool, batch = empty(2, 5, 512, dtype=FP32), StateBatch(ids, ids, ids, ids, True, True)
        compressed.pool_groups(h, empty(rate, width, dtype=FP32), pool, batch)
    recent, chosen = paged(512, dtype, True), empty(16, 513, dtype=torch.int32)
    for rows, rest in (1, ()), (1, (recent._replace(every=128),)), (16, (recent, chosen)):
        q = empty(rows, 64 * 512, dtype=dtype)
        compressed.attend(q, empty(64, dtype=FP32), 128, 512, recent, *rest)
    assert_fit(gpu, 10)
