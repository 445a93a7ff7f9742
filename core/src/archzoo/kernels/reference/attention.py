"""Paged attention in plain torch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.reference.elementwise import normalize
from archzoo.kernels.reference.paged import chosen_mask
from archzoo.kernels.specs import FP8_MAX, AttentionSpec, LayerCache, Norm, QKPrep

QUERY_TILE = 256
"""Prefill rows scored at once, which bounds the memory for scores."""
GROUP_KEYS = 16384
"""Padded keys gathered at once for decoding sequences."""


class _Group(NamedTuple):
    """Sequences attended to together, padded to the same number of keys.

    Under a sliding window, a sequence's keys begin at the oldest that its first query sees.
    """

    rows: slice
    positions: Tensor  # [sequences, queries]
    key_positions: Tensor  # [sequences, keys]
    slots: Tensor  # [sequences, keys]
    causal: Tensor | None  # [sequences, 1, queries, keys]; None if it would mask nothing


def prepare_and_store(
    qkv: Tensor, prep: QKPrep, spec: AttentionSpec, cache: LayerCache, batch: Batch
) -> Tensor:
    """Write this step's keys and values to the KV cache; return queries [rows, heads, head_dim]."""
    q, k, v = prepare(qkv, prep, spec)
    if prep.parts == "q":
        return q
    slots = batch.once("slots", batch.device.slots.long)
    write_cache(cache.keys, slots, k, cache.key_scale)
    write_cache(cache.values, slots, v, cache.value_scale)
    return q


def prepare(qkv: Tensor, prep: QKPrep, spec: AttentionSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as attention takes them, each [rows, heads, head size].

    If only queries were projected, the other two have no heads.
    """
    qk = qkv[:, : (spec.heads + spec.kv_heads) * spec.head_dim]
    qk = qk.unflatten(1, (-1, spec.head_dim)).float()
    v = qkv[:, (spec.heads + spec.kv_heads * (prep.parts == "qkv")) * spec.head_dim :]
    v = v.unflatten(1, (-1, spec.v_dim))
    if prep.v_norm_eps is not None:
        v = normalize(v.float(), Norm(qk.new_ones(spec.v_dim), None, prep.v_norm_eps))
    if prep.q_norm is not None or prep.k_norm is not None:
        q, k = qk[:, : spec.heads], qk[:, spec.heads :]
        qk = torch.cat([_normalize_heads(q, prep.q_norm), _normalize_heads(k, prep.k_norm)], 1)
    if prep.clip is not None:
        qk, v = qk.clamp(-prep.clip, prep.clip), v.clamp(-prep.clip, prep.clip)
    if prep.rotation is not None:
        qk = rotate(qk, prep.rotation, prep.interleaved)
    q, k = qk[:, : spec.heads], qk[:, spec.heads :]
    if prep.query_scale is not None:
        q = q * prep.query_scale[:, None, None]
    return q.to(qkv.dtype), k.to(qkv.dtype), v.to(qkv.dtype)


def write_cache(memory: Tensor, slots: Tensor, x: Tensor, scale: float) -> None:
    """Store `x` [rows, heads, head_dim], quantised if the cache is FP8."""
    if memory.itemsize == 1:
        x = (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(memory.dtype).view(torch.uint8)
        memory = memory.view(torch.uint8)
    memory.index_copy_(1, slots, x.transpose(0, 1))


def _gather(memory: Tensor, slots: Tensor, scale: float) -> Tensor:
    """[sequences, heads, keys, head_dim] in fp32, from `slots` [sequences, keys]."""
    x = memory.index_select(1, slots.view(-1)).unflatten(1, slots.shape).transpose(0, 1)
    gathered: Tensor = x.float() * scale if memory.itemsize == 1 else x.float()
    return gathered


def _normalize_heads(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return normalize(x.reshape(len(x), -1, norm.weight.shape[-1]), norm).view(x.shape)


def rotate(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE to the leading dimensions of each head of `x` [rows, heads, head_dim]."""
    width = rotation.shape[-1]
    cos, sin = rotation[:, None].chunk(2, -1)
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    pair = [a * cos - b * sin, b * cos + a * sin]
    rotated = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


def attend(q: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
    outputs = []
    for group in batch.once(("groups", spec.window), lambda: list(_groups(batch, spec.window))):
        count, queries = group.positions.shape
        k = _gather(cache.keys, group.slots, cache.key_scale)
        v = _gather(cache.values, group.slots, cache.value_scale)
        x = q[group.rows].view(count, queries, spec.heads, spec.head_dim).transpose(1, 2).float()
        own = spec.of_rows(group.rows)
        out = _sdpa(x, k, v, _bias(own, group), own)
        outputs.append(out.transpose(1, 2).reshape(count * queries, -1))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(q.dtype)


def attend_by_row(q: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
    """Batch-invariant: each query alone with the keys it sees, so its position fixes all shapes."""
    outputs = []
    for tile in _tiles(batch, range(batch.shape.sequences), spec.window):
        # Keys outermost in memory, so that strides do not depend on how many there are.
        gathered = [
            _gather(memory, tile.slots, scale).transpose(1, 2).contiguous()
            for memory, scale in ((cache.keys, cache.key_scale), (cache.values, cache.value_scale))
        ]
        oldest = int(tile.key_positions[0, 0])
        for i, position in enumerate(tile.positions[0].tolist()):
            end, rows = position + 1 - oldest, slice(tile.rows.start + i, tile.rows.start + i + 1)
            seen = slice(max(end - (spec.window or end), 0), end)
            # BLAS results depend on alignment, so what does not begin a buffer is copied.
            k, v = (x[:, seen].clone() if seen.start else x[:, seen] for x in gathered)
            positions = tile.positions[:, i : i + 1], tile.key_positions[:, seen]
            own = spec.of_rows(rows)
            bias = _bias(own, _Group(rows, *positions, tile.slots[:, seen], None))
            x = q[rows, :, None].to(torch.float32, copy=True)
            outputs.append(_sdpa(x, k.transpose(1, 2), v.transpose(1, 2), bias, own))
    return torch.cat(outputs).flatten(1).to(q.dtype)


def attention_pattern(q: Tensor, k: Tensor, spec: AttentionSpec, out: Tensor) -> None:
    """Write the softmax's result [heads, queries, keys], for the last positions of one sequence."""
    at, k = torch.arange(len(k), device=k.device)[None], k.transpose(0, 1)[None].float()
    for first in range(0, len(q), QUERY_TILE):
        rows = slice(first, first + QUERY_TILE)
        positions = at[:, -len(q) :][:, rows]
        causal = torch.where(at[:, None] > positions[..., None], -torch.inf, 0.0)[:, None]
        own = spec.of_rows(rows)
        bias = _bias(own, _Group(rows, positions, at, at, causal))
        out[:, rows] = _probabilities(q[rows].transpose(0, 1)[None].float(), k, bias, own)[0]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, spec: AttentionSpec) -> Tensor:
    """Scaled dot-product attention, with the soft cap and sinks that torch's own lacks."""
    if spec.soft_cap is None and spec.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=spec.scale, enable_gqa=True)
    return _probabilities(q, k, bias, spec) @ v.repeat_interleave(spec.heads // spec.kv_heads, 1)


def _probabilities(q: Tensor, k: Tensor, bias: Tensor | None, spec: AttentionSpec) -> Tensor:
    scores = q @ k.repeat_interleave(spec.heads // spec.kv_heads, 1).mT * spec.scale
    if spec.soft_cap is not None:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    scores = scores if bias is None else scores + bias
    if spec.sinks is None:
        return scores.softmax(-1)
    sequences, heads, queries = scores.shape[:3]
    sinks = spec.sinks.float().expand(sequences * queries, heads)
    sinks = sinks.reshape(sequences, queries, heads, 1).transpose(1, 2)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def _bias(spec: AttentionSpec, group: _Group) -> Tensor | None:
    """What to add to the scores: biases, and -inf where a key is masked. `spec` is its rows'."""
    bias = group.causal
    if spec.chosen is not None:
        seen = chosen_mask(spec.chosen, group.key_positions)
        if seen.shape[1] > 1:
            seen = seen.repeat_interleave(spec.heads // spec.kv_heads, 1)
        bias = torch.where(seen, 0.0 if bias is None else bias, -torch.inf)
    if all(x is None for x in (spec.window, spec.slopes, spec.block_mask, spec.distance_bias)):
        return bias
    queries, keys = group.positions[:, :, None], group.key_positions[:, None]
    distance = (queries - keys)[:, None]
    bias = torch.zeros_like(distance, dtype=torch.float32) if bias is None else bias
    if spec.slopes is not None:
        bias = bias - spec.slopes[:, None, None] * distance
    if spec.distance_bias is not None:
        table = spec.distance_bias.unflatten(0, group.positions.shape).transpose(1, 2)
        near = distance.clamp(0, table.shape[-1] - 1).long()
        found = table.gather(-1, near.expand(-1, spec.heads, -1, -1))
        bias = bias + torch.where(near == distance, found, 0)
    if spec.window is not None:
        bias = torch.where(distance < spec.window, bias, -torch.inf)
    if spec.block_mask is not None:
        visible = spec.block_mask[:, queries // spec.block_size, keys // spec.block_size]
        bias = torch.where(visible.transpose(0, 1), bias, -torch.inf)
    return bias


def _groups(batch: Batch, window: int | None) -> Iterator[_Group]:
    """Decoding sequences several at a time, then the prefills."""
    decoding, first = int(batch.host.decoding[0]), 0
    keys = [min(length, window or length) for length in batch.host.lengths[:decoding].tolist()]
    while first < decoding:
        last, longest = first + 1, keys[first]
        while last < decoding:
            longest = max(longest, keys[last])
            if longest * (last + 1 - first) > GROUP_KEYS:
                break
            last += 1
        yield _group(batch, slice(first, last), slice(first, last), window)
        first = last
    yield from _tiles(batch, range(decoding, batch.shape.sequences), window)


def _tiles(batch: Batch, sequences: range, window: int | None) -> Iterator[_Group]:
    """One sequence at a time, in tiles of queries."""
    for sequence in sequences:
        start, end = batch.host.row_starts[sequence : sequence + 2].tolist()
        for row in range(start, end, QUERY_TILE):
            rows = slice(row, min(row + QUERY_TILE, end))
            yield _group(batch, slice(sequence, sequence + 1), rows, window)


def _group(batch: Batch, sequences: slice, rows: slice, window: int | None) -> _Group:
    host, device = batch.host, batch.device.positions.device
    positions = host.positions[rows].reshape(sequences.stop - sequences.start, -1)
    first, last = positions[:, :1].astype(np.int64), positions[:, -1:]
    oldest = np.maximum(first + 1 - min(window or 2**31, 2**31), 0)
    keys = oldest + np.arange((last - oldest).max() + 1)
    # Padding repeats the sequence's own last key: unwritten memory could hold NaN.
    read = np.minimum(keys, last)
    pages = host.pages[host.page_starts[sequences, None] + read // batch.page_size]
    slots = pages.astype(np.int64) * batch.page_size + read % batch.page_size
    masked = (keys[:, None] > positions[..., None])[:, None]
    causal = np.where(masked, np.float32("-inf"), np.float32(0))
    return _Group(
        rows,
        torch.tensor(positions, device=device),
        torch.from_numpy(read).to(device),
        torch.from_numpy(slots).to(device),
        torch.from_numpy(causal).to(device) if masked.any() else None,
    )
