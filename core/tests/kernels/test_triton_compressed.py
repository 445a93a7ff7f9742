"""DeepSeek-V4's kernels against their references: at published sizes on a GPU, else at odd ones."""

import pytest
import torch

from archzoo.kernels.specs import Paged, TopK
from archzoo.layers import StateBatch
from archzoo_deepseek.compressed import JointAttention, Pool
from archzoo_deepseek.hyper import HyperRead, HyperWrite
from attention_cases import PAGE, PAGES, TORCH, batch_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on padding rows


def filled(rig, layer):
    for weight in layer.to(rig.device).requires_grad_(False).parameters():
        scale = weight.shape[-1] ** -0.5 if weight is getattr(layer, "fn", None) else 1
        weight.copy_(rig.random(*weight.shape, scale=scale, dtype=torch.float32))
    return layer


@pytest.mark.parametrize(("rounds", "magnitude"), [(20, None), (0, 1.5), (0, None)])
def test_hyper_connections(rig, rounds, magnitude):
    rows, hidden, streams = (70, 4096, 4) if rig.device.type == "cuda" else (2, 40, 3)
    read = filled(rig, HyperRead(hidden, streams, 1e-3, 1e-2, rounds, magnitude))
    h, y = rig.random(rows, streams * hidden), rig.random(rows, hidden)
    gates, expected = read.kernel(h), read.reference(h)
    rig.check(gates[:, :hidden], expected[:, :hidden])
    if rounds or magnitude:
        rig.check(gates[:, hidden:], expected[:, hidden:])
        rig.check(HyperWrite().kernel(h, y, gates), HyperWrite().reference(h, y, gates))


@pytest.mark.parametrize(("rate", "overlap"), [(4, True), (128, False)])
def test_pooling_in_chunks(rig, rate, overlap):
    size, total = 512 if rig.device.type == "cuda" else 20, 3 * rate + 1
    layer = filled(rig, Pool(size, rate, overlap))
    x = rig.random(total, 2 * size * (1 + overlap))
    pool = x.new_full((1, 3 + 2 * overlap, size), torch.nan, dtype=torch.float32)
    expected, found = layer.scan(x, torch.zeros_like(pool[0]))[0], []
    for part in x.tensor_split([1, rate - 1, rate, total - 2]):
        indices = [0, len(part), len(part)], [0 if found else -1, -1], [0, -1], [0]
        tensors = (torch.tensor(i, dtype=torch.int32, device=rig.device) for i in indices)
        found.append(layer.kernel(part.clone(), pool, StateBatch(*tensors, True, True)))
    rig.check(torch.cat(found), expected)


@pytest.mark.parametrize(
    "sequences",
    [
        ([(300, 1)], []),
        ([(70, 1)], [(0, 3), (126, 4)]),
        pytest.param(([(1200, 1)], [(700, 130)]), marks=pytest.mark.gpu),
    ],
    ids=["decode", "mixed", "long"],
)
@pytest.mark.parametrize(("rate", "top_k"), [(4, 9), (0, 0), (128, 0)])
def test_joint_attention(rig, sequences, rate, top_k):
    heads, size, window = (64, 512, 128) if rig.device.type == "cuda" else (3, 12, 20)
    layer = filled(rig, JointAttention(heads, size, window, rate, top_k))
    batch = batch_of(rig.device, *sequences, padded=True)[0]
    (starts, lengths), rows, host = batch.by_row(), batch.shape.rows, batch.host
    q, strides = rig.random(rows, heads * size), [1, rate][: 1 + (rate > 0)]
    pools = [q.new_full((PAGES, -(-PAGE // every), size), torch.nan) for every in strides]
    chosen, expected = [], []
    if top_k:
        rule, ids = TopK(top_k, rate, 1, True), lengths.new_empty(rows, 1, top_k + 1)
        TORCH.top_keys(rig.random(rows, 1, 320, dtype=torch.float32), lengths, rule, ids)
        chosen = [ids[:, 0]]
    for s, (old, new) in enumerate([*sequences[0], *sequences[1]]):
        own, keys = slice(*host.row_starts[s : s + 2]), []
        for pool, every in zip(pools, strides, strict=True):
            at = torch.arange(old + new)[every - 1 :: every]
            pages = torch.tensor(host.pages[host.page_starts[s] :]).long()[at // PAGE]
            keys.append(rig.random(len(at), size))
            pool[pages, at % PAGE // every] = keys[-1]
        rest = *(ids[own] for ids in chosen), batch.device.positions[own]
        expected.append(layer.reference(q[own], *keys, *rest))
    indices = batch.device.pages, starts, lengths, PAGE
    caches = (Paged(p, *indices, every, True) for p, every in zip(pools, strides, strict=True))
    expected = torch.cat(expected)
    rig.check(layer.kernel(q, *caches, *chosen)[: len(expected)], expected)
