"""Latent attention in plain torch.

A head's key and value are products of one cached vector. So the key's matrix goes onto the query
(absorbing it), all heads attend to the cached vectors, and the value's matrix expands the result.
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
    """Store every row's vector, then attend: [rows, heads * value_size].

    With `by_row`, no shape depends on a row's neighbours.
    """
    rank, scale = spec.rank, cache_scale(cache)
    key = attention.rotate(kv[:, None, rank:].float(), spec.rotation, spec.interleaved)
    vector = torch.cat([normalize(kv[:, None, :rank], spec.norm), key.to(kv.dtype)], -1)
    attention.write_cache(cache.keys, batch.device.slots.long(), vector, scale)

    matrix = dense(spec.weight, q.dtype).float()
    if spec.lora is not None:
        down, up = spec.lora
        matrix = matrix + up.float() @ down.float()
    matrices = matrix.unflatten(0, (spec.heads, -1))
    x = q.view(len(q), spec.heads, -1).float()
    absorbed = _by_head(x[..., : spec.plain], matrices[:, : spec.plain], by_row)
    turned = attention.rotate(x[..., spec.plain :], spec.rotation, spec.interleaved)
    queries = torch.cat([absorbed, turned], -1).to(q.dtype)

    heads = AttentionSpec(spec.heads, 1, rank + spec.turned, spec.scale)
    mix = attention.attend_by_row if by_row else attention.attend
    mixed = mix(queries, heads, LayerCache(cache.keys, cache.keys, scale, scale), batch)
    latents = mixed.view(queries.shape)[..., :rank].float()
    return _by_head(latents, matrices[:, spec.plain :].mT, by_row).flatten(1).to(q.dtype)


def _by_head(x: Tensor, matrices: Tensor, by_row: bool) -> Tensor:
    """[rows, heads, in] times [heads, in, out]."""
    if by_row:  # a copy is aligned alike wherever the row lay
        return torch.stack([torch.bmm(row[:, None].clone(), matrices)[:, 0] for row in x])
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
