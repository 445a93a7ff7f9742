from array import array

import pytest
import torch

from archzoo.engine.runner.cuda_graphs import pad
from archzoo.engine.runner.inputs import InputBuffers, shape_of
from archzoo.engine.runner.shared_prefixes import PrefixGroup
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.specs import LayerCache, QKPrep
from attention_cases import (
    BATCHES,
    LAYERS,
    PAGE,
    PAGES,
    TORCH,
    batch_of,
    check_attention,
    first_rows,
    layer_of,
)
from engine_watch import sequence_of


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("sequences", BATCHES)
def test_attention_with_nan_in_all_padding_and_unused_cache(rig, sequences, layer):
    check_attention(rig, rig.backend, BATCHES[sequences], LAYERS[layer])


def test_one_long_sequence_among_short_ones(rig):
    sequences = [(1300, 1), (70, 1), (5, 1)], []
    check_attention(rig, rig.backend, sequences, LAYERS["grouped"], uneven=True)


@pytest.mark.parametrize("layer", ["seven to one, odd size", "twenty to one", "block mask"])
def test_deterministic_attention(rig, layer):
    check_attention(rig, rig.deterministic(), ([(70, 1)], [(60, 9)]), LAYERS[layer])


@pytest.mark.slow
def test_deterministic_decodes_beside_padding(rig):
    backend = rig.deterministic()
    backend.gpu.sm_count = 132
    check_attention(rig, backend, ([(600, 1), (70, 1), (0, 1)], []), {"sizes": (2, 1, 16)})


def assert_same_bits_split_or_not(rig, length, layer):
    """Rows of a prompt's chunk, which one program takes, and the same rows decoding alone."""
    backend, pages = rig.deterministic(), -(-length // PAGE)
    prep, spec = layer_of(rig, 3, **layer)
    qkv = rig.random(3, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
    cache = LayerCache(*rig.random(2, spec.kv_heads, pages * PAGE, spec.head_dim))
    seq = sequence_of(length)
    seq.tables = [array("i", reversed(range(pages)))]

    def batch(plan):
        return InputBuffers(rig.device, 64, pages, PAGE).send(plan, shape_of(plan)).batch

    chunk = batch(Plan([], [Chunk(seq, length - 3, length, True)]))
    whole = backend.attention(qkv, prep, spec, cache, chunk)
    rig.check(whole, TORCH.attention(qkv.float(), rig.widen(prep), spec, rig.widen(cache), chunk))
    # The interpreter multiplies with NumPy's BLAS, which treats a tile's rows unequally.
    for row in (0,) if backend.gpu.interpreted else (0, 2):
        own = {k: v[row:][:1] for k, v in prep._asdict().items() if k in PER_ROW and v is not None}
        alone = batch(Plan([Chunk(seq, length - 3 + row, length - 2 + row, True)], []))
        found = backend.attention(qkv[row:][:1].clone(), prep._replace(**own), spec, cache, alone)
        assert torch.equal(found[0], whole[row]), row


PER_ROW = "rotation", "query_scale"
WIDE_WINDOW = {"sizes": (3, 1, 24), "sinks": True, "window": 600, "soft_cap": 9.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer", [LAYERS["seven to one, odd size"], WIDE_WINDOW], ids=["all", "window"]
)
def test_deterministic_splits_give_a_prefills_bits(rig, layer):
    assert_same_bits_split_or_not(rig, 2 * 512 + 70, layer)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [16_000, 32_769, 170_000])
@pytest.mark.parametrize("sizes", [(32, 8, 128), (16, 2, 256)], ids=str)
def test_deterministic_splits_of_a_long_context(make_rig, length, sizes):
    assert_same_bits_split_or_not(make_rig("cuda", torch.bfloat16), length, {"sizes": sizes})


@pytest.mark.parametrize("sequences", ["one long decode", "mixed"])
def test_an_fp8_cache(rig, sequences):
    """Keys and values are chosen so that FP8 holds them exactly, but for one that is too large."""
    batch, cached = batch_of(rig.device, *BATCHES[sequences], padded=False)
    prep, heads = layer_of(rig, batch.shape.rows, (4, 2, 64))
    qkv = rig.random(batch.shape.rows, 8 * 64).to(torch.float8_e4m3fn).to(rig.dtype)
    qkv[0, -1] = 1000
    memory = torch.full((2, 2, PAGES * PAGE, 64), torch.nan, device=rig.device, dtype=rig.dtype)
    memory[:, :, cached] = rig.random(2, 2, len(cached), 64, scale=3)
    ours, expected = memory.to(torch.float8_e4m3fn), memory.to(torch.float8_e4m3fn)
    reference = TORCH.attention(qkv.float(), prep, heads, LayerCache(*expected, 0.5, 0.25), batch)
    rig.check(
        rig.backend.attention(qkv, prep, heads, LayerCache(*ours, 0.5, 0.25), batch), reference
    )
    assert torch.equal(ours.view(torch.uint8), expected.view(torch.uint8))


CHAINS = {"one, over a page's edge": [(254, 4)], "ragged": [(190, 6), (70, 1), (0, 3), (62, 17)]}


@pytest.mark.parametrize(
    ("chains", "layer"),
    [
        ("one, over a page's edge", "grouped"),
        ("one, over a page's edge", "sinks"),
        ("one, over a page's edge", "twenty to one"),
        ("one, over a page's edge", "slopes"),
        ("ragged", "seven to one, odd size"),
        ("ragged", "window and cap"),
        ("ragged", "block mask"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on padding rows
def test_a_verify_step_gives_what_a_prefill_does(rig, chains, layer):
    """Each of a request's new tokens is given as a decoding sequence, and padding follows."""
    whole, cached = batch_of(rig.device, [], CHAINS[chains], padded=False)
    plan, rows = Plan([], []), whole.shape.rows
    for (old, new), first_page in zip(CHAINS[chains], whole.host.page_starts, strict=False):
        seq = sequence_of(old + new)
        seq.tables = [array("i", whole.host.pages[first_page:][:PAGES])]
        plan.decodes.extend(Chunk(seq, at, at + 1, True) for at in range(old, old + new))
    chained = InputBuffers(rig.device, 32, PAGES, PAGE).send(plan, pad(shape_of(plan))).batch
    prep, heads = layer_of(rig, chained.shape.rows, **LAYERS[layer])
    qkv = rig.random(chained.shape.rows, (heads.heads + 2 * heads.kv_heads) * heads.head_dim)
    qkv[rows:] = torch.nan
    shape = 2, heads.kv_heads, PAGES * PAGE, heads.head_dim
    memory = torch.full(shape, torch.nan, device=rig.device, dtype=rig.dtype)
    memory[:, :, cached] = rig.random(2, heads.kv_heads, len(cached), heads.head_dim)
    expected = LayerCache(*memory.to(torch.float32, copy=True))
    real = rig.widen(first_rows(prep, rows))
    reference = TORCH.attention(qkv[:rows].float(), real, heads, expected, whole)
    ours = rig.backend.attention(qkv, prep, heads, LayerCache(*memory), chained)
    rig.check(ours[:rows], reference)


@pytest.mark.parametrize(
    ("layer", "cache_dtype"),
    [
        ("seven to one, odd size", None),
        ("twenty to one", None),
        ("block mask", None),
        ("window and cap", None),
        ("sinks without a window", None),
        ("grouped", torch.float8_e4m3fn),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on padding rows
def test_cascade_attention_over_two_shared_prefixes(rig, layer, cache_dtype):
    """Each sequence is (shared pages, its first own page, its length). The last is a prefill."""
    first, second = [7, 3, 9], [5]
    members = [(first, 10, 300), (second, 13, 200), ([], 17, 140), (first, 20, 193)]
    members += [(first, 21, 193), (second, 22, 65), (first, 23, 200), (first, 24, 200)]
    chunks = []
    for shared, own, length in members:
        seq = sequence_of(length)
        seq.tables = [array("i", [*shared, *range(own, own + 3)])]
        chunks.append(Chunk(seq, length - (5 if own == 24 else 1), length, True))
    plan, rows = Plan(chunks[:-1], chunks[-1:]), len(chunks) + 4
    groups = [PrefixGroup(3, [0, 3, 4, 6]), PrefixGroup(1, [1, 5])]
    shapes = shape_of(plan), pad(shape_of(plan))._replace(cascade=True)
    plain, cascade = (
        InputBuffers(rig.device, 32, PAGES, PAGE).send(plan, shape, None, groups).batch
        for shape in shapes
    )
    layers = LAYERS | {"sinks without a window": LAYERS["sinks"] | {"window": None}}
    prep, spec = layer_of(rig, cascade.shape.rows, **layers[layer])
    qkv = rig.random(cascade.shape.rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
    memory = rig.random(2, spec.kv_heads, PAGES * PAGE, spec.head_dim)
    expected, scales = memory.float().clone(), ()
    if cache_dtype:  # with keys and values that FP8 holds exactly
        qkv, prep, scales = qkv.to(cache_dtype).to(rig.dtype), QKPrep(), (0.5, 0.25)
        memory, expected = memory.to(cache_dtype), memory.to(cache_dtype)
    qkv[rows:] = torch.nan
    real = rig.widen(first_rows(prep, rows))
    reference = TORCH.attention(
        qkv[:rows].float(), real, spec, LayerCache(*expected, *scales), plain
    )
    ours = rig.backend.attention(qkv, prep, spec, LayerCache(*memory, *scales), cascade)
    rig.check(ours[:rows], reference)
