"""A distance bias and sinks for each row, and values of another size than keys."""

from dataclasses import replace

import pytest
import torch

from archzoo.kernels.specs import LayerCache
from attention_cases import PAGE, PAGES, STEPS, TORCH, batch_of, first_rows, layer_of, step_batches

# The value size, the bias's extent, whether each row has sinks, and the rest.
LAYERS = {
    "all of them": (40, 70, True, {"sizes": (6, 2, 24), "pairs": 6, "norm": "shared"}),
    "smaller values": (16, 0, False, {"sizes": (4, 2, 48), "pairs": 8, "sinks": True}),
    "a window": (32, 9, True, {"sizes": (20, 1, 32), "window": 70, "soft_cap": 1.5}),
}
PUBLISHED = {
    "MiMo, full": (128, 0, False, {"sizes": (64, 4, 192), "pairs": 32}),
    "MiMo, window": (128, 0, False, {"sizes": (64, 8, 192), "window": 129, "sinks": True}),
    "Inkling": (128, 512, False, {"sizes": (64, 16, 128), "norm": "shared", "window": 512}),
    "Inkling 2": (128, 1024, True, {"sizes": (48, 8, 128)}),
}


def check(rig, backend, exact, padded, value_dim, extent, row_sinks, options):
    rows, every = exact.shape.rows, padded.shape.rows
    heads, kv_heads, size = options["sizes"]
    prep, spec = layer_of(rig, every, **options)
    spec = replace(spec, value_dim=value_dim)
    qkv = rig.random(every, (heads + kv_heads) * size + kv_heads * value_dim)
    qkv[rows:] = torch.nan
    if extent:
        spec = replace(spec, distance_bias=rig.random(every, heads, extent, scale=2))
        spec.distance_bias[rows:] = torch.nan
    if row_sinks:
        spec = replace(spec, sinks=rig.random(every, heads, scale=3))
        spec.sinks[rows:] = torch.nan
    memory, sizes = rig.random(kv_heads, PAGES * PAGE, size + value_dim), [size, value_dim]
    memory[:, exact.device.slots.long()] = torch.nan
    expected, real = memory.to(torch.float32, copy=True), rig.widen(first_rows(prep, rows))
    cache = LayerCache(*expected.split(sizes, 2))
    reference = TORCH.attention(qkv[:rows].float(), real, spec, cache, exact)
    ours = backend.attention(qkv, prep, spec, LayerCache(*memory.split(sizes, 2)), padded)
    rig.check(ours[:rows], reference)
    rig.check(memory, expected)


@pytest.mark.parametrize(
    ("step", "layer", "deterministic"),
    [("mixed", "all of them", True)]
    + [(step, layer, False) for layer in reversed(LAYERS) for step in reversed(STEPS)],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on padding rows
def test_every_kernel(rig, step, layer, deterministic):
    backend = rig.deterministic() if deterministic else rig.backend
    check(rig, backend, *step_batches(rig.device, step), *LAYERS[layer])


@pytest.mark.gpu
@pytest.mark.parametrize("layer", PUBLISHED)
def test_at_published_sizes(make_rig, layer):
    rig, sequences = make_rig("cuda", torch.bfloat16), ([(1100, 1), (5, 1)], [(700, 500)])
    long = [batch_of(rig.device, *sequences, padded)[0] for padded in (False, True)]
    for batches in long, *(step_batches(rig.device, step) for step in STEPS):
        check(rig, rig.backend, *batches, *PUBLISHED[layer])
