"""Ragged batches and attention layers on which a backend is held against torch."""

import dataclasses
from array import array

import torch

from archzoo.engine.runner.cuda_graphs import pad
from archzoo.engine.runner.inputs import InputBuffers, shape_of
from archzoo.engine.runner.shared_prefixes import PrefixGroup
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.batch import Shape
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import AttentionSpec, LayerCache, Norm, QKPrep
from engine_watch import sequence_of

PAGE, PAGES = 64, 40
TORCH = TorchBackend()

# Each sequence is (cached tokens, new tokens).
BATCHES = {
    "one long decode": ([(300, 1)], []),
    "decodes at page edges": ([(128, 1), (64, 1), (63, 1), (1, 1), (0, 1)], []),
    "mixed": ([(70, 1)], [(0, 70), (130, 9), (64, 1)]),
}
LAYERS = {
    "grouped": {"sizes": (4, 2, 64), "pairs": 32},
    "seven to one, odd size": {"sizes": (7, 1, 24), "pairs": 6, "norm": "shared"},
    "twenty to one": {"sizes": (20, 1, 16), "pairs": 4, "interleaved": True, "norm": "own"},
    "normed over all heads": {"sizes": (3, 3, 16), "pairs": 8, "norm": "all", "clip": 0.8},
    "window and cap": {"sizes": (2, 1, 256), "pairs": 128, "window": 70, "soft_cap": 1.5},
    "sinks": {"sizes": (6, 2, 16), "pairs": 8, "sinks": True, "window": 100},
    "slopes": {"sizes": (3, 3, 8), "slopes": True, "query_scale": True, "window": 1},
    "block mask": {"sizes": (4, 2, 32), "block_mask": True, "slopes": True},
}


def batch_of(device, decodes, prefills, padded):
    """Sequences on scattered pages, and the slots that each has already written."""
    free = torch.randperm(PAGES, generator=torch.Generator().manual_seed(0)).tolist()
    chunks, cached = [], []
    for old, new in decodes + prefills:
        seq = sequence_of(old + new)
        pages = array("i", [free.pop() for _ in range(0, old + new, PAGE)])
        seq.tables = [pages]
        cached += [pages[i // PAGE] * PAGE + i % PAGE for i in range(old)]
        chunks.append(Chunk(seq, old, old + new, True))
    rows = sum(new for _, new in decodes + prefills)
    shape = Shape(rows, len(chunks), bool(decodes), bool(prefills))
    plan = Plan(chunks[: len(decodes)], chunks[len(decodes) :])
    buffers = InputBuffers(device, 1024, PAGES, PAGE)
    return buffers.send(plan, pad(shape) if padded else shape).batch, cached


# Each chunk is (pages, first position, end).
FIRST, SECOND, THIRD = [5, 1, 3], [5, 6], [2, 0]
STEPS = {
    "mixed": ([(FIRST, 128, 129), (SECOND, 70, 71)], [(THIRD, 55, 75)]),
    "verify": ([(FIRST, at, at + 1) for at in range(126, 130)], []),
    "cascade": ([(FIRST, 140, 141), (SECOND, 70, 71)], []),
}


def step_batches(device, step):
    """The step as torch takes it, and padded, as the kernels do."""
    sequences, plan = {}, Plan([], [])
    for chunks, own in zip(plan, STEPS[step], strict=True):
        for pages, start, end in own:
            seq = sequences.setdefault(id(pages), sequence_of(len(pages) * PAGE))
            seq.tables = [array("i", pages)]
            chunks.append(Chunk(seq, start, end, True))
    shapes = shape_of(plan), pad(shape_of(plan))._replace(cascade=step == "cascade")
    assert shapes[1].chained == (step == "verify")
    groups = [PrefixGroup(1, [0, 1])] * (step == "cascade")
    return [InputBuffers(device, 64, PAGES, PAGE).send(plan, s, None, groups).batch for s in shapes]


def layer_of(rig, rows, sizes, pairs=0, norm=None, interleaved=False, clip=None, **rule):
    queries, keys, size = sizes

    def norm_of(heads):
        shape = {"shared": (size,), "own": (heads, size), "all": (heads * size,)}[norm]
        bias = rig.random(*shape, scale=0.3) if norm == "own" else None
        return Norm(rig.random(*shape, scale=0.3), bias, 0.05, norm == "own", 1.0)

    angles = rig.random(rows, pairs, scale=3, dtype=torch.float32)
    scales = rig.random(rows, dtype=torch.float32) if rule.pop("query_scale", False) else None
    rotation = torch.cat([angles.cos(), angles.sin()], 1) if pairs else None
    norms = (norm_of(queries), norm_of(keys)) if norm else (None, None)
    if rule.get("slopes"):
        rule["slopes"] = rig.random(queries, scale=0.02, dtype=torch.float32).abs()
    if rule.get("sinks"):
        rule["sinks"] = rig.random(queries, scale=3)
    if rule.get("block_mask"):
        own = torch.eye(7, dtype=torch.bool, device=rig.device)
        rule |= {"block_mask": (rig.random(queries, 7, 7) > 0.5) | own, "block_size": 48}
    heads = AttentionSpec(queries, keys, size, 1.3 * size**-0.5, **rule)
    return QKPrep(*norms, clip, rotation, interleaved, scales), heads


def first_rows(prep, rows):
    per_row = {k: getattr(prep, k) for k in ("rotation", "query_scale")}
    return prep._replace(**{k: v[:rows] for k, v in per_row.items() if v is not None})


def check_attention(rig, backend, sequences, layer, first_slot=0, uneven=False):
    exact, cached = batch_of(rig.device, *sequences, padded=False)
    padded = backend.captures(exact.shape)
    batch, _ = batch_of(rig.device, *sequences, padded=padded)
    batch.shape = batch.shape._replace(uneven=uneven)
    rows = exact.shape.rows
    prep, heads = layer_of(rig, batch.shape.rows, **layer)
    qkv = rig.random(batch.shape.rows, (heads.heads + 2 * heads.kv_heads) * heads.head_dim)
    qkv[rows:] = torch.nan
    shape = 2, heads.kv_heads, first_slot + PAGES * PAGE, heads.head_dim
    memory = torch.full(shape, torch.nan, device=rig.device, dtype=rig.dtype)
    used = memory[:, :, first_slot:]
    used[:, :, cached] = rig.random(2, heads.kv_heads, len(cached), heads.head_dim)
    expected = used.to(torch.float32, copy=True)
    if first_slot:
        layout = batch.device
        moved = {"pages": layout.pages + first_slot // PAGE}
        moved["slots"] = torch.where(layout.slots < 0, -1, layout.slots + first_slot)
        batch.device = dataclasses.replace(layout, **moved)

    real, cache = first_rows(prep, rows), LayerCache(*expected)
    reference = TORCH.attention(qkv[:rows].float(), rig.widen(real), heads, cache, exact)
    for _ in range(2):  # the second run finds the counters as the first left them
        backend.prepare(batch)
        ours = backend.attention(qkv, prep, heads, LayerCache(*memory), batch)
        rig.check(ours[:rows], reference)
    assert torch.equal(used.isnan(), expected.isnan())
    rig.check(used.nan_to_num(), expected.nan_to_num())
