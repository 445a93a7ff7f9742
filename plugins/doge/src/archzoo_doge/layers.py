"""Doge's dynamic mask: each key has a bias on its scores, and the highest biases are kept."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Module, Op, Stream
from archzoo.layers import Heads, Indexer, Paged, Sharding, TokenCache

PADDING = 16
"""Columns that a head gains. Only the first is used, and the rest keep the KV cache aligned."""


class KeyBias(Op):
    """`exp(A * softplus(x))`, for each KV head."""

    def __init__(self, kv_heads: int) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.empty(kv_heads))

    def reference(self, *tensors: Tensor) -> Tensor:
        return (self.A * F.softplus(tensors[0].float())).exp()


class FoldBias(Op):
    """From q, k and the keys' biases to a wider [q | k], whose scaled product includes the bias."""

    def __init__(self, q: Heads, kv: Heads) -> None:
        super().__init__()
        self.size = q.size
        wider = [Heads(heads.count, heads.size + PADDING) for heads in (q, kv)]
        self.sharding = Sharding(inputs=[[q], [kv], [Heads(kv.count)]], output=wider)

    def reference(self, *tensors: Tensor) -> Tensor:
        q, k, bias = tensors
        heads = F.pad(torch.cat([q, k], 1).unflatten(1, (-1, self.size)), (0, PADDING))
        heads[:, : -bias.shape[1], self.size].fill_(self.size**0.5)
        heads[:, -bias.shape[1] :, self.size] = bias
        return heads.flatten(1)


class CachedScores(Indexer):
    """A key's score is the same for every query: its entry in the cache."""

    def reference(self, *tensors: Tensor) -> Tensor:
        entries, positions = tensors
        return entries.float().T.expand(len(positions), -1, -1)

    def kernel(self, entries: Paged, scores: Tensor) -> None:
        from archzoo_doge.kernels import copy_scores  # a machine without a GPU may lack Triton

        copy_scores(entries, scores, self.top_k)


class HighestBiases(Module):
    def __init__(self, kv_heads: int, top_k: int) -> None:
        super().__init__()
        self.biases, self.choose = TokenCache(kv_heads), CachedScores(top_k, heads=kv_heads)

    def forward(self, bias: Stream) -> Stream:
        return self.choose(self.biases(bias))
