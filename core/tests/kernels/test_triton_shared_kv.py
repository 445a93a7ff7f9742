"""Heads of 512, value norm, k as v, and layers that read another's KV, in a cache with gaps."""

from array import array

import pytest
import torch

from archzoo.engine.runner.cuda_graphs import pad
from archzoo.engine.runner.inputs import InputBuffers, shape_of
from archzoo.engine.runner.shared_prefixes import PrefixGroup
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.specs import LayerCache
from attention_cases import PAGE, TORCH, first_rows, layer_of
from engine_watch import sequence_of

PAGES = 8
LAYERS = {
    "512, k as v": ("qk", {"sizes": (4, 1, 512), "pairs": 256, "norm": "shared"}),
    "odd size": ("qkv", {"sizes": (6, 2, 24), "pairs": 6, "norm": "own", "clip": 0.8}),
    "window": ("qkv", {"sizes": (4, 2, 32), "pairs": 16, "norm": "shared", "window": 70}),
}
# Each chunk is (pages, first position, end).
FIRST, SECOND, THIRD = [5, 1, 3], [5, 6], [2, 0]
STEPS = {
    "mixed": ([(FIRST, 128, 129), (SECOND, 70, 71)], [(THIRD, 55, 75)]),
    "verify": ([(FIRST, at, at + 1) for at in range(126, 130)], []),
    "cascade": ([(FIRST, 140, 141), (SECOND, 70, 71)], []),
}


def batches(device, step):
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


@pytest.mark.parametrize(
    ("step", "layer", "deterministic"),
    [("mixed", "window", True)]
    + [(step, layer, False) for layer in LAYERS for step in reversed(STEPS)],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on padding rows
def test_a_layer_stores_and_another_reads(rig, step, layer, deterministic):
    """Keys and values lie side by side, with a gap that nothing may read or write."""
    backend = rig.deterministic() if deterministic else rig.backend
    (exact, padded), (parts, options) = batches(rig.device, step), LAYERS[layer]
    rows, (heads, kv_heads, size) = exact.shape.rows, options["sizes"]
    memory = rig.random(kv_heads, PAGES * PAGE, 3, size)
    memory[:, :, 2] = memory[:, exact.device.slots.long()] = torch.nan
    expected = memory.permute(2, 0, 1, 3).to(torch.float32, copy=True).contiguous()
    for own in parts, "q":
        prep, spec = layer_of(rig, padded.shape.rows, **options)
        prep = prep._replace(parts=own, v_norm_eps=0.05)
        prep = prep._replace(k_norm=None, v_norm_eps=None) if own == "q" else prep
        x = rig.random(padded.shape.rows, (heads + (len(own) - 1) * kv_heads) * size)
        x[rows:] = torch.nan
        real = rig.widen(first_rows(prep, rows))
        reference = TORCH.attention(x[:rows].float(), real, spec, LayerCache(*expected[:2]), exact)
        ours = backend.attention(x, prep, spec, LayerCache(*memory.unbind(2)[:2]), padded)
        rig.check(ours[:rows], reference)
        stored = memory.permute(2, 0, 1, 3)
        assert torch.equal(stored.isnan(), expected.isnan())
        rig.check(stored.nan_to_num(), expected.nan_to_num())


def test_reading_an_fp8_cache(rig):
    batch, _ = batches(rig.device, "mixed")
    prep, spec = layer_of(rig, batch.shape.rows, (4, 2, 32))
    prep, q = prep._replace(parts="q"), rig.random(batch.shape.rows, 4 * 32)
    memory = rig.random(2, PAGES * PAGE, 2, 32, scale=3).to(torch.float8_e4m3fn)
    cache = LayerCache(*memory.unbind(2), 0.5, 0.25)
    reference = TORCH.attention(q.float(), prep, spec, cache, batch)
    rig.check(rig.backend.attention(q, prep, spec, cache, batch), reference)
