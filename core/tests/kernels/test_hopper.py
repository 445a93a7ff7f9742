"""The warp-specialised kernels, which the interpreter cannot run."""

from array import array

import pytest
import torch

from archzoo.engine.runner.cuda_graphs import pad
from archzoo.engine.runner.inputs import InputBuffers, shape_of
from archzoo.engine.runner.shared_prefixes import PrefixGroup
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import Act, Add, LayerCache, Packed, PartialRouting
from attention_cases import PAGE, check_attention, first_rows, layer_of
from engine_watch import sequence_of

pytestmark = pytest.mark.gpu
TORCH = TorchBackend()


@pytest.fixture(params=["bfloat16", "float16"])
def hopper(request, make_rig, monkeypatch):
    """A rig that notes the kernels that it launches."""
    rig = make_rig("cuda", getattr(torch, request.param))
    gpu, launch, rig.launched = rig.backend.gpu, rig.backend.gpu.launch, set()
    if not gpu.warp_specialises:
        pytest.skip("needs sm_90")

    def noting(kernel, *arguments, **options):
        rig.launched.add(kernel.__name__)
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(gpu, "launch", noting)
    return rig


@pytest.mark.parametrize(
    "layer",
    [
        {"sizes": (8, 2, 128), "pairs": 64},
        {"sizes": (7, 1, 64), "pairs": 16, "sinks": True},
        {"sizes": (2, 2, 128), "norm": "shared"},
    ],
    ids=["four to one", "seven to one, with sinks", "one to one"],
)
def test_prefill_with_nan_in_all_padding_and_unused_cache(hopper, layer):
    for sequences in [
        ([], [(0, 1000)]),
        ([], [(1536, 512)]),
        ([(70, 1), (5, 1)], [(0, 1), (700, 333), (127, 2), (64, 64), (0, 129), (300, 1)]),
    ]:
        check_attention(hopper, hopper.backend, sequences, layer)
    assert "_hopper_prefill" in hopper.launched and "_prefill" not in hopper.launched


@pytest.mark.parametrize(
    ("layer", "members"),
    [
        ({"sizes": (32, 8, 128), "pairs": 64}, {62: 100}),
        ({"sizes": (7, 1, 64), "sinks": True}, {33: 21, 1: 2, 4: 19, 9: 3, 0: 2}),
        ({"sizes": (40, 40, 128)}, {3: 130, 5: 9}),
    ],
    ids=["one group", "four groups", "more tiles than SMs"],
)
def test_cascade(hopper, layer, members):
    """`members` is each group's size, by its shared pages. The groups' rows are interleaved."""
    kinds = sorted((i, shared) for shared, count in members.items() for i in range(count))
    prefixes, chunks = {n: range(sum(m for m in members if m < n), 200)[:n] for n in members}, []
    for row, (_, shared) in enumerate(kinds):
        seq = sequence_of(length := shared * PAGE + 1 + row % PAGE)
        seq.tables = [array("i", [*prefixes[shared], 100 + row])]
        chunks.append(Chunk(seq, length - 1, length, True))
    plan, rows = Plan(chunks, []), len(chunks)
    groups = [PrefixGroup(n, [i for i, k in enumerate(kinds) if k[1] == n]) for n in members if n]
    shapes = shape_of(plan), pad(shape_of(plan))._replace(cascade=True, few_groups=True)
    plain, cascade = (
        InputBuffers(hopper.device, 256, 64, PAGE).send(plan, shape, None, groups).batch
        for shape in shapes
    )
    prep, spec = layer_of(hopper, cascade.shape.rows, **layer)
    qkv = hopper.random(cascade.shape.rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
    qkv[rows:] = torch.nan
    memory = hopper.random(2, spec.kv_heads, 256 * PAGE, spec.head_dim)
    real, cache = hopper.widen(first_rows(prep, rows)), LayerCache(*memory.float())
    reference = TORCH.attention(qkv[:rows].float(), real, spec, cache, plain)
    ours = hopper.backend.attention(qkv, prep, spec, LayerCache(*memory), cascade)
    hopper.check(ours[:rows], reference)
    assert "_hopper_cascade" in hopper.launched


@pytest.mark.parametrize(
    ("rows", "outputs", "width", "act"),
    [
        (40, 8200, 1096, Act("silu", True)),
        (100, 4096, 4096, None),
        (120, 50257, 256, None),
        (128, 6144, 2048, Act("gelu")),
        (3001, 1000, 328, Act(1.702, True, 7.0, 1.0)),
        (3001, 1000, 328, Act("silu", True, 0.5, limit_after=True)),
        (3001, 1000, 328, Act("silu", True, soft_caps=(0.5, 0.8))),
        (5000, 16384, 1024, Act("silu", True)),
        (1112, 21504, 4096, Act("relu2")),
    ],
)
def test_gemm(hopper, rows, outputs, width, act):
    x, weight = hopper.random(rows, width), hopper.random(outputs, width, scale=width**-0.5)
    arguments = (
        x,
        weight,
        hopper.random(outputs) if outputs % 128 else None,
        None,
        act,
        outputs > 5e4,
    )
    hopper.check(hopper.backend.in_proj(*arguments), TORCH.in_proj(*hopper.widen(arguments)))
    assert hopper.launched == {"hopper_gemm"}


@pytest.mark.parametrize(("rows", "outputs", "width"), [(20, 2880, 4104), (128, 4096, 14336)])
def test_gemm_with_split_k(hopper, rows, outputs, width):
    x, weight = hopper.random(rows, width), hopper.random(outputs, width, scale=width**-0.5)
    arguments = x, weight, hopper.random(outputs), Add(hopper.random(rows, outputs))
    hopper.check(hopper.backend.out_proj(*arguments), TORCH.out_proj(*hopper.widen(arguments)))
    assert len(hopper.backend.out_proj(*arguments[:3], None)) > 1
    assert hopper.launched == {"hopper_gemm", "_add_norm"}


def four_bit(rig, kind, *shape):
    """`kind` is "mxfp4", or int4's group size and whether it has zero points."""

    def integers(low, high, columns, dtype=torch.uint8):
        values = torch.randint(low, high, (*shape[:-1], columns), generator=rig.generator)
        return values.to(rig.device, dtype)

    width = shape[-1]
    if kind == "mxfp4":
        return Packed(integers(0, 256, width // 2), integers(118, 122, width // 32))
    groups = width // kind[0]
    scales = integers(8, 16, groups, rig.dtype) / 2048
    zeros = integers(6, 11, groups, torch.int8) if kind[1] else None
    return Packed(integers(0, 256, width // 2), scales, zeros)


@pytest.mark.parametrize(
    ("rows", "outputs", "width", "kind"),
    [
        (2, 1000, 320, (64, True)),
        (8, 20000, 2880, "mxfp4"),
        (32, 28672, 1024, (128, True)),
        (50, 4096, 2176, (128, False)),
        (200, 20000, 192, (192, True)),
        (20, 600, 2880, "mxfp4"),
    ],
)
def test_gemm_on_4_bit_weights(hopper, rows, outputs, width, kind):
    x, weight = hopper.random(rows, width), four_bit(hopper, kind, outputs, width)
    for act in None, Act("silu", True):
        arguments = x, weight, hopper.random(outputs), None, act
        hopper.check(hopper.backend.in_proj(*arguments), TORCH.in_proj(*hopper.widen(arguments)))
    arguments = x, weight, hopper.random(outputs), Add()
    hopper.check(hopper.backend.out_proj(*arguments), TORCH.out_proj(*hopper.widen(arguments)))
    assert ("hopper_gemm" in hopper.launched) == (kind != "mxfp4" or x.dtype == torch.bfloat16)


@pytest.mark.parametrize("rows", [100, 256])
def test_a_4_bit_head(hopper, rows):
    """An fp32 result leaves the least shared memory for the pipeline."""
    weight = four_bit(hopper, (128, True), 50257, 1024)
    arguments = hopper.random(rows, 1024), weight, None, None, None, True
    hopper.check(hopper.backend.in_proj(*arguments), TORCH.in_proj(*hopper.widen(arguments)))
    assert "hopper_gemm" in hopper.launched


def test_a_weight_that_was_dequantised_just_before(hopper):
    """The stream is kept busy, so that the launches queue up and would overlap."""
    x, act = hopper.random(1024, 256), Act("silu", True)
    weights = [four_bit(hopper, (64, True), 512, 256) for _ in range(4)]
    hopper.backend.in_proj(x, weights[-1], act=act)
    torch.cuda._sleep(10**8)
    results = [hopper.backend.in_proj(x, weight, act=act) for weight in weights]
    for weight, ours in zip(weights, results, strict=True):
        hopper.check(ours, TORCH.in_proj(x.float(), weight, act=act))
    assert hopper.launched == {"_dequantise", "hopper_gemm"}


@pytest.mark.parametrize("rows", [9, 30, 60, 1500])
@pytest.mark.parametrize("kind", ["mxfp4", (64, True)], ids=str)
def test_experts(hopper, rows, kind):
    """Expert 4 is chosen by nobody, and expert 2 is another rank's."""
    shapes = (12, 384, 320), (12, 320, 192)
    weights = [four_bit(hopper, kind, *shape) for shape in shapes]
    logits = hopper.random(rows, 12, dtype=torch.float32)
    logits[:, 4] = -100
    ids, shares = TORCH.route(logits, 3, True)
    routing = PartialRouting(ids.masked_fill(ids == 2, -1), shares.masked_fill(ids == 2, 0))
    biases = tuple(hopper.random(*shape[:2], scale=0.3) for shape in shapes)
    x, act = hopper.random(rows, 320), Act("silu", True)
    arguments = x, None, *weights, act, routing, Add(), biases
    hopper.check(hopper.backend.experts(*arguments), TORCH.experts(*hopper.widen(arguments)))
    assert ("hopper_gemm" in hopper.launched) == (kind != "mxfp4" or x.dtype == torch.bfloat16)
