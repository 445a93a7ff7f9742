"""RWKV's two layers with state."""

import torch
from torch import Tensor, nn

from archzoo.layers import CausalConv, Heads, Recurrent, Sharding, StateBatch


class PreviousToken(CausalConv):
    """The row before each row, or zeros: a convolution with constant taps."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 2, heads=[Heads(1, width)])
        del self.weight
        self.register_buffer(
            "weight", torch.tensor([1.0, 0.0]).repeat(width, 1, 1), persistent=False
        )


class WKV(Recurrent):
    """From [k | v | r] to `sigmoid(r)` times an average of the values so far, for each channel.

    A value counts as `exp(k)`, and fades by `exp(-exp(time_decay))` a token. The newest counts as
    `exp(k + time_first)` instead. The state is the average's two sums, and their common exponent.
    """

    keep_fp32 = "time_decay", "time_first"

    def __init__(self, channels: int) -> None:
        super().__init__((channels, 3))
        self.time_decay = nn.Parameter(torch.empty(channels))
        self.time_first = nn.Parameter(torch.empty(channels))
        each = Heads(channels)
        self.sharding = Sharding(
            inputs=[[each]] * 3,
            output=[each],
            states=[each],
            parameters={"time_decay": each, "time_first": each},
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        keys, values, gates, state = (tensor.float() for tensor in tensors)
        total, weight, exponent = state.unbind(1)
        exponent, rows = exponent.masked_fill(weight == 0, -1e38), []
        for k, v in zip(keys, values, strict=True):
            old, new, _ = _shares(exponent, k + self.time_first)
            rows.append((old * total + new * v) / (old * weight + new))
            old, new, exponent = _shares(exponent - self.time_decay.exp(), k)
            total, weight = old * total + new * v, old * weight + new
        y = torch.stack(rows) * gates.sigmoid()
        return y.to(tensors[0].dtype), torch.stack([total, weight, exponent], 1)

    def kernel(self, k: Tensor, v: Tensor, r: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
        from archzoo_rwkv.kernels import wkv  # Triton may be absent

        return wkv(k, v, r, self.time_decay, self.time_first, pool, batch)


def _shares(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`exp(a)` and `exp(b)` over the larger of them, and its exponent."""
    top = torch.maximum(a, b)
    return (a - top).exp(), (b - top).exp(), top
