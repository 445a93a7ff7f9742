"""Compile every kernel without a GPU, and read from the PTX what happens before its wait."""

import os
import re
from dataclasses import replace

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

import recurrent_cases  # noqa: E402
from archzoo.kernels.specs import (  # noqa: E402
    Act,
    Add,
    AttentionSpec,
    Convolution,
    DeltaRule,
    Groups,
    Latent,
    LayerCache,
    Norm,
    Packed,
    QKPrep,
    SamplingBatch,
)
from archzoo.kernels.triton.backend import TritonBackend  # noqa: E402
from archzoo.kernels.triton.gpu import Gpu  # noqa: E402
from attention_cases import batch_of  # noqa: E402

WEIGHTS = {"weight", "bias", "gain", "shift", "branch_gain", "branch_shift", "q_gain", "k_gain"}
WEIGHTS |= {"scales", "zeros", "a_log", "dt_bias"}
COPIED_IN = {"tokens", "positions", "slots", "decoding", "row_starts", "lengths", "page_starts"}
COPIED_IN |= {"pages", "temperatures", "seeds_low", "seeds_high", "states_in", "states_out"}
COPIED_IN |= {"links"}
ROUTED = {"expert_ids", "expert_weights"}
ALSO = {"_decode": {"keys", "values"}, "_gemv": ROUTED, "_packed_gemv": ROUTED}
ALSO |= {"_delta_decode": {"state"}}


class Compiler(Gpu):
    """A GPU that compiles what it is asked to launch."""

    def launch(self, kernel, grid, *args, **options):
        options |= {"HOPPER": self.hopper, "launch_pdl": self.hopper}
        self.compiled.append(kernel.warmup(*args, grid=grid, **options))


@pytest.fixture
def backend_for(monkeypatch):
    def make(capability, shared_bytes):
        class Driver:
            def get_current_device(self):
                return f"sm_{capability}"

            def get_current_stream(self, device):
                return 0

            def get_current_target(self):
                return GPUTarget("cuda", capability, 32)

        monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
        backend = TritonBackend(torch.device("cpu"))
        backend.gpu = Compiler(
            132, shared_bytes, capability >= 90, capability >= 89, backend.gpu.counters
        )
        backend.gpu.compiled = []
        return backend

    return make


def launch_everything(backend):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    norm, act = Norm(empty(4096), None, 1e-5), Act("silu", gated=True)
    for rows in 1, 20:
        x = empty(rows, 4096)
        backend.in_proj(x, empty(8192, 4096), None, norm, act)
        backend.out_proj(x, empty(4096, 4096), empty(4096), Add(x))
        packed = Packed(
            empty(64, 512, dtype=torch.uint8), empty(64, 8), empty(64, 8, dtype=torch.int8)
        )
        backend.in_proj(empty(rows, 1024), packed)
        routing = backend.route(empty(rows, 8, dtype=torch.float32), 2, True)
        backend.experts(x, norm, empty(8, 1024, 4096), empty(8, 4096, 512), act, routing, Add(x))
        mxfp4 = Packed(empty(8, 128, 64, dtype=torch.uint8), empty(8, 128, 4, dtype=torch.uint8))
        down, x = Packed(mxfp4.codes[..., :32], mxfp4.scales[..., :2]), empty(rows, 128)
        backend.experts(x, None, mxfp4, down, act, routing, None, (empty(8, 128),) * 2)
    batch, _ = batch_of(torch.device("cpu"), [(5, 1)], [(0, 9)], padded=True)
    ids = backend.resolve_tokens(batch.device.positions, batch.device.slots)
    backend.embed(ids, empty(10, 4096), 1.0)
    rotation = backend.rotation(ids, empty(64, dtype=torch.float32), 1.0)
    qk_norm = Norm(empty(128), None, 1e-5)
    prep, cache = QKPrep(qk_norm, qk_norm, None, rotation), LayerCache(*empty(2, 8, 64, 128))
    backend.attention(empty(16, 48 * 128), prep, AttentionSpec(32, 8, 128, 0.1), cache, batch)
    chained = replace(batch, shape=batch.shape._replace(chained=True))
    backend.attention(empty(16, 48 * 128), prep, AttentionSpec(32, 8, 128, 0.1), cache, chained)
    latent = Latent(16, 128, 128, 0.1, Norm(empty(512), None, 1e-5), rotation[:, :64], True, None)
    latent, cache = latent._replace(weight=empty(4096, 512)), LayerCache(empty(1, 64, 576), None)
    backend.latent_attention(empty(16, 16 * 192), empty(16, 576), latent, cache, batch)
    backend.route_groups(rotation, Groups(rotation[0], 8, 8, 4, True, 2.5))
    real = empty(16, dtype=torch.float32)
    draw = SamplingBatch(real, ids, real, real, ids, ids, ids)
    backend.sample(empty(16, 50000, dtype=torch.float32), draw, True, ids)
    batch = recurrent_cases.batch_of("cpu", [(1, 0, 0)], [(15, -1, 1)])
    qkv = backend.convolve(empty(16, 128), Convolution(empty(128, 1, 4)), empty(2, 3, 128), batch)
    rule = DeltaRule(1, real[:2], real[:2], Norm(empty(32), None, 1e-6))
    state = empty(2, 2, 32, 32, dtype=torch.float32)
    backend.delta_rule(qkv, empty(16, 64), empty(16, 4), rule, state, batch)
    return backend.gpu.compiled


def before_the_wait(kernel):
    """The pointer arguments that some path reads, and those that it writes, before any wait."""
    names = [name for name, kind in kernel.src.signature.items() if kind != "constexpr"]
    pointers = {name for name in names if kernel.src.signature[name].startswith("*")}
    lines = [line.split("//")[0].strip() for line in kernel.asm["ptx"].splitlines()]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    origins = {}
    for line in lines * 2:  # twice, for values that come around a loop
        registers = re.findall(r"%rd\d+", line)
        if parameter := re.search(r"ld\.param.*_param_(\d+)\]", line):
            if registers and int(parameter[1]) < len(names):
                origins[registers[0]] = {names[int(parameter[1])]} & pointers
        elif re.match(r"\S+\s+%rd\d+,", line) and "global" not in line:
            sources = [origins.get(register, set()) for register in registers]
            origins[registers[0]] = set().union(*sources)
    read, written, seen, paths = set(), set(), set(), [0]
    while paths:
        i = paths.pop()
        while i < len(lines) and i not in seen and "griddepcontrol.wait" not in lines[i]:
            seen.add(i)
            line = lines[i]
            if ".global" in line and (address := re.search(r"\[\s*(%rd\d+)", line)):
                touched = origins.get(address[1]) or {"an unknown address"}
                (written if re.search(r"\b(st|atom|red)\.", line) else read).update(touched)
            if jump := re.search(r"\bbra(\.uni)?\s+(\S+);", line):
                paths.append(labels[jump[2]])
            if re.match(r"bra\b|ret;", line):
                break
            i += 1
    return read, written


@pytest.mark.slow
def test_before_its_wait_a_kernel_reads_only_constants_and_writes_nothing(backend_for):
    early = {}
    for kernel in launch_everything(backend_for(90, 227 << 10)):
        read, written = before_the_wait(kernel)
        assert "griddepcontrol.wait" in kernel.asm["ptx"], kernel.name
        assert not written, kernel.name
        assert read <= WEIGHTS | COPIED_IN | ALSO.get(kernel.name, set()), kernel.name
        early.setdefault(kernel.name, set()).update(read)
    assert "weight" in early["_gemv"] and "weight" in early["_gemm"]


def test_the_reader_sees_loads_hoisted_above_a_wait_inside_a_loop(backend_for):
    @triton.jit
    def racy(x, weight, out, HOPPER: tl.constexpr):
        at = tl.arange(0, 64)[:, None] * 1024 + tl.arange(0, 64)[None, :]
        total = tl.zeros((64, 64), tl.float32)
        for k in range(0, 1024, 64):
            w = tl.load(weight + at + k)
            tl.extra.cuda.gdc_wait()
            total += tl.dot(tl.load(x + at + k), w)
        tl.store(out + at, total)

    gpu, x = backend_for(90, 227 << 10).gpu, torch.empty(16, dtype=torch.bfloat16)
    gpu.launch(racy, (1,), x, x, x, num_stages=3)
    assert "x" in before_the_wait(gpu.compiled[0])[0]


@pytest.mark.slow
def test_older_gpus_get_no_hopper_instruction_and_fit_their_shared_memory(backend_for):
    for kernel in launch_everything(backend_for(86, 99 << 10)):
        assert not re.search(r"griddepcontrol|cp\.async\.bulk|wgmma", kernel.asm["ptx"])
        assert kernel.metadata.shared <= 99 << 10, kernel.name
