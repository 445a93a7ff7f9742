"""MiniMax Sparse Attention's indexer: each KV head chooses the blocks that hold its best keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.layers import Indexer, Paged
from archzoo_deepseek.indexer import check_heads


class BlockIndexer(Indexer):
    """A block scores its largest `q · k`. The `local` latest blocks come before all others.

    Call it with the queries and the keys' `TokenCache`.
    """

    def __init__(self, top_k: int, heads: int, head_dim: int, block: int, local: int) -> None:
        super().__init__(top_k, block=block, heads=heads)
        check_heads(heads, head_dim)
        self.local = local

    def reference(self, *tensors: Tensor) -> Tensor:
        q, keys, positions = tensors[0].float(), tensors[1].float(), tensors[2][:, None, None]
        scores = F.pad(q.unflatten(1, (self.heads, -1)) @ keys.T, (0, -len(keys) % self.block))
        at = torch.arange(scores.shape[-1], device=q.device)
        causal = scores.masked_fill(at > positions, -torch.inf)
        best: Tensor = causal.unflatten(2, (-1, self.block)).amax(3)
        behind = positions // self.block - at[: best.shape[-1]]
        return best.masked_fill(behind < self.local, torch.inf)

    def kernel(self, q: Tensor, keys: Paged, scores: Tensor) -> None:
        from archzoo_minimax.kernels import block_scores  # a machine without a GPU may lack Triton

        block_scores(q, keys, scores, self.top_k, self.block, self.local)
