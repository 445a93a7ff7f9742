"""Attention for a step of one row, in few torch calls. What layers share is computed once."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.reference.attention import prepare, rotate
from archzoo.kernels.specs import AttentionSpec, LayerCache, QKPrep

ZERO = torch.zeros((), dtype=torch.float32, device="cpu")
"""For torch functions that scale a product only as they add it to something."""


def covers(qkv: Tensor, spec: AttentionSpec, cache: LayerCache) -> bool:
    """One row in fp32, whose scores are plain dot products, perhaps within a window."""
    if qkv.shape[0] != 1 or not qkv.dtype == cache.keys.dtype == torch.float32:
        return False
    rules = spec.soft_cap, spec.sinks, spec.slopes, spec.block_mask, spec.distance_bias, spec.chosen
    return all(rule is None for rule in rules)


def only_rotates(prep: QKPrep) -> bool:
    steps = prep.q_norm, prep.k_norm, prep.v_norm_eps, prep.clip, prep.query_scale
    return prep.parts == "qkv" and all(step is None for step in steps)


def attend(
    qkv: Tensor, prep: QKPrep, spec: AttentionSpec, cache: LayerCache, batch: Batch
) -> Tensor:
    """As `Backend.attention`. The heads that share keys are the rows of one matmul."""
    q, k, v = _prepare(qkv, prep, spec, batch)
    keys, values = cache.keys, cache.values
    slot, seen = batch.once(("one row", spec.window), partial(_slots, batch, spec.window))
    if prep.parts != "q":
        keys.select(1, slot).copy_(k)
        values.select(1, slot).copy_(v)
    if isinstance(seen, Tensor):
        keys, values = keys.index_select(1, seen), values.index_select(1, seen)
    else:
        keys, values = keys.narrow(1, *seen), values.narrow(1, *seen)
    q = q.view(spec.kv_heads, -1, spec.head_dim)
    scores = torch.baddbmm(ZERO, q, keys.mT, beta=0, alpha=spec.scale)
    return torch.bmm(scores.softmax(-1), values).view(1, -1)


def _prepare(qkv: Tensor, prep: QKPrep, spec: AttentionSpec, batch: Batch) -> tuple[Tensor, ...]:
    """Queries, keys and values, each [heads, head size]."""
    if not only_rotates(prep) or spec.v_dim != spec.head_dim:
        return tuple(x[0] for x in prepare(qkv, prep, spec))
    heads, sizes = qkv.view(-1, spec.head_dim), (spec.heads, spec.kv_heads, spec.kv_heads)
    if prep.rotation is None:
        return tuple(heads.split_with_sizes(sizes))
    rope = prep.rotation, prep.interleaved, spec.head_dim
    qk, v = heads.split_with_sizes((spec.heads + spec.kv_heads, spec.kv_heads))
    qk = torch.mm(qk, batch.once(rope, partial(_rope_matrix, *rope)))
    return *qk.split_with_sizes(sizes[:2]), v


def _rope_matrix(rotation: Tensor, interleaved: bool, head_dim: int) -> Tensor:
    """At one position, RoPE is a linear map."""
    identity = torch.eye(head_dim, dtype=torch.float32, device="cpu")
    return rotate(identity[None], rotation, interleaved)[0]


def _slots(batch: Batch, window: int | None) -> tuple[int, Tensor | tuple[int, int]]:
    """The row's own slot, and those that it sees: a start and a length, if they are consecutive."""
    host, size = batch.host, batch.page_size
    length = int(host.positions[0]) + 1
    index, offsets = np.divmod(np.arange(max(length - (window or length), 0), length), size)
    slots = host.pages[host.page_starts[0] + index].astype(np.int64) * size + offsets
    consecutive = (np.diff(slots) == 1).all()
    seen = (int(slots[0]), len(slots)) if consecutive else torch.from_numpy(slots)
    return int(host.slots[0]), seen
