"""Compile the kernels for every supported GPU, without one, and check that each could launch."""

import os
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

import compile_cases as cases
from archzoo import ArchzooError
from archzoo.kernels.triton.gpu import Gpu
from compile_cases import BF16, FP8, FP16, FP32, GPUS, backend_for

WIDEST_MLA = 256, 128, 256


def attention(backend):
    """Smaller heads have the same tiles with fewer bytes."""
    for phase, head_dim in product(["decode", "verify", "prefill"], [128, 256]):
        cases.attention(backend, phase, head_dim)
    cases.attention(backend, "verify", 256, FP32)  # the largest in fp32, which is slow to compile
    if backend.gpu.fp8:
        for phase in "decode", "prefill":
            cases.attention(backend, phase, 128, cache=FP8)


def deterministic(backend):
    backend.gpu.batch_invariant = True
    for head_dim, dtype in (128, BF16), (256, BF16), (256, FP32):
        cases.attention(backend, "decode", head_dim, dtype)
    cases.shared_kv(backend, "decode", 512, "qk", group=16)
    cases.biased(backend, "decode", 192, 128)
    cases.delta_net(backend, 128)


def biased_heads(backend):
    for phase, head_dim in product(["cascade", "verify", "prefill"], [128, 192]):
        cases.biased(backend, phase, head_dim, 128)


def wide_heads(backend):
    for phase in "cascade", "verify", "prefill":
        cases.shared_kv(backend, phase, 512, "qk", group=16)
    cases.shared_kv(backend, "decode", 512, "q")
    cases.shared_kv(backend, "decode", 256, "qkv")
    for phase in "decode", "verify", "prefill":
        cases.shared_kv(backend, phase, 512, "q", FP32)
    if backend.gpu.fp8:
        for phase in "decode", "prefill":
            cases.shared_kv(backend, phase, 512, "qkv", cache=FP8)


def mla(backend):
    cases.mla(backend, "prefill", 128, kind="int4", lora=16)
    cases.mla(backend, "prefill", 128, kind="int4", dims=WIDEST_MLA, lora=16)
    cases.mla(backend, "prefill", 128, FP32, dims=WIDEST_MLA, lora=16)
    cases.mla(backend, "decode", 16, dims=WIDEST_MLA)
    cases.mla(backend, "decode", 32, kind="nvfp4")
    cases.mla(backend, "prefill", 64, dims=WIDEST_MLA, gate=256)
    cases.mla(backend, "decode", 32, dims=(128, 0, 128), gate=1)
    cases.mla(backend, "prefill", 64, dims=(192, 64, 128), gate=1, rank=1024)
    if backend.gpu.fp8:
        cases.mla(backend, "prefill", 128, cache=FP8, kind="fp8", dims=WIDEST_MLA)


def gemm(backend, kind="dense", dtype=BF16):
    """One call for each of the largest tiles that `gemm.tiling` gives."""
    for rows, outputs in (32, 6144), (64, 256), (128, 6144), (128, 65536):
        cases.in_proj(backend, rows, outputs, 4096, kind, dtype, act=None)


def lora(backend):
    for rows, dtype in (32, BF16), (128, BF16), (1024, BF16), (1024, FP32):
        cases.lora(backend, rows, 384, dtype)


def moe(backend, kind="dense", dtype=BF16):
    for rows in 2, 64, 256:
        cases.moe(backend, rows, kind, dtype)


def quantised(backend, kind):
    cases.in_proj(backend, 1, 6144, 1024, kind, norm="rms")
    gemm(backend, kind)
    moe(backend, kind)


def fp8_activations(backend):
    backend.fp8_activations = True
    for kind in "fp8", "fp8 by row":
        for rows, outputs in (16, 6144), (128, 6144), (256, 4096), (1024, 28672):
            cases.in_proj(backend, rows, outputs, 4096, kind)
            cases.out_proj(backend, rows, outputs, 4096, kind)
        moe(backend, kind)


def large_steps(backend):
    """On sm_90, the warp-specialised kernels."""
    cases.attention(backend, "long prefill", 128)
    cases.attention(backend, "long prefill", 64, FP16, group=7, sinks=cases.empty(56))
    cases.attention(backend, "cascade", 128, sequences=2)
    cases.attention(backend, "large cascade", 128, sequences=8)
    for rows, outputs in (128, 4096), (128, 6144), (128, 65536):
        cases.in_proj(backend, rows, outputs, 4096, act=None)
    cases.in_proj(backend, 1024, 28672, 4096)
    cases.moe(backend, 1024)
    cases.out_proj(backend, 64, 4096, 4096, "int4")
    cases.in_proj(backend, 128, 50257, 4096, "int4", act=None)  # fp32 needs the most scratch


def fp32_products(backend):
    cases.in_proj(backend, 64, 256, 4096, dtype=FP32)
    for rows in 1, 16, 64, 8192:  # a router that is stored in fp32
        backend.in_proj(cases.empty(rows, 7168), cases.empty(256, 7168, dtype=FP32), fp32=True)
    cases.in_proj(backend, 64, 256, 4096, "int4", FP32)
    cases.moe(backend, 2, dtype=FP32)


def delta_rule(backend):
    cases.delta_net(backend, 128)
    cases.delta_net(backend, 256, FP32)


def small_kernels(backend):
    cases.in_proj(backend, 1, 6144, 4096, norm="layer")
    cases.moe(backend, 1)
    cases.small_kernels(backend)


def largest_tiles(backend):
    """A few of the rest, for the fast tier."""
    cases.attention(backend, "prefill", 128)
    cases.mla(backend, "decode", 128)
    cases.in_proj(backend, 128, 65536, 4096)


PLAIN = largest_tiles, attention, mla, gemm, moe, fp32_products, delta_rule, small_kernels
PLAIN += deterministic, large_steps, fp8_activations, wide_heads, biased_heads, lora
CALLS = {calls.__name__: calls for calls in PLAIN}
CALLS |= {kind: partial(quantised, kind=kind) for kind in ("int4", "mxfp4", "nvfp4", "int8", "fp8")}


@pytest.mark.sample("sm_120-largest_tiles")
@pytest.mark.parametrize(
    ("capability", "calls"),
    [
        pytest.param(capability, calls, id=f"sm_{capability}-{name}")
        for capability, (name, calls) in product(GPUS, CALLS.items())
        if "fp8" not in name or capability >= 89
    ],
)
def test_kernels_fit_the_gpu_and_use_only_its_instructions(capability, calls):
    backend = backend_for(capability)
    calls(backend)
    cases.assert_fit(backend.gpu)


@pytest.mark.parametrize("capability", [80, 86])
def test_a_gpu_without_fp8_dequantises_weights_in_torch_and_refuses_an_fp8_cache(capability):
    backend = backend_for(capability)
    cases.in_proj(backend, 2, 64, 128, "fp8")
    [kernel] = backend.gpu.compiling
    assert kernel.src.signature["weight"] == "*bf16"
    with pytest.raises(ArchzooError, match=r"FP8 KV cache needs .* 8\.9"):
        cases.attention(backend, "decode", 64, cache=FP8)


@pytest.mark.parametrize("capability", GPUS)
def test_the_limits_are_read_from_the_device(capability, monkeypatch):
    sm_count, shared_bytes = GPUS[capability]
    properties = SimpleNamespace(
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=sm_count,
        shared_memory_per_block_optin=shared_bytes,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch, "zeros", lambda *shape, **options: None)
    gpu = Gpu.of(torch.device("cuda"))
    assert (gpu.capability, gpu.sm_count, gpu.shared_bytes) == (capability, sm_count, shared_bytes)
    assert gpu.large_tiles == (capability in (90, 100))
