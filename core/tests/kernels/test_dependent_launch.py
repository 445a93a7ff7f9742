"""Programmatic dependent launch (PDL): check in the PTX what each kernel does before it waits."""

import os
import re
from itertools import product

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton does not exist on this platform")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

import triton.language as tl  # noqa: E402

import compile_cases as cases  # noqa: E402
from compile_cases import backend_for  # noqa: E402

WEIGHTS = {"weight", "bias", "gamma", "beta", "branch_gamma", "branch_beta", "q_gamma", "k_gamma"}
WEIGHTS |= {"scales", "zeros", "a_log", "dt_bias", "lora_up"}
COPIED_IN = {"tokens", "positions", "slots", "decoding", "row_starts", "lengths", "page_starts"}
COPIED_IN |= {"pages", "temperatures", "seeds_low", "seeds_high", "states_in", "states_out"}
COPIED_IN |= {"links", "group_starts", "group_rows", "shared_pages"}
ROUTED = {"expert_ids", "expert_weights"}
ALSO = {"_decode": {"keys", "values"}, "_gemv": ROUTED, "_quant_gemv": ROUTED}
ALSO |= {"_delta_decode": {"state"}}


def launch_everything(backend):
    for rows, kind in product([1, 20], ["dense", "int4", "mxfp4"]):
        cases.in_proj(backend, rows, 8192, 4096, kind, norm="rms")
        cases.out_proj(backend, rows, 4096, 4096, kind)
        cases.moe(backend, rows, kind)
    for phase in "decode", "cascade", "verify", "prefill":
        cases.attention(backend, phase, 128)
        cases.biased(backend, phase, 192, 128)
    for phase in "decode", "prefill":
        cases.shared_kv(backend, phase, 512, "q")
    cases.attention(backend, "long prefill", 128)
    cases.attention(backend, "large cascade", 128, sequences=8)
    cases.in_proj(backend, 1024, 8192, 4096)
    for rows in 32, 1024:
        cases.lora(backend, rows, 128)
    cases.mla(backend, "decode", 16, gate=1)
    cases.delta_net(backend, 128)
    cases.sparse(backend, "decode")
    cases.small_kernels(backend)
    backend.fp8_activations = True
    cases.in_proj(backend, 20, 8192, 4096, "fp8")
    backend.gpu.batch_invariant = True
    cases.attention(backend, "decode", 128)
    cases.delta_net(backend, 128)
    return backend.gpu.compiling


def tma_before_the_wait(kernel):
    """The PTX hands the producer its descriptors through shared memory, so this reads the IR."""
    ir = kernel.asm["ttgir"]
    names = re.findall(r"%(\w+)", re.search(r"ttg\.warp_specialize\((.*?)\)", ir)[1])
    header, _, body = ir.partition("partition0(")[2].partition("\n")
    sources = dict(zip(re.findall(r"%(\w+):", header), names, strict=True))
    early = body.partition("griddepcontrol.wait")[0]
    copied = re.findall(r"async_tma_copy_global_to_local %(\w+)", early)
    return {sources[name] for name in copied} or {"an unknown address"}


def before_the_wait(kernel):
    """The pointer arguments that some path reads, and those that it writes, before any wait."""
    names = []
    for name, kind in kernel.src.signature.items():
        block = re.match(r"tensordesc<\w+\[(.*?)\]", kind)  # a size and a stride follow, by axis
        names += [name] * (1 + 2 * len(block[1].split(",")) if block else kind != "constexpr")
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
    # In a warp-specialised kernel, workers sleep until the main warps send them through a `brx`.
    waits_before_workers = "griddepcontrol.wait" in kernel.asm["ttgir"].split("warp_specialize")[0]
    read, written, seen, paths = set(), set(), set(), [0]
    while paths:
        i = paths.pop()
        while i < len(lines) and i not in seen and "griddepcontrol.wait" not in lines[i]:
            seen.add(i)
            line = lines[i]
            if "cp.async.bulk.tensor" in line:
                read |= tma_before_the_wait(kernel)
            elif ".global" in line and (address := re.search(r"\[\s*(%rd\d+)", line)):
                touched = origins.get(address[1]) or {"an unknown address"}
                (written if re.search(r"\b(st|atom|red)\.", line) else read).update(touched)
            if jump := re.search(r"\bbra(\.uni)?\s+(\S+);", line):
                paths.append(labels[jump[2]])
            if (table := re.match(r"brx\.idx.*, (\S+);", line)) and not waits_before_workers:
                targets = "".join(lines[lines.index(f"{table[1]}: .branchtargets") + 1 : i])
                paths += [labels[target] for target in targets.partition(";")[0].split(",")]
            if re.match(r"br[ax]\b|ret;", line):
                break
            i += 1
    return read, written


@pytest.mark.slow
def test_before_its_wait_a_kernel_reads_only_constants_and_writes_nothing():
    early = {}
    for kernel in launch_everything(backend_for(90)):
        read, written = before_the_wait(kernel)
        assert "griddepcontrol.wait" in kernel.asm["ptx"], kernel.name
        assert not written, kernel.name
        assert read <= WEIGHTS | COPIED_IN | ALSO.get(kernel.name, set()), kernel.name
        early.setdefault(kernel.name, set()).update(read)
    assert all("weight" in early[name] for name in ("_gemv", "_gemm", "hopper_gemm"))


@pytest.mark.parametrize("kind", ["dense", "int4", "fp8"])
def test_a_gemm_does_not_overlap_the_kernel_that_dequantises_its_weight(kind):
    backend, launches = backend_for(90), []
    backend.gpu.compile_only = launches.append
    cases.in_proj(backend, 1024, 512, 256, kind)
    overlaps = {call.func.__self__.__name__: call.keywords["launch_pdl"] for call in launches}
    assert overlaps["hopper_gemm"] == ("_dequantise" not in overlaps) == (kind == "dense")


def test_the_ptx_check_sees_loads_hoisted_above_a_wait_inside_a_loop():
    @triton.jit
    def racy(x, weight, out, PDL: tl.constexpr):
        at = tl.arange(0, 64)[:, None] * 1024 + tl.arange(0, 64)[None, :]
        total = tl.zeros((64, 64), tl.float32)
        for k in range(0, 1024, 64):
            w = tl.load(weight + at + k)
            tl.extra.cuda.gdc_wait()
            total += tl.dot(tl.load(x + at + k), w)
        tl.store(out + at, total)

    gpu, x = backend_for(90).gpu, torch.empty(16, dtype=torch.bfloat16)
    gpu.launch(racy, (1,), x, x, x, num_stages=3)
    assert "x" in before_the_wait(gpu.compiling[0])[0]
