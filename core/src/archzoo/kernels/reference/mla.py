"""MLA in plain torch, in its absorbed form.

A head's key and value are projections of one cached latent vector. So W_UK is absorbed into the
query, all heads attend to the cached vectors, and W_UV is applied to the result.
"""

import torch
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.reference import attention
from archzoo.kernels.reference.elementwise import dense, normalize
from archzoo.kernels.specs import AttentionSpec, Latent, LayerCache


def cache_scale(cache: LayerCache) -> float:
    """An FP8 cache's one vector is key and value at once, so it takes the larger of the scales."""
    return float(max(cache.key_scale, cache.value_scale)) if cache.keys.itemsize == 1 else 1.0


def attend(
    q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch, by_row: bool = False
) -> Tensor:
    """Write every row to the KV cache, then attend: [rows, heads * v_dim].

    `by_row` makes it batch-invariant.
    """
    queries, vector, mqa, w_uv = absorb(q, kv, spec, by_row)
    attention.write_cache(
        cache.keys, batch.device.slots.long(), vector, scale := cache_scale(cache)
    )
    attend_fn = attention.attend_by_row if by_row else attention.attend
    attended = attend_fn(queries, mqa, LayerCache(cache.keys, cache.keys, scale, scale), batch)
    latents = attended.view(queries.shape)[..., : spec.rank].float()
    values = _by_head(latents, w_uv.mT, by_row)
    if spec.gate is not None:
        values = values * spec.gate.view(len(q), spec.heads, -1)
    return values.flatten(1).to(q.dtype)


def absorb(
    q: Tensor, kv: Tensor, spec: Latent, by_row: bool = False
) -> tuple[Tensor, Tensor, AttentionSpec, Tensor]:
    """MLA as multi-query attention: the queries, the one key of each row, the spec, and W_UV."""
    rank = spec.rank
    key = _rotate(kv[:, None, rank:].float(), spec)
    vector = torch.cat([normalize(kv[:, None, :rank], spec.norm), key.to(kv.dtype)], -1)

    matrix = dense(spec.weight, q.dtype).float()
    if spec.lora is not None:
        lora_a, lora_b = spec.lora
        matrix = matrix + lora_b.float() @ lora_a.float()
    matrices = matrix.unflatten(0, (spec.heads, -1))
    x = q.view(len(q), spec.heads, -1).float()
    absorbed = _by_head(x[..., : spec.nope_dim], matrices[:, : spec.nope_dim], by_row)
    queries = torch.cat([absorbed, _rotate(x[..., spec.nope_dim :], spec)], -1)
    if spec.query_scale is not None:
        queries = queries * spec.query_scale[:, None, None]
    return queries.to(q.dtype), vector, as_mqa(spec), matrices[:, spec.nope_dim :]


def as_mqa(spec: Latent) -> AttentionSpec:
    sizes = spec.heads, 1, spec.rank + spec.rope_dim
    return AttentionSpec(*sizes, spec.scale, spec.window, sinks=spec.sinks, chosen=spec.chosen)


def _rotate(x: Tensor, spec: Latent) -> Tensor:
    return x if spec.rotation is None else attention.rotate(x, spec.rotation, spec.interleaved)


def _by_head(x: Tensor, matrices: Tensor, by_row: bool) -> Tensor:
    """[rows, heads, in] times [heads, in, out]."""
    if by_row:  # a copy has the same alignment wherever the row was
        return torch.stack([torch.bmm(row[:, None].clone(), matrices)[:, 0] for row in x])
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
