"""The gated delta rule with a stronger write than `GatedDeltaNet`'s."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Op, Unsupported
from archzoo.layers import Heads, Recurrent, Sharding, StateBatch

MAX_HEAD_DIM = 256


class StrongDeltaRule(Recurrent):
    """From [q | k | v] and [b | a] to `q @ S / sqrt(key size)`, for each head.

    q and k are scaled to length one. The state S decays by `exp(-exp(A_log) * softplus(a + dt_bias))`,
    and then `k @ S` moves towards v by `strength * sigmoid(b)`.
    """

    keep_fp32 = "A_log", "dt_bias"

    def __init__(self, keys: Heads, values: Heads, strength: float) -> None:
        super().__init__((values.count, keys.size, values.size))
        if values.count % keys.count or max(keys.size, values.size) > MAX_HEAD_DIM:
            raise Unsupported(
                f"linear_num_value_heads must be a multiple of linear_num_key_heads, and "
                f"linear_key_head_dim and linear_value_head_dim at most {MAX_HEAD_DIM}"
            )
        self.strength = strength
        self.A_log = nn.Parameter(torch.empty(values.count))
        self.dt_bias = nn.Parameter(torch.empty(values.count))
        each = Heads(values.count)
        self.sharding = Sharding(
            inputs=[[keys, keys, values], [each, each]],
            output=[values],
            states=[each],
            parameters={"A_log": each, "dt_bias": each},
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        qkv, ba, state = (tensor.float() for tensor in tensors)
        heads, key_size, value_size = state.shape
        qk = qkv[:, : -heads * value_size].unflatten(1, (-1, 1, key_size))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        queries, keys = qk.repeat_interleave(2 * heads // qk.shape[1], 1).chunk(2, 1)
        values = qkv[:, -heads * value_size :].unflatten(1, (heads, 1, value_size))
        writes = self.strength * ba[:, :heads, None, None].sigmoid()
        decays = (-self.A_log.exp() * F.softplus(ba[:, heads:] + self.dt_bias)).exp()
        rows = []
        for q, k, v, write, decay in zip(queries, keys, values, writes, decays, strict=True):
            state = state * decay[:, None, None]
            state = state + k.mT * (write * (v - k @ state))
            rows.append((q @ state).flatten())
        return (torch.stack(rows) * key_size**-0.5).to(tensors[0].dtype), state

    def kernel(self, qkv: Tensor, ba: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
        from archzoo_olmo.kernels import delta_rule  # Triton may be absent

        return delta_rule(qkv, ba, self.A_log, self.dt_bias, self.strength, pool, batch)


class GatedHeadNorm(Op):
    """An RMSNorm of each head, times the SiLU of a gate."""

    def __init__(self, heads: Heads, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(heads.size)), eps
        self.sharding = Sharding(inputs=[[heads], [heads]], output=[heads])

    def reference(self, *tensors: Tensor) -> Tensor:
        y = tensors[0].float().unflatten(1, (-1, len(self.weight)))
        normed = F.rms_norm(y, self.weight.shape, self.weight.float(), self.eps).flatten(1)
        return (normed * F.silu(tensors[1].float())).to(tensors[0].dtype)
