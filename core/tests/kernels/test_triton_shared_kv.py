"""Heads of 512, value norm, k as v, and layers that read another's KV, in a cache with gaps."""

import pytest
import torch

from archzoo.kernels.specs import LayerCache
from attention_cases import PAGE, STEPS, TORCH, first_rows, layer_of, step_batches

PAGES = 8
LAYERS = {
    "512, k as v": ("qk", {"sizes": (4, 1, 512), "pairs": 256, "norm": "shared"}),
    "odd size": ("qkv", {"sizes": (6, 2, 24), "pairs": 6, "norm": "own", "clip": 0.8}),
    "window": ("qkv", {"sizes": (4, 2, 32), "pairs": 16, "norm": "shared", "window": 70}),
}


@pytest.mark.parametrize(
    ("step", "layer", "deterministic"),
    [("mixed", "window", True)]
    + [(step, layer, False) for layer in LAYERS for step in reversed(STEPS)],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on padding rows
def test_a_layer_stores_and_another_reads(rig, step, layer, deterministic):
    """Keys and values lie side by side, with a gap that nothing may read or write."""
    backend = rig.deterministic() if deterministic else rig.backend
    (exact, padded), (parts, options) = step_batches(rig.device, step), LAYERS[layer]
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
    batch, _ = step_batches(rig.device, "mixed")
    prep, spec = layer_of(rig, batch.shape.rows, (4, 2, 32))
    prep, q = prep._replace(parts="q"), rig.random(batch.shape.rows, 4 * 32)
    memory = rig.random(2, PAGES * PAGE, 2, 32, scale=3).to(torch.float8_e4m3fn)
    cache = LayerCache(*memory.unbind(2), 0.5, 0.25)
    reference = TORCH.attention(q.float(), prep, spec, cache, batch)
    rig.check(rig.backend.attention(q, prep, spec, cache, batch), reference)
