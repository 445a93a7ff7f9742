"""Compressed KV: pooling groups of tokens, and attention over those beside a sliding window."""

from typing import Any

import torch
from torch import Tensor, nn

from archzoo.layers import Heads, Paged, PagedOp, Recurrent, Sharding, StateBatch

EMPTY = -1e30
"""The log of a weight of nothing."""


class Pool(Recurrent):
    """At the last of every `rate` tokens, each channel's mean under a softmax; otherwise zeros.

    It takes [values | logits], and `bias` adds to a logit by the token's place in its group. With
    `overlap` both parts have two halves: the first counts towards the next group.

    The state's first row is one more than the tokens of the group so far. Each half then has two:
    the log of its total weight, and its mean.
    """

    keep_fp32 = ("bias",)

    def __init__(self, size: int, rate: int, overlap: bool) -> None:
        super().__init__((3 + 2 * overlap, size))
        self.bias = nn.Parameter(torch.empty(rate, (1 + overlap) * size))

    def scan(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        (x, state), rate = tensors, len(self.bias)
        size, row = state.shape[1], 0
        begun = 0 if state.is_meta else int(state[0, 0])
        place, out = max(begun - 1, 0), state.new_zeros(len(x), size)
        weight, mean = state[1:].view(-1, 2, size).transpose(0, 1).flatten(1)
        weight = weight if begun else torch.full_like(weight, EMPTY)
        while row < len(x):
            values, logits = x[row : row + rate - place].float().chunk(2, 1)
            logits = torch.cat([weight[None], logits + self.bias[place : place + len(values)]])
            mean = (logits.softmax(0) * torch.cat([mean[None], values])).sum(0)
            weight, row = logits.logsumexp(0), row + len(values)
            if not (place := (place + len(values)) % rate):
                out[row - 1] = mean[-size:]
                weight = torch.cat([weight.new_full((size,), EMPTY), weight[:-size]])
                mean = torch.cat([mean.new_zeros(size), mean[:-size]])
        halves = torch.stack([weight.view(-1, size), mean.view(-1, size)], 1).flatten(0, 1)
        return out, torch.cat([state.new_full((1, size), place + 1), halves])

    def kernel(self, x: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
        from archzoo_deepseek.kernels import compressed  # a machine without a GPU may lack Triton

        return compressed.pool_groups(x, self.bias, pool, batch)


class JointAttention(PagedOp):
    """All heads attend to one vector for each key, which is its value too, and to a sink each.

    Call it with the queries and the window's `TokenCache`. A cache of one entry for every `rate`
    tokens may follow, and then the result of an `Indexer` that has chosen `top_k` of those.
    """

    keep_fp32 = ("sinks",)

    def __init__(self, heads: int, size: int, window: int, rate: int = 0, top_k: int = 0) -> None:
        super().__init__()
        self.window, self.rate, self.top_k = window, rate, top_k
        self.sinks = nn.Parameter(torch.empty(heads))
        queries, widths = Heads(heads, size), [size] + [size] * (rate > 0)
        widths += [top_k + (rate > 1)] * (top_k > 0)
        inputs = [[queries], *([Heads(1, width)] for width in widths)]
        self.sharding = Sharding(
            inputs=inputs, output=[queries], parameters={"sinks": Heads(heads)}
        )

    def reference(self, *tensors: Tensor) -> Tensor:
        q, keys, *rest, positions = tensors
        behind = (
            positions[:, None] - positions[-1] + torch.arange(len(keys), device=q.device).flip(0)
        )
        seen = (behind >= 0) & (behind < self.window)
        if rest:
            entries = torch.arange(len(rest[0]), device=q.device)
            complete = entries < (positions[:, None] + 1) // self.rate
            if self.top_k:  # the ids run from -1 to that of the incomplete group
                marks = complete.new_zeros(len(q), len(entries) + 2)
                complete &= marks.scatter_(1, rest[1].long() + 1, True)[:, 1:-1]
            keys, seen = torch.cat([keys, rest[0]]), torch.cat([seen, complete], 1)
        size, keys = keys.shape[1], keys.float()
        scores = q.float().unflatten(1, (-1, size)) @ keys.T * size**-0.5
        sinks = self.sinks[:, None].expand(len(q), -1, 1)
        scores = torch.cat([scores.masked_fill(~seen[:, None], -torch.inf), sinks], -1)
        return (scores.softmax(-1)[..., :-1] @ keys).flatten(1)

    def kernel(self, q: Tensor, recent: Paged, *rest: Any) -> Tensor:
        from archzoo_deepseek.kernels import compressed

        return compressed.attend(q, self.sinks, self.window, self.top_k, recent, *rest)
