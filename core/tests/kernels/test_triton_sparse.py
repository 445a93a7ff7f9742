"""The paged cache's rows, the choice of keys, and attention over the chosen ones."""

from dataclasses import replace

import pytest
import torch

from archzoo.kernels.specs import ChosenKeys, Latent, LayerCache, Norm, Paged, TopK
from attention_cases import PAGE, PAGES, TORCH, batch_of, first_rows, layer_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on padding rows

DECODES, MIXED = ([(150, 1), (64, 1), (2, 1)], []), ([(70, 1)], [(0, 3), (60, 7)])
LONG = [(1200, 1), (3, 1)], [(700, 130), (0, 40)]


def best_by_sorting(scores, length, rule):
    """One head of one row, in plain Python."""
    count = length // rule.block if rule.keep_tail else -(-length // rule.block)
    best = sorted(sorted(range(count), key=lambda j: -scores[j])[: rule.top_k])
    best += [count] * (rule.keep_tail and length % rule.block > 0)
    return best + [-1] * (rule.columns - len(best))


def check_top_keys(rig, rule, lengths, draw):
    width = -(-max(lengths) // rule.block // 16) * 16
    scores = draw(rig.random(len(lengths), rule.heads, width, dtype=torch.float32))
    expected = [
        [best_by_sorting(head, length, rule) for head in row]
        for row, length in zip(scores.tolist(), lengths, strict=True)
    ]
    for row, length in zip(scores, lengths, strict=True):
        row[:, rule.candidates(length) :] = torch.nan
    given = torch.tensor(lengths, dtype=torch.int32, device=rig.device)
    for backend in TORCH, rig.backend:
        out = given.new_full((len(lengths), rule.heads, rule.columns), 7)
        backend.top_keys(scores, given, rule, out)
        assert out.tolist() == expected


DRAWS = {
    "distinct": lambda x: x,
    "both zeros": lambda x: x * (x.abs() > 2.2),
    "few values": lambda x: x.round(),
    "rising": lambda x: x.sort().values,
    "infinite": lambda x: x.where(x.abs() < 0.1, x * torch.inf),
}


@pytest.mark.one_dtype
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("rule", [TopK(9), TopK(3, 4, 2), TopK(5, 3, 1, True)], ids=str)
def test_top_keys(rig, rule, draw):
    check_top_keys(rig, rule, [0, 1, 9, 10, 17, 18, 19, 64, 301], DRAWS[draw])


@pytest.mark.one_dtype
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("rule", [TopK(2048), TopK(16, 128, 4), TopK(512, 4, 1, True)], ids=str)
@pytest.mark.gpu
def test_top_keys_at_published_sizes(rig, rule, draw):
    check_top_keys(rig, rule, [0, 2048, 2049, 4000, 8193, 64000, 163840], DRAWS[draw])


@pytest.mark.parametrize("every", [1, 3, 128])
def test_stored_rows(rig, every):
    sequences = [(127, 1), (2, 1)], [(120, 12)]
    exact, batch = (batch_of(rig.device, *sequences, padded)[0] for padded in (False, True))
    x, size = rig.random(batch.shape.rows, 12), -(-PAGE // every) * 12
    ours, expected = (x.new_zeros(PAGES, size + 16) for _ in range(2))
    rig.backend.store_rows(x, ours[:, :size].unflatten(1, (-1, 12)), every, batch)
    TORCH.store_rows(x[:14], expected[:, :size].unflatten(1, (-1, 12)), every, exact)
    assert torch.equal(ours, expected)
    assert ours.count_nonzero() == 12 * {1: 14, 3: 5, 128: 2}[every]


def chosen_of(rig, batch, rule):
    lengths = batch.by_row()[1]
    scores = rig.random(len(lengths), rule.heads, batch.longest, dtype=torch.float32)
    ids = lengths.new_empty(len(lengths), rule.heads, rule.columns)
    TORCH.top_keys(scores, lengths, rule, ids)
    return ChosenKeys(ids, rule)


def check_gqa(rig, sequences, rule, backend=None, **layer):
    exact, cached = batch_of(rig.device, *sequences, padded=False)
    batch, rows = batch_of(rig.device, *sequences, padded=True)[0], exact.shape.rows
    prep, spec = layer_of(rig, batch.shape.rows, **layer)
    spec = replace(spec, chosen=chosen_of(rig, batch, rule))
    qkv = rig.random(batch.shape.rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
    qkv[rows:] = torch.nan
    memory = qkv.new_full((2, spec.kv_heads, PAGES * PAGE, spec.head_dim), torch.nan)
    memory[:, :, cached] = rig.random(2, spec.kv_heads, len(cached), spec.head_dim)
    real = qkv[:rows].float(), rig.widen(first_rows(prep, rows)), spec
    reference = TORCH.attention(*real, LayerCache(*memory.float().clone()), exact)
    ours = (backend or rig.backend).attention(qkv, prep, spec, LayerCache(*memory), batch)
    rig.check(ours[:rows], reference)


def check_mla(rig, sequences, rule, sizes, backend=None, sinks=False):
    exact, cached = batch_of(rig.device, *sequences, padded=False)
    batch, rows = batch_of(rig.device, *sequences, padded=True)[0], exact.shape.rows
    (heads, nope, rope, value, rank), padded = sizes, batch.shape.rows
    angles = rig.random(padded, rope // 2, scale=3, dtype=torch.float32)
    spec = Latent(
        *(heads, nope, rope, value, (nope + rope) ** -0.5, Norm(rig.random(rank), None, 0.05)),
        *(torch.cat([angles.cos(), angles.sin()], 1), True),
        rig.random(heads * (nope + value), rank, scale=rank**-0.5),
        sinks=rig.random(heads, scale=3) if sinks else None,
        chosen=chosen_of(rig, batch, rule),
    )
    q, kv = rig.random(padded, heads * (nope + rope)), rig.random(padded, rank + rope)
    memory = q.new_full((1, PAGES * PAGE, rank + rope), torch.nan)
    memory[:, cached] = rig.random(len(cached), rank + rope)
    q[rows:], kv[rows:] = torch.nan, torch.nan
    real = rig.widen((q[:rows], kv[:rows], spec._replace(rotation=spec.rotation[:rows])))
    wide = memory.float().clone()
    reference = TORCH.latent_attention(*real, LayerCache(wide, wide[..., :0]), exact)
    cache = LayerCache(memory, memory[..., :0])
    ours = (backend or rig.backend).latent_attention(q, kv, spec, cache, batch)
    rig.check(ours[:rows], reference)


@pytest.mark.parametrize(
    ("sequences", "rule", "layer"),
    [
        (MIXED, TopK(3, 8, 2), {"sizes": (6, 2, 24), "pairs": 6, "norm": "shared"}),
        (DECODES, TopK(7, 5, 1, True), {"sizes": (4, 2, 16), "sinks": True, "soft_cap": 1.5}),
        (([(150, 1)], []), TopK(40), {"sizes": (18, 1, 16), "sinks": True}),
    ],
    ids=["blocks for each head", "a kept tail", "split"],
)
def test_gqa_over_chosen_keys(rig, sequences, rule, layer):
    check_gqa(rig, sequences, rule, **layer)


@pytest.mark.parametrize(
    ("sequences", "sizes", "sinks"),
    [(MIXED, (3, 24, 6, 20, 40), False), (([(150, 1)], []), (18, 4, 2, 4, 8), True)],
    ids=["mixed", "split"],
)
def test_mla_over_chosen_keys(rig, sequences, sizes, sinks):
    check_mla(rig, sequences, TopK(37), sizes, sinks=sinks)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("sequences", [([(2400, 1)], []), LONG], ids=["decode", "mixed"])
@pytest.mark.gpu
def test_attention_at_published_sizes(rig, sequences, deterministic):
    backend = rig.deterministic() if deterministic else None
    check_mla(rig, sequences, TopK(512), (128, 128, 64, 128, 512), backend, sinks=True)
    check_gqa(rig, sequences, TopK(4, 128, 4), backend, sizes=(64, 4, 128), pairs=32)
    check_gqa(rig, sequences, TopK(128, 4, 1, True), backend, sizes=(16, 2, 256), pairs=32)


def check_scores(rig, indexer, sequences, heads, size, every=1, weighted=False):
    """A plugin's kernel against its reference, on keys that lie in scattered pages."""
    batch = batch_of(rig.device, *sequences, padded=True)[0]
    host, rows = batch.host, batch.shape.rows
    pool = rig.random(PAGES, PAGE // every + 1, size)[:, 1:].fill_(torch.nan)
    q, weights = rig.random(rows, heads * size), [rig.random(rows, heads)] * weighted
    expected = []
    for s, (old, new) in enumerate([*sequences[0], *sequences[1]]):
        keys = rig.random((old + new) // every, size)
        at = torch.arange(len(keys)) * every
        pages = torch.tensor(host.pages[host.page_starts[s] :]).long()[at // PAGE]
        pool[pages, at % PAGE // every] = keys
        own, positions = slice(*host.row_starts[s : s + 2]), batch.device.positions
        expected += indexer.reference(q[own], keys, *(w[own] for w in weights), positions[own])
    starts, lengths = batch.by_row()
    paged = Paged(pool, batch.device.pages, starts, lengths, PAGE, every, batch.shape.prefills)
    scores = q.new_full((rows, indexer.heads, 2560), torch.nan, dtype=torch.float32)
    indexer.kernel(q, paged, *weights, scores)
    for ours, theirs, length in zip(scores, expected, lengths.tolist(), strict=False):
        if (count := indexer._rule.candidates(length)) > indexer.top_k:
            rig.check(*(x[:, :count].clamp(max=10 * size) for x in (ours, theirs)))


@pytest.mark.parametrize(
    "sequences",
    [DECODES, MIXED, pytest.param(LONG, marks=pytest.mark.gpu)],
    ids=["decode", "mixed", "long"],
)
def test_indexers_scores(rig, sequences):
    from archzoo_deepseek.indexer import LightningIndexer
    from archzoo_minimax.indexer import BlockIndexer

    heads, size, block = (64, 128, 128) if rig.device.type == "cuda" else (3, 12, 20)
    check_scores(rig, LightningIndexer(8, heads, size), sequences, heads, size, weighted=True)
    check_scores(rig, LightningIndexer(8, 4, size, block=4), sequences, 4, size, every=4)
    check_scores(rig, BlockIndexer(1, 4, size, block, 1), sequences, 4, size)
