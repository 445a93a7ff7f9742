"""The kernels of the Inkling and Qwen4 plugins, against the torch code of their layers."""

from types import SimpleNamespace

import pytest
import torch

from archzoo.layers import Heads, StateBatch
from archzoo_inkling.layers import DepthAttention, DistanceBias, L2Clip, ShortConv, SinkRouter
from archzoo_qwen4.ngrams import DilatedConv, GatedValue, NgramHash
from archzoo_qwen4.streams import GatedAdd, GatedMean, StreamNorm
from recurrent_cases import BATCHES, SLOTS, WRITTEN, batch_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Each layer, and the widths of its inputs.
OPS = {
    "clip": (lambda: L2Clip(Heads(3, 20), 4.0, scaled=True), [60]),
    "depth": (lambda: DepthAttention(40, 2, 3), [40, 120]),
    "norm": (lambda: StreamNorm(3, 40, 0.1), [120]),
    "mean": (lambda: GatedMean(3), [1800, 1800]),
    "bias": (lambda: DistanceBias(Heads(7, 20), 300), [140]),
    "value": (GatedValue, [120, 120, 40]),
    "add": (GatedAdd, [3600, 1200, 3]),
}
PUBLISHED_OPS = {
    "clip": (lambda: L2Clip(Heads(48, 128), 11.0, scaled=True), [6144]),
    "clip without a gain": (lambda: L2Clip(Heads(8, 128), 11.0, scaled=False), [1024]),
    "depth": (lambda: DepthAttention(4608, 8, 3), [4608, 8 * 4608]),
    "norm": (lambda: StreamNorm(4, 2560, 1e-6), [10240]),
    "mean": (lambda: GatedMean(4), [10240, 10240]),
    "bias": (lambda: DistanceBias(Heads(64, 16), 1024), [1024]),
    "value": (GatedValue, [10240, 10240, 2560]),
    "add": (GatedAdd, [10240, 2560, 4]),
}
CONVS = {
    "dynamic": (lambda: ShortConv(Heads(3, 20), 4, 0.3, dynamic=True), 72),
    "static": (lambda: ShortConv(Heads(1, 300), 16), 300),
    "dilated": (lambda: DilatedConv(70, 4, 3), 70),
}
PUBLISHED_CONVS = {
    "dynamic": (lambda: ShortConv(Heads(8, 128), 4, 0.3, dynamic=True), 1056),
    "static": (lambda: ShortConv(Heads(1, 6144), 4), 6144),
    "dilated": (lambda: DilatedConv(10240, 4, 3), 10240),
}
LONG = [(1, 0, 0), (1, 1, 3)], [(1500, 2, 2), (700, -1, 4)]


def filled(rig, layer):
    for name, weight in layer.requires_grad_(False).named_parameters():
        dtype = torch.float32 if name in layer.keep_fp32 else None
        weight.data = rig.random(*weight.shape, dtype=dtype)
    return layer


def check_op(rig, make, widths, rows):
    layer, inputs = filled(rig, make()), [rig.random(rows, width) for width in widths]
    rig.check(layer.kernel(*inputs), layer.reference(*rig.widen(tuple(inputs))))


def check_state(layer, sequences, x, pool, check):
    """`x` has two padding rows. Unwritten slots hold NaN, and other slots must stay as they are."""
    batch, pool[WRITTEN:] = batch_of(x.device, *sequences, padding=2), torch.nan
    at, expected, start = batch.device, pool.clone(), 0
    before, indices = pool.clone(), (at.row_starts, at.states_in, at.states_out, at.decoding)
    y = layer.kernel(x, pool, StateBatch(*indices, *batch.shape[2:4]))
    for count, source, target in (*sequences[0], *sequences[1]):
        rows = slice(start, start := start + count)
        old = before[source] if source >= 0 else torch.zeros_like(pool[0])
        wide = x[rows].float() if x.is_floating_point() else x[rows]
        wanted, expected[target] = layer.scan(wide, old)
        check(y[rows], wanted)
    torch.testing.assert_close(pool, expected, rtol=0, atol=0, equal_nan=True)
    return y


def rows_of(sequences):
    return sum(count for count, _, _ in (*sequences[0], *sequences[1])) + 2


def check_conv(rig, make, width, sequences):
    layer, x = filled(rig, make()), rig.random(rows_of(sequences), width)
    [(shape, dtype)], x[-2:] = layer._states(), torch.nan
    check_state(layer, sequences, x, rig.random(SLOTS, *shape, dtype=dtype), rig.check)


@pytest.mark.parametrize("sizes", [(5, 3, 5), (256, 2, 6)], ids=["all", "published"])
def test_router(rig, sizes):
    router = filled(rig, SinkRouter(8, *sizes, 8.0).to_empty(device="cpu"))
    logits = rig.random(4, router.outputs, dtype=torch.float32)
    logits[1], logits[-1] = logits[1] - 200, torch.nan  # sigmoids that underflow; a padding row
    fast, plain = (SimpleNamespace(runs_kernels=runs) for runs in (True, False))
    ids = router.choose(logits, fast).ids
    assert len(set(ids[-1].tolist()) & set(range(sizes[0]))) == router.top_k
    for chosen in None, ids:
        ours, theirs = (router.mix(logits, x, chosen) for x in (fast, plain))
        assert ours.ids[:-1].tolist() == theirs.ids[:-1].tolist()
        torch.testing.assert_close(ours.weights[:-1], theirs.weights[:-1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", OPS)
def test_ops(rig, name):
    check_op(rig, *OPS[name], 5)


@pytest.mark.parametrize("sequences", BATCHES)
@pytest.mark.parametrize("name", CONVS)
def test_convolutions(rig, name, sequences):
    check_conv(rig, *CONVS[name], BATCHES[sequences])


@pytest.mark.one_dtype
@pytest.mark.parametrize("sequences", [*BATCHES.values(), LONG], ids=[*BATCHES, "long"])
def test_ngram_hash_with_published_magnitudes(rig, sequences):
    """One token in four ends the n-grams."""
    sizes, vocab, draws = torch.arange(9) * 10 + 20_000_003, 248320, rig.generator
    layer = NgramHash(4, sizes.tolist(), vocab, vocab - 1).requires_grad_(False)
    layer.sizes.data, layer.offsets.data = sizes, sizes.cumsum(0) - sizes
    layer.multipliers.data = torch.randint(2**63 // vocab, (4,), generator=draws)
    ids = vocab - 1 - torch.randint(4, (rows_of(sequences),), generator=draws, dtype=torch.int32)
    pool = (vocab - torch.randint(4, (SLOTS, 3), generator=draws)).float()
    inputs = ids.to(rig.device), pool.to(rig.device)

    def same(ours, theirs):
        assert torch.equal(ours, theirs)

    assert not check_state(layer.to(rig.device), sequences, *inputs, same)[-2:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_at_published_sizes(make_rig, dtype):
    rig = make_rig("cuda", dtype)
    for op in PUBLISHED_OPS.values():
        check_op(rig, *op, 300)
    for conv in PUBLISHED_CONVS.values():
        for sequences in LONG, BATCHES["decodes"]:
            check_conv(rig, *conv, sequences)
