"""Qwen4's per-layer embeddings: hashed n-grams, gated into every residual stream."""

from itertools import count, islice
from math import isqrt, sqrt

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Module, Op, Stream, TokenIds, Unsupported
from archzoo.layers import Embedding, Recurrent, StateBatch
from archzoo_qwen4.streams import StreamNorm, whole

MAX_REACH = 64
FLOOR = 1e-6


def table_sizes(least: int, heads: int, layer: int) -> list[int]:
    """Each head of each layer takes the next prime."""
    primes = (n for n in count(max(least, 2)) if all(n % k for k in range(2, isqrt(n) + 1)))
    return list(islice(primes, layer * heads, (layer + 1) * heads))


class NgramHash(Recurrent):
    """From token ids to a row of the table for each head; first the heads of pairs, and so on.

    An n-gram reaches no further back than the last `end` token, which also stands for whatever
    lies before a sequence. The state is the latest ids plus one.
    """

    deterministic_kernel = True

    def __init__(self, length: int, sizes: list[int], vocab: int, end: int) -> None:
        super().__init__((length - 1,))
        self.end = end
        self.multipliers = nn.Parameter(torch.empty(length))
        self.sizes = nn.Parameter(torch.empty(len(sizes)))
        self.offsets = nn.Parameter(torch.empty(len(sizes)))
        self.integers = {
            "multipliers": range((2**63 - 1) // max(vocab, end + 1)),
            "sizes": range(1, sizes[-1] + 1),
            "offsets": range(sum(sizes[:-1]) + 1),
        }

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ids, past = tensors
        history = torch.cat([past.long() - 1, ids.long()])
        grams = history.unfold(0, len(past) + 1, 1).flip(1)
        ended = ((grams[:, 1:] == self.end) | (grams[:, 1:] < 0)).cumsum(1) > 0
        earlier = grams[:, 1:].masked_fill(ended, self.end) * self.multipliers[1:]
        hashes = [grams[:, 0] * self.multipliers[0]]
        for term in earlier.T:
            hashes.append(hashes[-1] ^ term)
        mixed = torch.stack(hashes[1:], 1).repeat_interleave(len(self.sizes) // len(past), 1)
        return (mixed % self.sizes + self.offsets).int(), history[len(ids) :] + 1.0

    def kernel(self, ids: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
        from archzoo_qwen4 import kernels

        tables = self.multipliers, self.sizes, self.offsets
        return kernels.ngram_hash(ids, pool, batch, *tables, self.end)


class DilatedConv(Recurrent):
    """SiLU of a depthwise causal convolution whose taps lie `step` tokens apart."""

    deterministic_kernel = True

    def __init__(self, channels: int, taps: int, step: int) -> None:
        if not 0 < (reach := (taps - 1) * step) <= MAX_REACH:
            raise Unsupported(
                f"ple_conv_kernel_size={taps} and ngram_size={step} reach {reach} tokens back; "
                f"that can be 1 to {MAX_REACH}"
            )
        super().__init__((reach, channels))
        self.step, self.weight = step, nn.Parameter(torch.empty(channels, 1, taps))

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        x, past = tensors
        history = torch.cat([past, x.float()])
        taps = history.unfold(0, len(past) + 1, 1)[..., :: self.step]
        return F.silu((taps * self.weight[:, 0]).sum(-1)).to(x.dtype), history[len(x) :]

    def kernel(self, x: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
        from archzoo_qwen4 import kernels

        return kernels.dilated_conv(x, pool, batch, self.weight, self.step)


class GatedValue(Op):
    """One value for each stream, times the sigmoid of the signed root of its key's score."""

    def reference(self, *tensors: Tensor) -> Tensor:
        keys, queries, value = (tensor.float() for tensor in tensors)
        scores = (keys * queries).unflatten(1, (-1, value.shape[1])).sum(2) / sqrt(value.shape[1])
        gates: Tensor = (scores.sign() * scores.abs().clamp(min=FLOOR).sqrt()).sigmoid()
        return (gates[..., None] * value[:, None]).flatten(1).to(tensors[0].dtype)

    def kernel(self, keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
        from archzoo_qwen4 import kernels

        return kernels.gated_value(keys, queries, value, FLOOR)


class NgramLayer(Module):
    """What to add to the streams."""

    def __init__(
        self, hashed: NgramHash, table: Embedding, conv: DilatedConv, hidden: int, eps: float
    ) -> None:
        super().__init__()
        self.ids, self.hash, self.table, self.conv = TokenIds(), hashed, table, conv
        width, wide = len(hashed.sizes) * table.weight.shape[1], len(conv.weight)
        self.key, self.value, self.gate = whole(width, wide), whole(width, hidden), GatedValue()
        self.norm_key = StreamNorm(wide // hidden, hidden, eps)
        self.norm_query = StreamNorm(wide // hidden, hidden, eps)
        self.norm_conv = StreamNorm(wide // hidden, hidden, eps)

    def forward(self, h: Stream) -> Stream:
        embedded = self.table(self.hash(self.ids(h)))
        keys = self.norm_key(self.key(embedded))
        gated = self.gate(keys, self.norm_query(h), self.value(embedded))
        return gated + self.conv(self.norm_conv(gated))
