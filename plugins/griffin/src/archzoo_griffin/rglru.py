"""The real-gated linear recurrent unit (RG-LRU)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo.layers import Heads, Recurrent, Sharding, StateBatch


def _per_head(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A projection of each head's channels alone. Its matrices are [in, out]."""
    by_head = x.unflatten(1, bias.shape).transpose(0, 1)
    return torch.baddbmm(bias[:, None], by_head, weight).transpose(0, 1).flatten(1)


class RGLRU(Recurrent):
    """From x, and whether a row is its sequence's first, to the state.

    i and r are the input and recurrent gates' logits. With
    `a = exp(-8 * sigmoid(r) * softplus(recurrent_param))`, the state becomes `a * state`, plus
    `sigmoid(i) * x`, which past the first token is times `sqrt(1 - a * a)`.
    """

    def __init__(self, heads: Heads) -> None:
        super().__init__((heads.width,))
        matrices = (heads.count, heads.size, heads.size)
        self.input_gate_weight = nn.Parameter(torch.empty(matrices, device="meta"))
        self.recurrent_gate_weight = nn.Parameter(torch.empty(matrices, device="meta"))
        self.input_gate_bias = nn.Parameter(torch.empty(heads.count, heads.size))
        self.recurrent_gate_bias = nn.Parameter(torch.empty(heads.count, heads.size))
        self.recurrent_param = nn.Parameter(torch.empty(heads.width))
        split = {name: Heads(heads.count) for name, _ in self.named_parameters()}
        if heads.count > 1:
            self.sharding = Sharding(
                inputs=[[heads], [Heads(1)]],
                output=[heads],
                states=[heads],
                parameters=split | {"recurrent_param": heads},
            )

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            _per_head(x, self.input_gate_weight, self.input_gate_bias),
            _per_head(x, self.recurrent_gate_weight, self.recurrent_gate_bias),
            F.softplus(self.recurrent_param.float()),
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        x, first, state, i, r, rate = (t.float() for t in (*tensors, *self._gates(tensors[0])))
        kept = (-8 * r.sigmoid() * rate).exp()
        added = i.sigmoid() * x * torch.where(first > 0, 1, (1 - kept * kept).sqrt())
        rows = [state := a * state + b for a, b in zip(kept, added, strict=True)]
        return torch.stack(rows).to(tensors[0].dtype), state

    def kernel(self, x: Tensor, first: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
        from archzoo_griffin.kernels import rglru  # Triton may be absent

        i, r, rate = self._gates(x)
        return rglru(x, i, r, first, rate, pool, batch)
