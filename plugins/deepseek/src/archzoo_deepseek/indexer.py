"""The parts of DeepSeek Sparse Attention's indexer, which other families share."""

from typing import Any

import torch
from torch import Tensor

from archzoo import ArchzooError, Op, Stream
from archzoo.layers import Heads, Indexer, LayerNorm, Paged, RMSNorm, RotaryTable, Sharding

MAX_HEADS, MAX_HEAD_DIM = 128, 256


class Rotate(Op):
    """RoPE on each head of a stream, after the head's `norm` if there is one.

    A head's leading dimensions rotate, or with `trailing` its last. `inverse` undoes RoPE.
    A number as `norm` is the epsilon of an RMS norm without a weight. TP splits `heads`, if given.
    """

    def __init__(
        self,
        table: RotaryTable,
        head_dim: int,
        *,
        norm: RMSNorm | LayerNorm | float | None = None,
        trailing: bool = False,
        inverse: bool = False,
        heads: int = 0,
    ) -> None:
        super().__init__()
        if table.width > head_dim:
            raise ArchzooError(
                f"RoPE cannot rotate {table.width} dimensions of a head of {head_dim}"
            )
        self.table, self.head_dim, self.norm = table, head_dim, norm
        self.first = head_dim - table.width if trailing else 0
        self.interleaved, self.sign = table.rotary.spec.interleaved, -1 if inverse else 1
        if heads:
            each = [Heads(heads, head_dim)]
            self.sharding = Sharding(inputs=[each, [Heads(1, table.width)]], output=each)

    def forward(self, x: Stream, *more: Stream) -> Stream:
        return super().forward(x, self.table(x))

    def reference(self, *tensors: Tensor) -> Tensor:
        x, table = tensors[0].float().unflatten(1, (-1, self.head_dim)), tensors[1]
        weight, bias, eps, offset, centered = self._norm()
        if eps is not None:
            x = x - x.mean(-1, keepdim=True) if centered else x
            x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        x = x if weight is None else x * (weight.float() + offset)
        x = x if bias is None else x + bias
        cos, sin = table[:, None].chunk(2, -1)
        before, part, after = x.tensor_split([self.first, self.first + table.shape[1]], -1)
        a, b = (part[..., ::2], part[..., 1::2]) if self.interleaved else part.chunk(2, -1)
        pair = [a * cos - b * sin * self.sign, b * cos + a * sin * self.sign]
        rotated = torch.stack(pair, -1 if self.interleaved else -2).flatten(-2)
        return torch.cat([before, rotated, after], -1).flatten(1)

    def kernel(self, x: Tensor, table: Tensor) -> Tensor:
        from archzoo_deepseek.kernels import indexer  # a machine without a GPU may lack Triton

        rule = self.head_dim, self.first, self.interleaved, self.sign
        return indexer.rotate(x, table, self._norm(), *rule)

    def _norm(self) -> tuple[Tensor | None, Tensor | None, float | None, float, bool]:
        """Its weight, bias, epsilon and offset, and whether it subtracts the mean."""
        if isinstance(norm := self.norm, RMSNorm | LayerNorm):
            return norm.weight, norm.bias, norm.eps, norm.offset, norm.centered
        return None, None, None if norm is None else float(norm), 0.0, False


class LightningIndexer(Indexer):
    """Scores a key by `sum(weight * relu(q · k))` over the query's heads.

    Call it with the queries, the keys' `TokenCache`, and perhaps the weights [tokens, heads]. With
    `block`, the cache has a key for every so many tokens, and a query's own block is chosen too
    while it is incomplete.
    """

    def __init__(self, top_k: int, heads: int, head_dim: int, *, block: int = 1) -> None:
        super().__init__(top_k, block=block, keep_tail=True)
        check_heads(heads, head_dim)

    def reference(self, *tensors: Tensor) -> Tensor:
        q, keys, *weights, _ = (tensor.float() for tensor in tensors)
        scores: Tensor = (q.unflatten(1, (-1, keys.shape[1])) @ keys.T).relu()
        return weights[0][:, None] @ scores if weights else scores.sum(1, keepdim=True)

    def kernel(self, q: Tensor, keys: Paged, *rest: Any) -> None:
        from archzoo_deepseek.kernels import indexer

        *weights, scores = rest
        indexer.lightning_scores(q, keys, weights[0] if weights else None, scores, self.top_k)


def check_heads(heads: int, head_dim: int) -> None:
    if heads > MAX_HEADS or head_dim > MAX_HEAD_DIM:
        most = f"{MAX_HEADS} heads of {MAX_HEAD_DIM}"
        raise ArchzooError(f"an indexer can have up to {most}, not {heads} of {head_dim}")
