"""Kimi Delta Attention (KDA), for any family that has it: a delta rule that decays by channel."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Module, Stream, Unsupported
from archzoo.layers import (
    CausalConv,
    ColumnLinear,
    Heads,
    Recurrent,
    RowLinear,
    Sharding,
    StateBatch,
)

MAX_HEAD_DIM = 256
L2_EPS = 1e-6
_CHUNK = 16


class DeltaRule(Recurrent):
    """From [q | k | v], f, g and b to `norm(q @ S / sqrt(key size)) * gate(g)`, for each head.

    q and k are scaled to length one, and consecutive heads may share them. The state S decays by
    `exp(-exp(A_log) * softplus(f + dt_bias))`, or with a `lower_bound`, by
    `exp(lower_bound * sigmoid(exp(A_log) * (f + dt_bias)))`: `by_channel`, each row by its own f.
    Then `k @ S` moves towards v by `strength * sigmoid(b)`. `gain` is the RMSNorm's weight.
    """

    keep_fp32 = "A_log", "dt_bias"
    deterministic_kernel = True

    def __init__(
        self,
        keys: Heads,
        values: Heads,
        eps: float,
        *,
        by_channel: bool = True,
        lower_bound: float | None = None,
        strength: float = 1.0,
        gate: Literal["sigmoid", "silu"] = "sigmoid",
        a_shape: Sequence[int] = (),
    ) -> None:
        super().__init__((values.count, keys.size, values.size))
        if (size := max(keys.size, values.size)) > MAX_HEAD_DIM:
            raise Unsupported(f"a delta-rule head's size can be 1 to {MAX_HEAD_DIM}, not {size}")
        if values.count % keys.count:
            raise Unsupported(
                f"{values.count} delta-rule heads cannot share {keys.count} key heads"
            )
        self.eps, self.lower_bound, self.strength, self.gate = eps, lower_bound, strength, gate
        each, decays = Heads(values.count), Heads(values.count, keys.size if by_channel else 1)
        self.A_log = nn.Parameter(torch.empty(*a_shape or [each.count]))
        self.dt_bias = nn.Parameter(torch.empty(decays.width))
        self.gain = nn.Parameter(torch.empty(values.size))
        self.sharding = Sharding(
            inputs=[[keys, keys, values], [decays], [values], [each]],
            output=[values],
            states=[each],
            parameters={"A_log": each, "dt_bias": decays},
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        qkv, *streams, state = tensors
        heads, key_size, value_size = state.shape
        qk, v = qkv.float().tensor_split([-heads * value_size], 1)
        v, f, g, b = (x.float().unflatten(1, (heads, -1)) for x in (v, *streams))
        qk = qk.unflatten(1, (-1, key_size))
        qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)
        q, k = qk.repeat_interleave(2 * heads // qk.shape[1], 1).chunk(2, 1)
        values = q * key_size**-0.5, k, v, self.strength * b.sigmoid(), self.log_decay(f)
        outputs = []
        for chunk in zip(*(x.transpose(0, 1).split(_CHUNK, 1) for x in values), strict=True):
            output, state = _one_chunk(state, *chunk)
            outputs.append(output.transpose(0, 1))
        y = F.rms_norm(torch.cat(outputs), self.gain.shape, self.gain.float(), self.eps)
        gate = F.silu(g) if self.gate == "silu" else g.sigmoid()
        return (y * gate).flatten(1).to(qkv.dtype), state

    def log_decay(self, f: Tensor) -> Tensor:
        """From f [tokens, heads, key size or 1]."""
        rate, x = self.A_log.exp().view(-1, 1), f + self.dt_bias.view(f.shape[1:])
        if self.lower_bound is None:
            return -rate * F.softplus(x)
        return self.lower_bound * torch.sigmoid(rate * x)

    def kernel(
        self, qkv: Tensor, f: Tensor, g: Tensor, b: Tensor, pool: Tensor, batch: StateBatch
    ) -> Tensor:
        from archzoo_kimi.kernels import Weights, delta_rule  # Triton may be absent

        decay = self.A_log, self.dt_bias, self.lower_bound
        weights = Weights(*decay, self.gain, self.eps, self.strength, self.gate)
        return delta_rule(qkv, f, g, b, pool, batch, weights)


def _one_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Values are [heads, tokens, size], and `decay` is a logarithm."""
    running = decay.double().cumsum(1)  # in fp32, its differences would lose the small decays
    between = (running[:, :, None] - running[:, None]).float().clamp(max=0).exp()
    kept, seen = running.float().exp(), between * k[:, None]
    reads, system = ((seen @ x[..., None])[..., 0].tril() for x in (q, k * beta))
    wanted = beta * (v - (k * kept) @ state)
    written = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    output = (q * kept) @ state + reads @ written
    return output, kept[:, -1:].mT * state + seen[:, -1].mT @ written


class KDA(Module):
    """Map `q`, `k`, `v`, each one's `_conv`, `f`, `g`, `b`, `o`, and the parameters of `rule`.

    With a `rank`, `f` and `g` read `f_a` and `g_a`, of that width. `a_shape` is that of the
    checkpoint's `A_log`, if it is not [heads].
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        head_dim: int,
        taps: int,
        act: str,
        eps: float,
        rank: int | None = None,
        lower_bound: float | None = None,
        a_shape: Sequence[int] = (),
    ) -> None:
        super().__init__()
        each, self.heads, self.rank = Heads(heads, head_dim), heads, rank
        self.qkv = ColumnLinear(hidden, dict.fromkeys("qkv", each.width), heads=[each] * 3)
        channels = {f"{part}_conv": each.width for part in "qkv"}
        self.conv = CausalConv(channels, taps, act=act, heads=[each] * 3)
        if rank is None:
            self.b = ColumnLinear(hidden, heads, heads=[Heads(heads)])
        else:  # small, so one launch that every TP rank repeats
            low = {"f_a": rank, "g_a": rank, "b": heads}
            self.low = ColumnLinear(hidden, low, heads=[Heads(1, 2 * rank + heads)])
        self.f = ColumnLinear(rank or hidden, each.width, heads=[each])
        self.g = ColumnLinear(rank or hidden, each.width, heads=[each])
        self.rule = DeltaRule(each, each, eps, lower_bound=lower_bound, a_shape=a_shape)
        self.o = RowLinear(each.width, hidden)

    def forward(self, x: Stream) -> Stream:
        if self.rank is None:
            f, g, b = x, x, self.b(x)
        else:
            f, g, b = self.low(x).split(self.rank, self.rank, self.heads)
        return self.o(self.rule(self.conv(self.qkv(x)), self.f(f), self.g(g), b))
