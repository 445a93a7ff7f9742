"""The matrix LSTM's recurrence, with the norm and the gate on its output."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Unsupported
from archzoo.layers import Heads, Recurrent, Sharding, StateBatch

MAX_KEY_SIZE, MAX_VALUE_SIZE = 256, 4096
_CHUNK = 64


class MatrixMemory(Recurrent):
    """From [q | k | v | o] and [i | f] to `sigmoid(o) * norm(C @ q / max(|n @ q|, 1))`, by head.

    q is divided by the root of its size, and i and f are soft-capped at `cap`. The memory C and the
    normaliser n decay by `sigmoid(f)`, and gain `exp(i)` times `outer(v, k)` and k. Both are held
    divided by `exp(m)`, so as not to overflow; the second state is [n | m]. `eps` is added to the
    divisor in that scale. `weight` and `bias` are the LayerNorm's.
    """

    deterministic_kernel = True

    def __init__(
        self, keys: Heads, values: Heads, cap: float, eps: float, norm_eps: float, bias: bool
    ) -> None:
        super().__init__((keys.count, values.size, keys.size), (keys.count, keys.size + 1))
        if keys.size > MAX_KEY_SIZE or values.size > MAX_VALUE_SIZE:
            raise Unsupported(
                f"num_heads, qk_dim_factor and v_dim_factor give keys of size {keys.size} and "
                f"values of {values.size}; the most are {MAX_KEY_SIZE} and {MAX_VALUE_SIZE}"
            )
        self.cap, self.eps, self.norm_eps = cap, eps, norm_eps
        self.weight = nn.Parameter(torch.empty(values.width))
        self.bias = nn.Parameter(torch.empty(values.width)) if bias else None
        each = Heads(keys.count)
        self.sharding = Sharding(
            inputs=[[keys, keys, values, values], [each, each]],
            output=[values],
            states=[each, each],
            parameters={name: values for name, _ in self.named_parameters()},
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkvo, gates, memory, normaliser = (tensor.float() for tensor in tensors)
        heads, value_size, key_size = memory.shape
        *qkv, o = qkvo.split([heads * key_size] * 2 + [heads * value_size] * 2, 1)
        i, f = (self.cap * torch.tanh(gates / self.cap)).chunk(2, 1)
        q, k, v, i, f = (x.unflatten(1, (heads, -1)).transpose(0, 1) for x in (*qkv, i, f))
        states, outputs = (memory, *normaliser[:, None].split([key_size, 1], 2)), []
        inputs = q * key_size**-0.5, k, v, i, F.logsigmoid(f)
        for chunk in zip(*(x.split(_CHUNK, 1) for x in inputs), strict=True):
            output, states = self._one_chunk(states, *chunk)
            outputs.append(output.transpose(0, 1))
        y = F.layer_norm(torch.cat(outputs), [value_size], eps=self.norm_eps).flatten(1)
        y = y * self.weight if self.bias is None else y * self.weight + self.bias
        return (y * o.sigmoid()).to(tensors[0].dtype), states[0], torch.cat(states[1:], 2)[:, 0]

    def kernel(
        self, qkvo: Tensor, gates: Tensor, memories: Tensor, normalisers: Tensor, batch: StateBatch
    ) -> Tensor:
        from archzoo_xlstm.kernels import Weights, matrix_lstm  # Triton may be absent

        weights = Weights(self.cap, self.eps, self.weight, self.bias, self.norm_eps)
        return matrix_lstm(qkvo, gates, memories, normalisers, batch, weights)

    def _one_chunk(
        self, states: tuple[Tensor, ...], q: Tensor, k: Tensor, v: Tensor, i: Tensor, decay: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Values are [heads, tokens, size]. `i` and `decay` are logarithms."""
        (memory, n, m), tokens = states, decay.shape[1]
        later = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).triu(1)
        # Summed span by span, since a difference of running sums would lose the small ones.
        spans = decay.expand(-1, -1, tokens).tril(-1).cumsum(1)
        written, kept = (spans + i.mT).masked_fill(later, -torch.inf), decay.cumsum(1) + m
        m = torch.maximum(kept, written.amax(2, keepdim=True))
        written, kept = (written - m).exp(), (kept - m).exp()
        scores = q @ k.mT * written
        total = kept * (q @ n.mT) + scores.sum(2, keepdim=True)
        y = (kept * (q @ memory.mT) + scores @ v) / (total.abs().maximum((-m).exp()) + self.eps)
        written, kept = written[:, -1:], kept[:, -1:]
        return y, (kept * memory + (v.mT * written) @ k, kept * n + written @ k, m[:, -1:])
