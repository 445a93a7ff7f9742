"""Paged attention in plain torch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.reference.elementwise import normalize
from archzoo.kernels.specs import FP8_MAX, AttentionSpec, LayerCache, Norm, QKPrep

QUERY_TILE = 256
"""Prefill rows scored at once, which bounds the memory for scores."""
GROUP_KEYS = 16384
"""Padded keys gathered at once for decoding sequences."""


class _Group(NamedTuple):
    """Sequences attended to together, padded to the same number of keys."""

    rows: slice
    positions: Tensor  # [sequences, queries]
    slots: Tensor  # [sequences, keys]
    causal: Tensor | None  # [sequences, 1, queries, keys]; None if every key is visible


def prepare_and_store(
    qkv: Tensor, prep: QKPrep, heads: AttentionSpec, cache: LayerCache, batch: Batch
) -> Tensor:
    """Write this step's keys and values to the cache; return queries [rows, heads, size]."""
    x = qkv.view(len(qkv), -1, heads.head_dim)
    qk, v = x[:, : -heads.kv_heads].float(), x[:, -heads.kv_heads :]
    if prep.q_norm is not None or prep.k_norm is not None:
        q, k = qk[:, : heads.heads], qk[:, heads.heads :]
        qk = torch.cat([_normalize_heads(q, prep.q_norm), _normalize_heads(k, prep.k_norm)], 1)
    if prep.clip is not None:
        qk, v = qk.clamp(-prep.clip, prep.clip), v.clamp(-prep.clip, prep.clip)
    if prep.rotation is not None:
        qk = rotate(qk, prep.rotation, prep.interleaved)
    q, k = qk[:, : heads.heads], qk[:, heads.heads :]
    if prep.query_scale is not None:
        q = q * prep.query_scale[:, None, None]
    slots = batch.once("slots", batch.device.slots.long)
    _store(cache.keys, slots, k.to(qkv.dtype), cache.key_scale)
    _store(cache.values, slots, v, cache.value_scale)
    return q.to(qkv.dtype)


def _store(memory: Tensor, slots: Tensor, x: Tensor, scale: float) -> None:
    if memory.itemsize == 1:
        x = (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(memory.dtype).view(torch.uint8)
        memory = memory.view(torch.uint8)
    memory.index_copy_(1, slots, x.transpose(0, 1))


def _gather(memory: Tensor, slots: Tensor, scale: float) -> Tensor:
    """[sequences, heads, keys, size] in fp32, from `slots` [sequences, keys]."""
    x = memory.index_select(1, slots.view(-1)).unflatten(1, slots.shape).transpose(0, 1)
    gathered: Tensor = x.float() * scale if memory.itemsize == 1 else x.float()
    return gathered


def _normalize_heads(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return normalize(x.reshape(len(x), -1, norm.weight.shape[-1]), norm).view(x.shape)


def rotate(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """Turn the leading pairs of each head of `x` [rows, heads, size]."""
    width = rotation.shape[-1]
    cos, sin = rotation[:, None].chunk(2, -1)
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    pair = [a * cos - b * sin, b * cos + a * sin]
    turned = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def attend(q: Tensor, heads: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
    outputs = []
    for group in batch.once("groups", lambda: list(_groups(batch))):
        count, queries = group.positions.shape
        k = _gather(cache.keys, group.slots, cache.key_scale)
        v = _gather(cache.values, group.slots, cache.value_scale)
        x = q[group.rows].view(count, queries, heads.heads, heads.head_dim).transpose(1, 2).float()
        out = _weigh(x, k, v, _bias(heads, group), heads)
        outputs.append(out.transpose(1, 2).reshape(count * queries, -1))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(q.dtype)


def attend_by_row(q: Tensor, heads: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
    """Each query alone with just its own keys, so that shapes depend only on its position."""
    host, outputs = batch.host, []
    for sequence in range(batch.shape.sequences):
        start, end = host.row_starts[sequence : sequence + 2].tolist()
        slots = _group(batch, slice(sequence, sequence + 1), slice(end - 1, end)).slots
        # With keys outermost in memory, strides do not depend on how many there are.
        k, v = (
            _gather(memory, slots, scale).transpose(1, 2).contiguous().transpose(1, 2)
            for memory, scale in ((cache.keys, cache.key_scale), (cache.values, cache.value_scale))
        )
        for row in range(start, end):
            seen, rows = int(host.positions[row]) + 1, slice(row, row + 1)
            group = _Group(rows, batch.device.positions[None, rows], slots[:, :seen], None)
            x = q[rows, :, None].to(torch.float32, copy=True)
            outputs.append(_weigh(x, k[:, :, :seen], v[:, :, :seen], _bias(heads, group), heads))
    return torch.cat(outputs).flatten(1).to(q.dtype)


def _weigh(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, heads: AttentionSpec) -> Tensor:
    if heads.soft_cap is None and heads.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=heads.scale, enable_gqa=True)
    k, v = (x.repeat_interleave(heads.heads // heads.kv_heads, 1) for x in (k, v))
    scores = q @ k.mT * heads.scale
    if heads.soft_cap is not None:
        scores = torch.tanh(scores / heads.soft_cap) * heads.soft_cap
    scores = scores if bias is None else scores + bias
    if heads.sinks is None:
        return scores.softmax(-1) @ v
    sinks = heads.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v


def _bias(heads: AttentionSpec, group: _Group) -> Tensor | None:
    """What to add to the scores: the position bias, and -inf where a key is hidden."""
    bias = group.causal
    if heads.window is None and heads.slopes is None and heads.block_mask is None:
        return bias
    keys = torch.arange(group.slots.shape[1], device=group.slots.device)
    distance = (group.positions[..., None] - keys)[:, None]
    bias = torch.zeros_like(distance, dtype=torch.float32) if bias is None else bias
    if heads.slopes is not None:
        bias = bias - heads.slopes[:, None, None] * distance
    if heads.window is not None:
        bias = torch.where(distance < heads.window, bias, -torch.inf)
    if heads.block_mask is not None:
        blocks = group.positions[..., None] // heads.block_size, keys // heads.block_size
        visible = heads.block_mask[:, blocks[0], blocks[1]].transpose(0, 1)
        bias = torch.where(visible, bias, -torch.inf)
    return bias


def _groups(batch: Batch) -> Iterator[_Group]:
    host = batch.host
    decoding, first = int(host.decoding[0]), 0
    while first < decoding:
        last, longest = first + 1, host.lengths[first]
        while last < decoding:
            longest = max(longest, host.lengths[last])
            if longest * (last + 1 - first) > GROUP_KEYS:
                break
            last += 1
        yield _group(batch, slice(first, last), slice(first, last))
        first = last
    for sequence in range(decoding, batch.shape.sequences):
        start, end = host.row_starts[sequence : sequence + 2].tolist()
        for row in range(start, end, QUERY_TILE):
            rows = slice(row, min(row + QUERY_TILE, end))
            yield _group(batch, slice(sequence, sequence + 1), rows)


def _group(batch: Batch, sequences: slice, rows: slice) -> _Group:
    host, device = batch.host, batch.device.positions.device
    positions = host.positions[rows].reshape(sequences.stop - sequences.start, -1)
    keys = np.arange(positions.max() + 1)
    # Padding repeats the sequence's own last key: unwritten memory could hold NaN.
    held = np.minimum(keys, positions[:, -1:])
    pages = host.pages[host.page_starts[sequences, None] + held // batch.page_size]
    slots = pages.astype(np.int64) * batch.page_size + held % batch.page_size
    hidden = (keys > positions[..., None])[:, None]
    causal = np.where(hidden, np.float32("-inf"), np.float32(0))
    return _Group(
        rows,
        torch.tensor(positions, device=device),
        torch.from_numpy(slots).to(device),
        torch.from_numpy(causal).to(device) if hidden.any() else None,
    )
