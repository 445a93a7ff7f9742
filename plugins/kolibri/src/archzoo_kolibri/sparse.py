"""Kolibri 1.1's choice of keys, in two stages, and the NVFP4 rounding that it was trained with."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Op
from archzoo.layers import Heads, Indexer, Paged, Sharding
from archzoo_deepseek.compressed import Pool

GROUP = 16
"""Values that share a scale in NVFP4."""


def nvfp4(x: Tensor) -> Tensor:
    """The nearest values that NVFP4 has: E2M1 codes times an E4M3 scale for each group."""
    groups = x.float().unflatten(1, (-1, GROUP))
    scale = (groups.abs().amax(-1, keepdim=True) / 6).clamp(2**-9, 448)
    scale = scale.to(torch.float8_e4m3fn).float()
    codes = (groups / scale).clamp(-6, 6)
    step = torch.where(codes.abs() < 2, 0.5, torch.where(codes.abs() < 4, 1.0, 2.0))
    return torch.flatten((codes / step).round() * step * scale, 1)


class Round(Op):
    def __init__(self, *parts: Heads) -> None:
        super().__init__()
        self.sharding = Sharding(inputs=[parts], output=parts)

    def reference(self, *tensors: Tensor) -> Tensor:
        return nvfp4(tensors[0])


class EachHeadNorm(Op):
    """A QK norm outside attention, for those who read its result before attention does."""

    def __init__(self, heads: Heads, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(heads.size)), eps
        self.sharding = Sharding(inputs=[[heads]], output=[heads])

    def reference(self, *tensors: Tensor) -> Tensor:
        x = tensors[0].unflatten(1, (-1, len(self.weight)))
        normed = F.rms_norm(x.float(), x.shape[2:], eps=self.eps).to(x.dtype)
        return (normed * self.weight).flatten(1)


class BlockMean(Pool):
    """Give it zeros as logits."""

    def __init__(self, size: int, block: int) -> None:
        super().__init__(size, block, overlap=False)
        del self.bias
        self.register_buffer("bias", torch.zeros(block, size), persistent=False)


def _scores(q: Tensor, keys: Tensor) -> Tensor:
    products: Tensor = q.float().unflatten(1, (-1, keys.shape[1])) @ keys.float().T
    return products.relu().sum(1, keepdim=True)


class BestBlocks(Indexer):
    """Takes the queries and the cache of the blocks' means. An incomplete block scores zero."""

    def reference(self, *tensors: Tensor) -> Tensor:
        q, means, positions = tensors
        count = int(positions[-1]) // self.block + 1
        complete = torch.arange(count, device=q.device) < (positions[:, None] + 1) // self.block
        return F.pad(_scores(q, means), (0, count - len(means))) * complete[:, None]

    def kernel(self, q: Tensor, means: Paged, scores: Tensor) -> None:
        from archzoo_deepseek.kernels.indexer import lightning_scores  # Triton may be absent

        last = (means.lengths - 1).clamp(min=0) // self.block
        scores.scatter_(2, last.long()[:, None, None], 0.0)  # overwritten if it is complete
        lightning_scores(q, means, None, scores, self.top_k - 1)


class BestKeys(Indexer):
    """Takes the queries, the keys' cache and the chosen blocks, within which it chooses `top_k`.

    The first `sinks` keys and the latest `local` are chosen beside those.
    """

    def __init__(self, top_k: int, sinks: int, local: int, pool_block: int) -> None:
        super().__init__(top_k + sinks + local)
        self.sinks, self.local, self.pool_block = sinks, local, pool_block

    def reference(self, *tensors: Tensor) -> Tensor:
        q, keys, blocks, positions = tensors
        j = torch.arange(len(keys), device=q.device)
        marks = blocks.new_zeros(len(q), len(keys) + 1, dtype=torch.bool)
        pooled = marks.scatter_(1, blocks.long() + 1, True)[:, j // self.pool_block + 1]
        always = (j < self.sinks) | (j > positions[:, None] - self.local)
        scores = _scores(q, keys)[:, 0].masked_fill(~pooled, -torch.inf)
        return scores.masked_fill(always, torch.inf)[:, None]

    def kernel(self, q: Tensor, keys: Paged, blocks: Tensor, scores: Tensor) -> None:
        from archzoo_deepseek.kernels.indexer import lightning_scores
        from archzoo_kolibri.kernels import restrict

        lightning_scores(q, keys, None, scores, self.top_k)
        restrict(scores, keys.lengths, blocks, self.top_k, self.pool_block, self.sinks, self.local)
