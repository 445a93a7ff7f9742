import pytest
import torch

from archzoo.kernels.specs import ChosenKeys, Groups, Latent, LayerCache, Norm, TopK
from archzoo.quant.quantiser import parse_quantize
from attention_cases import PAGE, PAGES, TORCH, batch_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on padding rows

# Heads, and the sizes of a key's NoPE part, its RoPE part, a value and the latent.
ODD, EVEN, PUBLISHED = (3, 24, 6, 20, 40), (2, 16, 16, 16, 64), (128, 128, 64, 128, 512)
MIXED = [(70, 1)], [(0, 5), (60, 9)]


def layer_of(rig, rows, sizes, interleaved=False, quantize=None, adapter=0, edit=None):
    heads, nope_dim, rope_dim, value, rank = sizes
    weight = rig.random(heads * (nope_dim + value), rank, scale=rank**-0.5)
    lora = rig.random(adapter, rank, scale=0.1), rig.random(len(weight), adapter, scale=0.2)
    if quantize:
        weight = parse_quantize(quantize).pack(weight, rig.device, rig.dtype)
    angles = rig.random(rows, rope_dim // 2, scale=3, dtype=torch.float32)
    norm = Norm(rig.random(rank, scale=0.3) + 1, None, 0.05)
    rotation, scale = torch.cat([angles.cos(), angles.sin()], 1), (nope_dim + rope_dim) ** -0.5
    adapted = lora if adapter else None
    spec = Latent(*sizes[:4], scale, norm, rotation, interleaved, weight, adapted)
    return spec if edit is None else edit(rig, rows, spec)


def every_option(window, by_head, rotates):
    def edit(rig, rows, spec):
        return spec._replace(
            rotation=spec.rotation if rotates else None,
            window=window,
            sinks=rig.random(spec.heads, scale=2) + 1,
            query_scale=rig.random(rows, scale=0.3, dtype=torch.float32) + 1,
            gate=rig.random(rows, spec.heads * (1 if by_head else spec.v_dim)).sigmoid(),
        )

    return {"edit": edit}


def inputs_of(rig, rows, spec):
    """`kv` is the last columns of a wider tensor, as it is in a model."""
    q = rig.random(rows, spec.heads * (spec.nope_dim + spec.rope_dim))
    return q, rig.random(rows, 16 + spec.rank + spec.rope_dim)[:, 16:]


def memory_of(rig, cached, spec):
    width = spec.rank + spec.rope_dim
    memory = torch.full((1, PAGES * PAGE, width), torch.nan, device=rig.device, dtype=rig.dtype)
    memory[:, cached] = rig.random(len(cached), width)
    return memory


def check(rig, sequences, sizes, backend=None, **options):
    exact, cached = batch_of(rig.device, *sequences, padded=False)
    batch, rows = batch_of(rig.device, *sequences, padded=True)[0], exact.shape.rows
    spec = layer_of(rig, batch.shape.rows, sizes, **options)
    q, kv = inputs_of(rig, batch.shape.rows, spec)
    q[rows:], kv[rows:] = torch.nan, torch.nan
    memory = memory_of(rig, cached, spec)
    expected = memory.to(torch.float32, copy=True)
    by_row = {name: getattr(spec, name) for name in ("rotation", "query_scale", "gate")}
    unpadded = spec._replace(**{name: x[:rows] for name, x in by_row.items() if x is not None})
    real = rig.widen((q[:rows], kv[:rows], unpadded))
    reference = TORCH.latent_attention(*real, LayerCache(expected, expected[..., :0]), exact)
    cache = LayerCache(memory, memory[..., :0])
    rig.check(
        (backend or rig.backend).latent_attention(q, kv, spec, cache, batch)[:rows], reference
    )
    assert torch.equal(memory.isnan(), expected.isnan())
    rig.check(memory.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize(
    ("sequences", "sizes", "options"),
    [
        pytest.param(([(150, 1)], []), ODD, {"interleaved": True}, id="one split decode"),
        pytest.param(([(64, 1), (63, 1), (0, 1)], []), EVEN, {}, id="decodes at page edges"),
        pytest.param(MIXED, ODD, {"adapter": 32}, id="mixed, with an adapter"),
        pytest.param(([], [(3, 20)]), (1, *EVEN[1:]), {"adapter": 16}, id="a tile of 64, adapted"),
        pytest.param(([], [(13, 7)]), (1, *EVEN[1:]), {"quantize": "fp8"}, id="a split prefill"),
        pytest.param(([(9, 1)], []), (18, 4, 2, 4, 8), {}, id="two tiles of heads"),
        pytest.param(([(9, 1)], []), EVEN, {"quantize": "int4-32"}, id="4 bits"),
        pytest.param(([(9, 1)], []), EVEN, {"quantize": "mxfp4"}, id="MXFP4"),
        pytest.param(([(9, 1)], []), EVEN, {"quantize": "nvfp4"}, id="NVFP4"),
        pytest.param(([(150, 1)], []), ODD, every_option(70, True, False), id="options, split"),
        pytest.param(MIXED, ODD, every_option(3, False, True), id="options, mixed"),
        pytest.param(
            ([], [(30, 7)]), (1, 16, 0, 16, 32), every_option(2, True, False), id="no shared key"
        ),
    ],
)
def test_mla_with_nan_in_all_padding_and_unused_cache(rig, sequences, sizes, options):
    check(rig, sequences, sizes, **options)


@pytest.mark.parametrize(
    ("sequences", "options"),
    [
        (([(2000, 1)], []), {}),
        (([(300, 1), (5, 1), (128, 1)], []), {"quantize": "int4"}),
        (([(70, 1)], [(0, 130), (200, 70)]), {}),
        (([(70, 1)], [(0, 130), (200, 70)]), {"adapter": 16}),
        (([(2000, 1), (5, 1)], []), every_option(700, True, False)),
        (([(70, 1)], [(0, 130), (200, 70)]), every_option(100, False, True)),
    ],
)
def test_the_published_sizes(rig, sequences, options):
    small = rig.dtype == torch.float32  # the interpreter is slow, and so is compiling for fp32
    sizes = (1, 16, 16, 16, 128) if small else PUBLISHED
    check(rig, ([(9, 1)], []) if small else sequences, sizes, interleaved=True, **options)


@pytest.mark.parametrize("sequences", [([(2000, 1), (5, 1)], []), ([(70, 1)], [(0, 130)])])
def test_the_widest_latent(rig, sequences):
    small = rig.device.type == "cpu"
    sizes = (1, 16, 16, 16, 1024) if small else (64, 192, 64, 128, 1024)
    check(rig, ([(9, 1)], []) if small else sequences, sizes, **every_option(512, True, True))


def test_a_chain_of_decodes_and_a_prefill_agree_to_the_bit_when_deterministic(rig):
    """In a chain, each row attends to keys that the rows before it store in the same step."""
    prefill, cached = batch_of(rig.device, [], [(30, 4)], padded=False)
    chain, _ = batch_of(rig.device, [(30 + i, 1) for i in range(4)], [], padded=False)
    chain.device.pages.fill_(int(prefill.host.pages[0]))
    chain.device.slots.copy_(prefill.device.slots)
    spec = layer_of(rig, 4, EVEN)
    inputs, memory = inputs_of(rig, 4, spec), memory_of(rig, cached, spec)

    def run(backend, batch):
        return backend.latent_attention(*inputs, spec, LayerCache(memory.clone(), None), batch)

    exact = run(rig.deterministic(), prefill)
    rig.check(exact, run(TORCH, prefill).float())
    rig.check(run(rig.backend, chain), exact.float())
    if rig.device.type == "cuda":  # NumPy's products make no such promise
        assert torch.equal(run(rig.deterministic(), chain), exact)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_an_fp8_cache(rig, sparse):
    """Signs, gains and quarter turns are chosen so that FP8 holds every vector exactly."""
    batch, cached = batch_of(rig.device, [(40, 1)], [(0, 3)], padded=False)
    spec = layer_of(rig, 4, EVEN)
    gain = spec.norm.weight.to(torch.float8_e4m3fn).to(rig.dtype)
    quarter = (torch.arange(16, device=rig.device) >= 8).float().repeat(4, 1)
    spec = spec._replace(norm=Norm(gain, None, 0.0), rotation=quarter)
    if sparse:
        ids = [[2, 17, 40]], [[0, -1, -1]], [[0, 1, -1]], [[0, 1, 2]]
        ids = torch.tensor(ids, dtype=torch.int32, device=rig.device)
        spec = spec._replace(chosen=ChosenKeys(ids, TopK(3)))
    q, kv = inputs_of(rig, 4, spec)
    kv.sign_()
    ours = memory_of(rig, cached, spec).to(torch.float8_e4m3fn)
    expected = ours.clone()
    wide = rig.widen((q, kv, spec))
    reference = TORCH.latent_attention(*wide, LayerCache(expected, None, 0.25, 0.5), batch)
    cache = LayerCache(ours, ours[..., :0], 0.25, 0.5)
    rig.check(rig.backend.latent_attention(q, kv, spec, cache, batch), reference)
    assert torch.equal(ours.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.one_dtype
@pytest.mark.parametrize(
    ("experts", "rule"),
    [(256, (8, 8, 4, True, 2.5)), (15, (5, 5, 2, False, 0.5)), (6, (3, 1, 1, True, 1.0))],
)
def test_sigmoid_routing(rig, experts, rule):
    """Biases are negative, so that a group left out cannot pass for one that scores zero."""
    logits, spec = (
        rig.random(4, experts, scale=2),
        Groups(rig.random(experts, scale=0.3) - 2, *rule),
    )
    ours, reference = rig.backend.route_groups(logits, spec), TORCH.route_groups(logits, spec)
    assert torch.equal(ours.ids, reference.ids)
    rig.check(ours.weights, reference.weights)


@pytest.mark.one_dtype
def test_a_row_of_garbage_still_gets_distinct_experts_that_exist(rig):
    rows = [[float(value)] * 9 for value in ("nan", "-nan", "inf", "-inf", 0)]
    rows.append([torch.nan, 1.0, -torch.nan] * 3)
    spec = Groups(torch.zeros(9, device=rig.device), 6, 3, 2, True, 1.0)
    for ids in rig.backend.route_groups(torch.tensor(rows, device=rig.device), spec).ids.tolist():
        assert len(set(ids)) == 6 and set(ids) <= set(range(9))
