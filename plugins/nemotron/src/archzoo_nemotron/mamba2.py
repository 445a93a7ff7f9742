"""The Mamba-2 sub-layer, for any family that has it."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import AfterValidator
from torch import Tensor, nn

from archzoo import Module, Op, Stream, Unsupported
from archzoo.layers import (
    CausalConv,
    ColumnLinear,
    Heads,
    Recurrent,
    RowLinear,
    Sharding,
    StateBatch,
)

MAX_STATE_SIZE = 256
PENDING = 3
"""How many decoded tokens the kernels keep beside a state before they add them to it."""
_CHUNK = 64


def _ordered(limit: tuple[float, float]) -> tuple[float, float]:
    if not (0 <= limit[0] <= limit[1] and limit[0] < torch.inf):
        raise ValueError("Input should be a finite lower bound of 0 or more, then an upper bound")
    return limit


StepLimit = Annotated[tuple[float, float], AfterValidator(_ordered)]
"""A config's bounds on the time step."""


def slot_width(size: int, state_size: int) -> int:
    """The floats that a head has in a slot: its state, and then room for the pending tokens."""
    used = size * (state_size + 1) + PENDING * (size + state_size + 1)
    return used + -used % 32


class SelectiveScan(Recurrent):
    """From [x | b | c] and [z | dt] to `silu(z) * (state @ c + D * x)`, for each head.

    A token's time step is `softplus(dt + dt_bias)`, clamped to `limit`. The state decays by
    `exp(-exp(A_log) * step)` and gains `step * outer(x, b)`. A group's heads share b and c.

    Only `kernel` leaves tokens pending, so `scan` reads and writes the state alone.
    """

    keep_fp32 = "A_log", "dt_bias", "D"
    deterministic_kernel = True

    def __init__(self, heads: Heads, groups: Heads, limit: tuple[float, float]) -> None:
        super().__init__((heads.count, slot_width(heads.size, groups.size)))
        self.sizes, self.limit = (heads.size, groups.size), limit
        self.A_log = nn.Parameter(torch.empty(heads.count))
        self.dt_bias = nn.Parameter(torch.empty(heads.count))
        self.D = nn.Parameter(torch.empty(heads.count))
        each = Heads(heads.count)
        self.sharding = Sharding(
            inputs=[(heads, groups, groups), (heads, each)],
            output=[heads],
            states=[each],
            parameters={"A_log": each, "dt_bias": each, "D": each},
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        xbc, zdt, slot = (tensor.float() for tensor in tensors)
        heads, (size, state_size) = len(slot), self.sizes
        state = slot[:, : size * state_size].unflatten(1, self.sizes)
        x = xbc[:, : heads * size].unflatten(1, (heads, size))
        bc = xbc[:, heads * size :].unflatten(1, (-1, state_size))
        b, c = bc.repeat_interleave(2 * heads // bc.shape[1], 1).chunk(2, 1)
        z, dt = zdt.split([heads * size, heads], 1)
        step = F.softplus(dt + self.dt_bias).clamp(*self.limit)[..., None]
        values = x * step, b, c, -self.A_log.exp()[:, None] * step
        outputs = []
        for chunk in zip(*(v.transpose(0, 1).split(_CHUNK, 1) for v in values), strict=True):
            output, state = _one_chunk(state, *chunk)
            outputs.append(output.transpose(0, 1))
        y = (torch.cat(outputs) + self.D[:, None] * x).flatten(1) * F.silu(z)
        return y.to(tensors[0].dtype), F.pad(
            state.flatten(1), (0, slot.shape[1] - size * state_size)
        )

    def kernel(self, xbc: Tensor, zdt: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
        from archzoo_nemotron.kernels.scan import selective_scan  # Triton may be absent

        weights = self.A_log, self.dt_bias, self.D
        return selective_scan(xbc, zdt, pool, batch, self.sizes, *weights, self.limit)


def _one_chunk(
    state: Tensor, x: Tensor, b: Tensor, c: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Values are [heads, tokens, size], and `decay` is a logarithm."""
    # Summed span by span, since a difference of running sums would lose the small ones.
    between = decay.expand(-1, -1, decay.shape[1]).tril(-1).cumsum(1).exp().tril()
    kept = decay.cumsum(1).exp()
    output = kept * (c @ state.mT) + (c @ b.mT * between) @ x
    return output, kept[:, -1:] * state + (x.mT * between[:, -1:]) @ b


class GroupedRMSNorm(Op):
    """RMSNorm of each group of columns by itself."""

    def __init__(self, groups: Heads, eps: float) -> None:
        super().__init__()
        self.size, self.eps = groups.size, eps
        self.weight = nn.Parameter(torch.empty(groups.width))
        self.sharding = Sharding(inputs=[[groups]], output=[groups], parameters={"weight": groups})

    def reference(self, *tensors: Tensor) -> Tensor:
        x = tensors[0].float().unflatten(1, (-1, self.size))
        y = F.rms_norm(x, [self.size], eps=self.eps).flatten(1) * self.weight
        return y.to(tensors[0].dtype)

    def kernel(self, x: Tensor) -> Tensor:
        from archzoo_nemotron.kernels.norm import grouped_rms_norm

        return grouped_rms_norm(x, self.weight, self.size, self.eps)


class Mamba2(Module):
    """Map `z`, `x`, `b`, `c`, `dt`, `conv`, `ssm` (`A_log`, `dt_bias`, `D`), `norm` and `out`."""

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        head_dim: int,
        state_size: int,
        groups: int,
        taps: int,
        act: str,
        eps: float,
        limit: tuple[float, float],
        bias: bool,
        conv_bias: bool,
    ) -> None:
        super().__init__()
        x, b = Heads(heads, head_dim), Heads(groups, state_size)
        if heads % groups:
            raise Unsupported(f"{heads} Mamba heads do not form {groups} equal groups")
        if state_size > MAX_STATE_SIZE:
            raise Unsupported(
                f"a Mamba state's size can be 1 to {MAX_STATE_SIZE}, not {state_size}"
            )
        xbc, zdt = {"x": x.width, "b": b.width, "c": b.width}, {"z": x.width, "dt": heads}
        self.xbc = ColumnLinear(hidden, xbc, bias=bias, heads=[x, b, b])
        self.zdt = ColumnLinear(hidden, zdt, bias=bias, heads=[x, Heads(heads)])
        self.conv = CausalConv(self.xbc.outputs, taps, bias=conv_bias, act=act, heads=[x, b, b])
        self.ssm = SelectiveScan(x, b, limit)
        self.norm = GroupedRMSNorm(Heads(groups, x.width // groups), eps)
        self.out = RowLinear(x.width, hidden, bias=bias)

    def forward(self, x: Stream) -> Stream:
        return self.out(self.norm(self.ssm(self.conv(self.xbc(x)), self.zdt(x))))


def mamba2_weights(ours: str, theirs: str) -> dict[str, str]:
    """A weight map's entries for a `Mamba2`, stored as transformers stores it."""
    return {
        f"{ours}.{{z,x,b,c,dt}}": f"{theirs}.in_proj",
        f"{ours}.{{conv,norm,out}}": f"{theirs}.{{conv1d,norm,out_proj}}",
        f"{ours}.ssm": theirs,
    }
