"""Lightning attention: linear attention whose heads forget at constant rates."""

import torch
from torch import Tensor

from archzoo import Module, Stream, Unsupported
from archzoo.layers import ColumnLinear, Heads, RMSNorm, RowLinear, Sharding, StateBatch
from archzoo_nemotron.mamba2 import MAX_STATE_SIZE, SelectiveScan

_GATE = 32.0
"""Its SiLU is itself, exactly, in every dtype."""


class DecayingSum(SelectiveScan):
    """From [v | k | q] to `state @ q`. The state decays by `exp(-slope)` and gains `outer(v, k)`.

    That is Mamba-2's scan with a constant time step, and a constant gate that cancels it. So the
    state is held divided by `_GATE`.
    """

    def __init__(self, heads: Heads, slopes: Tensor) -> None:
        super().__init__(heads, heads, (1 / _GATE, 1 / _GATE))
        zeros = torch.zeros_like(slopes)
        constants = {"A_log": (_GATE * slopes).log(), "dt_bias": zeros, "D": zeros}
        for name, value in constants.items():
            delattr(self, name)
            self.register_buffer(name, value.float(), persistent=False)
        each = Heads(heads.count)
        self.sharding = Sharding(
            inputs=[[heads] * 3],
            output=[heads],
            states=[each],
            parameters=dict.fromkeys(constants, each),
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        vkq, state = tensors
        return super().scan(vkq, self._gates(vkq), state)

    def kernel(self, vkq: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:  # type: ignore[override]
        return super().kernel(vkq, self._gates(vkq), pool, batch)

    def _gates(self, vkq: Tensor) -> Tensor:
        return vkq.new_full((len(vkq), vkq.shape[1] // 3 + len(self.D)), _GATE)


class LightningAttention(Module):
    """Head n's slope, counting from 1, is `rate * 2 ** (-8 * n / heads)`."""

    def __init__(self, hidden: int, heads: Heads, rate: float, act: str) -> None:
        super().__init__()
        if heads.size > MAX_STATE_SIZE:
            raise Unsupported(f"head_dim is {heads.size}; it can be 1 to {MAX_STATE_SIZE}")
        parts = dict.fromkeys(("value", "key", "query"), heads.width)
        slopes = rate * 2 ** (-8 * torch.arange(1, heads.count + 1).double() / heads.count)
        self.vkq = ColumnLinear(hidden, parts, act=act, heads=[heads] * 3)
        self.sum = DecayingSum(heads, slopes)
        self.norm = RMSNorm(heads.width, 1e-6)
        self.gate = ColumnLinear(hidden, heads.width, act="sigmoid")
        self.out = RowLinear(heads.width, hidden)

    def forward(self, x: Stream) -> Stream:
        y = self.norm(self.sum(self.vkq(x)))
        return self.out(self.gate(x) * y)
