"""Kimi Delta Attention (KDA), for any family that has it: a delta rule that decays by channel."""

from collections.abc import Sequence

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


class ChannelDeltaRule(Recurrent):
    """From [q | k | v], f, g and b to `norm(q @ S / sqrt(size)) * sigmoid(g)`, for each head.

    q and k are scaled to length one. Each row of the state S decays by its own channel of
    `exp(-exp(A_log) * softplus(f + dt_bias))`, or with a `lower_bound`, of
    `exp(lower_bound * sigmoid(exp(A_log) * (f + dt_bias)))`. Then `k @ S` moves towards v by
    `sigmoid(b)`. `gain` is the RMSNorm's weight.
    """

    keep_fp32 = "A_log", "dt_bias"
    deterministic_kernel = True

    def __init__(
        self, heads: Heads, eps: float, lower_bound: float | None, a_shape: Sequence[int]
    ) -> None:
        super().__init__((heads.count, heads.size, heads.size))
        self.eps, self.lower_bound = eps, lower_bound
        self.A_log = nn.Parameter(torch.empty(*a_shape))
        self.dt_bias = nn.Parameter(torch.empty(heads.width))
        self.gain = nn.Parameter(torch.empty(heads.size))
        each = Heads(heads.count)
        self.sharding = Sharding(
            inputs=[[heads] * 3, [heads], [heads], [each]],
            output=[heads],
            states=[each],
            parameters={"A_log": each, "dt_bias": heads},
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        *streams, state = tensors
        qkv, f, g, b = (x.float().unflatten(1, (-1, x.shape[1] // len(state))) for x in streams)
        q, k, v = qkv.view(len(qkv), 3, *state.shape[:2]).unbind(1)
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS) for x in (q, k))
        values = q * q.shape[-1] ** -0.5, k, v, b.sigmoid(), self.log_decay(f)
        outputs = []
        for chunk in zip(*(x.transpose(0, 1).split(_CHUNK, 1) for x in values), strict=True):
            output, state = _one_chunk(state, *chunk)
            outputs.append(output.transpose(0, 1))
        y = F.rms_norm(torch.cat(outputs), self.gain.shape, self.gain.float(), self.eps)
        return (y * g.sigmoid()).flatten(1).to(tensors[0].dtype), state

    def log_decay(self, f: Tensor) -> Tensor:
        """From f [tokens, heads, size]."""
        rate, x = self.A_log.exp().view(-1, 1), f + self.dt_bias.view(f.shape[1:])
        if self.lower_bound is None:
            return -rate * F.softplus(x)
        return self.lower_bound * torch.sigmoid(rate * x)

    def kernel(
        self, qkv: Tensor, f: Tensor, g: Tensor, b: Tensor, pool: Tensor, batch: StateBatch
    ) -> Tensor:
        from archzoo_kimi.kernels import Weights, delta_rule  # Triton may be absent

        weights = Weights(self.A_log, self.dt_bias, self.lower_bound, self.gain, self.eps)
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
        if head_dim > MAX_HEAD_DIM:
            raise Unsupported(f"a KDA head's size can be 1 to {MAX_HEAD_DIM}, not {head_dim}")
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
        self.rule = ChannelDeltaRule(each, eps, lower_bound, a_shape or [heads])
        self.o = RowLinear(each.width, hidden)

    def forward(self, x: Stream) -> Stream:
        if self.rank is None:
            f, g, b = x, x, self.b(x)
        else:
            f, g, b = self.low(x).split(self.rank, self.rank, self.heads)
        return self.o(self.rule(self.conv(self.qkv(x)), self.f(f), self.g(g), b))
