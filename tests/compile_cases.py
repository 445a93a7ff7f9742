"""Compiling the Triton kernels for any GPU without one, and calls at real models' sizes."""

import re
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import recurrent_cases
from archzoo.kernels.specs import (
    Act,
    Add,
    AttentionSpec,
    ChosenKeys,
    Convolution,
    DeltaRule,
    Groups,
    Latent,
    LayerCache,
    LogitEdits,
    LoraUpdate,
    Norm,
    Packed,
    QKPrep,
    Routing,
    SamplingBatch,
    TopK,
)
from archzoo.kernels.triton.attention.sparse import attend as attend_sparse
from archzoo.kernels.triton.backend import TritonBackend
from archzoo.kernels.triton.gpu import Gpu
from archzoo.kernels.triton.matmul.lora import expand
from attention_cases import batch_of

# By compute capability: SMs, and the most shared memory for one thread block.
GPUS = {
    80: (108, 163 << 10),  # A100
    86: (82, 99 << 10),  # RTX 3090
    89: (128, 99 << 10),  # RTX 4090
    90: (132, 227 << 10),  # H100
    100: (148, 227 << 10),  # B200
    120: (170, 99 << 10),  # RTX 5090
}
BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
SWIGLU = Act("silu", gated=True)
# The first compute capability that has these PTX instructions.
SINCE = {r"e4m3": 89, r"griddepcontrol|cp\.async\.bulk": 90}


class CompilingGpu(Gpu):
    """Compiles what it is asked to launch, into `compiling`. It stands in for Triton's driver."""

    def launch(self, *args, **options):
        with mock.patch.object(triton.runtime.driver, "_active", self):
            super().launch(*args, **options)

    def get_current_device(self):
        return f"sm_{self.capability}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def backend_for(capability, batch_invariant=False):
    backend = TritonBackend(torch.device("cpu"), batch_invariant)
    gpu = CompilingGpu(capability, *GPUS[capability], backend.gpu.counters, batch_invariant)
    gpu.compiling, gpu.compile_only = [], lambda compile_: gpu.compiling.append(compile_())
    backend.gpu = gpu
    return backend


def assert_fit(gpu, count=1):
    """At least `count` kernels were compiled, and each could launch on this GPU."""
    capability = gpu.capability
    assert len(gpu.compiling) >= count
    for kernel in gpu.compiling:
        ptx, metadata = kernel.asm["ptx"], kernel.metadata
        assert f".target sm_{capability}" in ptx
        assert metadata.shared <= GPUS[capability][1], kernel.name
        assert (metadata.tmem_size or 0) <= 512, kernel.name  # columns of sm_100's tensor memory
        assert metadata.launch_pdl == ("griddepcontrol.wait" in ptx) == (capability >= 90)
        for instructions, since in SINCE.items():
            assert capability >= since or not re.search(instructions, ptx), kernel.name


def empty(*shape, dtype=BF16):
    """Never written, so it takes no memory."""
    return torch.empty(shape, dtype=dtype)


def weight_of(kind, *shape, dtype=BF16):
    *leading, width = shape
    if kind == "dense":
        return empty(*shape, dtype=dtype)
    if kind == "mxfp4":
        return Packed(*(empty(*leading, width // n, dtype=torch.uint8) for n in (2, 32)))
    if kind == "nvfp4":
        codes, by_row = (
            empty(*leading, width // 2, dtype=torch.uint8),
            empty(*leading, 1, dtype=FP32),
        )
        return Packed(codes, empty(*leading, width // 16, dtype=FP8), row_scales=by_row)
    if kind in ("int4", "awq"):  # AWQ's scales are fp16 in any model, which takes another path
        codes, scales = empty(*leading, width // 2, dtype=torch.uint8), (*leading, width // 128)
        zeros = empty(*scales, dtype=torch.int8)
        return Packed(codes, empty(*scales, dtype=FP16 if kind == "awq" else dtype), zeros)
    if kind == "int8":
        return Packed(empty(*shape, dtype=torch.int8), empty(*leading, 1, dtype=dtype))
    groups = 1 if kind == "fp8 by row" else width // 128
    return Packed(empty(*shape, dtype=FP8), empty(*leading, groups, dtype=FP32))


def step(phase, sequences=1):
    """A padded batch: of "decode", "[large] cascade", "verify" or "[long] prefill"."""
    prefills = {"prefill": [(0, 64)], "long prefill": [(0, 512)]}.get(phase, [])
    decodes = [] if prefills else [(5, 1)] * sequences
    batch, _ = batch_of(torch.device("cpu"), decodes, prefills, padded=True)
    cascade = {"cascade": "cascade" in phase, "few_groups": phase == "large cascade"}
    return replace(batch, shape=batch.shape._replace(chained=phase == "verify", **cascade))


def in_proj(backend, rows, outputs, width, kind="dense", dtype=BF16, norm=None, act=SWIGLU):
    """`norm` is "rms" or "layer"."""
    x, gain = empty(rows, width, dtype=dtype), empty(width, dtype=dtype)
    norm = norm and Norm(gain, gain if norm == "layer" else None, 1e-5, norm == "layer")
    backend.in_proj(x, weight_of(kind, outputs, width, dtype=dtype), None, norm, act, act is None)


def out_proj(backend, rows, outputs, width, kind="dense", dtype=BF16):
    weight, bias = weight_of(kind, outputs, width, dtype=dtype), empty(outputs, dtype=dtype)
    add = Add(empty(rows, outputs, dtype=dtype))
    backend.out_proj(empty(rows, width, dtype=dtype), weight, bias, add)


def lora(backend, rows, rank, dtype=BF16):
    foreign = empty(rows, rank, dtype=torch.bool)
    x, down, up = (empty(*s, dtype=dtype) for s in [(rows, 4096), (rank, 4096), (28672, rank)])
    update = LoraUpdate(backend.lora_shrink(x, down, None, foreign), up)
    if rows > 128:  # cuBLAS would run here
        expand(backend.gpu, empty(rows, 28672, dtype=dtype), update, SWIGLU)
    else:
        backend.lora_proj(x, empty(28672, 4096, dtype=dtype), None, None, SWIGLU, update, False)


def moe(backend, rows, kind="dense", dtype=BF16, experts=8, hidden=2048, width=768):
    x, routing = empty(rows, hidden, dtype=dtype), (torch.int32, FP32)
    routing = Routing(*(empty(rows, 2, dtype=d) for d in routing))
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    weights = [weight_of(kind, *shape, dtype=dtype) for shape in shapes]
    biases = tuple(empty(*shape[:2], dtype=dtype) for shape in shapes)
    norm = Norm(empty(hidden, dtype=dtype), None, 1e-5)
    backend.experts(x, norm, *weights, SWIGLU, routing, Add(x), biases)


def attention(backend, phase, head_dim, dtype=BF16, cache=None, group=16, sequences=1, **scoring):
    batch, norm = step(phase, sequences), Norm(empty(head_dim, dtype=dtype), None, 1e-5)
    prep = QKPrep(norm, norm, None, empty(batch.shape.rows, head_dim, dtype=FP32))
    spec = AttentionSpec(8 * group, 8, head_dim, 0.1, **scoring)
    qkv = empty(batch.shape.rows, 8 * (group + 2) * head_dim, dtype=dtype)
    kv = LayerCache(*empty(2, 8, 64, head_dim, dtype=cache or dtype))
    backend.attention(qkv, prep, spec, kv, batch)


def shared_kv(backend, phase, head_dim, parts, dtype=BF16, cache=None, group=8):
    """Normed values and these projected `parts`, in a cache whose slots are 512 apart."""
    batch, norm = step(phase, 2), Norm(empty(head_dim, dtype=dtype), None, 1e-5)
    rotation = empty(batch.shape.rows, head_dim, dtype=FP32)
    prep = QKPrep(norm, norm, None, rotation, v_norm_eps=1e-6, parts=parts)
    qkv = empty(batch.shape.rows, 2 * (group + len(parts) - 1) * head_dim, dtype=dtype)
    kv = LayerCache(*empty(2, 2, 64, 512, dtype=cache or dtype)[..., :head_dim])
    backend.attention(qkv, prep, AttentionSpec(2 * group, 2, head_dim, 1.0), kv, batch)


def biased(backend, phase, head_dim, value_dim, dtype=BF16, cache=None):
    """Values of another size, and a distance bias and sinks for each row."""
    batch = step(phase, 2)
    rows, sizes = batch.shape.rows, [head_dim, value_dim]
    per_row = {"sinks": empty(rows, 64, dtype=dtype)}
    per_row["distance_bias"] = empty(rows, 64, 1024, dtype=dtype)
    spec = AttentionSpec(64, 8, head_dim, 0.1, value_dim=value_dim, **per_row)
    qkv = empty(rows, 72 * head_dim + 8 * value_dim, dtype=dtype)
    kv = LayerCache(*empty(8, 64, sum(sizes), dtype=cache or dtype).split(sizes, 2))
    backend.attention(qkv, QKPrep(), spec, kv, batch)


def mla(
    backend,
    phase,
    heads,
    dtype=BF16,
    cache=None,
    kind="dense",
    dims=(128, 64, 128),
    lora=0,
    gate=0,
    rank=512,
):
    """`dims` are a head's NoPE, RoPE and value sizes; by default DeepSeek-V3's.

    With `gate` columns for each head, it has every option, and no RoPE.
    """
    batch, (nope, rope, value) = step(phase), dims
    rows, outputs = batch.shape.rows, heads * (nope + value)
    norm, rotation = Norm(empty(rank, dtype=dtype), None, 1e-5), empty(rows, rope, dtype=FP32)
    weight = weight_of(kind, outputs, rank, dtype=dtype)
    adapter = (empty(lora, rank, dtype=dtype), empty(outputs, lora, dtype=dtype)) if lora else None
    spec = Latent(heads, nope, rope, value, 0.1, norm, rotation, True, weight, adapter)
    if gate:
        spec = spec._replace(rotation=None, window=512, sinks=empty(heads, dtype=FP32))
        factors = empty(rows, dtype=FP32), empty(rows, heads * gate, dtype=dtype)
        spec = spec._replace(query_scale=factors[0], gate=factors[1])
    q, kv = empty(rows, heads * (nope + rope), dtype=dtype), empty(rows, rank + rope, dtype=dtype)
    memory = LayerCache(empty(1, 64, rank + rope, dtype=cache or dtype), None)
    backend.latent_attention(q, kv, spec, memory, batch)


def delta_net(backend, size, dtype=BF16):
    batch, heads = recurrent_cases.batch_of("cpu", [(1, 0, 0)], [(15, -1, 1)]), 32
    channels, per_head = 2 * heads * size, empty(heads, dtype=FP32)
    conv = Convolution(empty(channels, 1, 4, dtype=dtype), act=Act("silu"))
    x, past = empty(16, channels, dtype=dtype), empty(2, 3, channels, dtype=dtype)
    rule = DeltaRule(heads // 2, per_head, per_head, Norm(empty(size, dtype=dtype), None, 1e-6))
    gates = empty(16, heads * size, dtype=dtype), empty(16, 2 * heads, dtype=dtype)
    state = empty(2, heads, size, size, dtype=FP32)
    backend.delta_rule(backend.convolve(x, conv, past, batch), *gates, rule, state, batch)


def small_kernels(backend):
    """Those without a matmul."""
    ids, floats = empty(16, dtype=torch.int32), empty(16, dtype=FP32)
    backend.resolve_tokens(ids, ids)
    for kind in "dense", "int4":
        backend.embed(ids, weight_of(kind, 10, 4096), 1.0, BF16)
    backend.rotation(ids, empty(64, dtype=FP32), 1.0)
    backend.activate(empty(16, 8192), SWIGLU)
    backend.multiply(empty(16, 4096), empty(16, 1))
    logits = empty(16, 256, dtype=FP32)
    backend.route(logits, 8, True)
    backend.route_groups(logits, Groups(logits[0], 8, 8, 4, True, 2.5))
    counts, biases = empty(2, 50000, dtype=torch.int32), empty(2, 50000, dtype=FP32)
    unread, bitmask = empty(2, 16, dtype=torch.int32), empty(2, 1563, dtype=torch.int32)
    edits = LogitEdits(ids, ids, ids, floats, floats, floats, unread, ids, counts, biases, bitmask)
    backend.edit_logits(empty(16, 50000, dtype=FP32), edits)
    draw = SamplingBatch(floats, ids, floats, floats, ids, ids, ids)
    backend.sample(empty(16, 50000, dtype=FP32), draw, True, ids)


def sparse(backend, phase, dtype=BF16):
    """DeepSeek-V3.2's MLA and MiniMax-M3's GQA, from the indexer's keys and scores on."""
    batch = step(phase)
    rows, lengths = batch.shape.rows, batch.by_row()[1]
    backend.store_rows(empty(rows, 128, dtype=dtype), empty(4, 64, 128, dtype=dtype), 1, batch)
    for rule, sizes, v_dim in (
        (TopK(2048), (128, 1, 576), 512),
        (TopK(16, 128, 4), (64, 4, 128), 128),
    ):
        ids = empty(rows, rule.heads, rule.columns, dtype=torch.int32)
        backend.top_keys(empty(rows, rule.heads, 64, dtype=FP32), lengths, rule, ids)
        spec = AttentionSpec(*sizes, 0.1, chosen=ChosenKeys(ids, rule))
        q, keys = empty(rows, *sizes[::2], dtype=dtype), empty(sizes[1], 64, sizes[2], dtype=dtype)
        cache = LayerCache(keys, keys if v_dim == sizes[2] else keys[..., :0])
        attend_sparse(backend.gpu, q, spec, cache, batch, q[..., :v_dim])
