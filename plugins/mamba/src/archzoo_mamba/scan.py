"""The Mamba-1 sub-layer, for any family that has it."""

from collections.abc import Callable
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

MAX_STATE_SIZE = 256


class ChannelScan(Recurrent):
    """From x, z, dt, b and c to `silu(z) * (state @ c + D * x)`, with a state for each channel.

    A token's time step is `softplus(dt)`. The state decays by `exp(-exp(A_log) * step)` and gains
    `step * x * b`. If b and c are several times the state's size, each is for a run of channels.
    """

    keep_fp32 = "A_log", "D"

    def __init__(self, channels: int, size: int) -> None:
        super().__init__((channels, size))
        if size > MAX_STATE_SIZE:
            raise Unsupported(f"a Mamba state's size can be 1 to {MAX_STATE_SIZE}, not {size}")
        self.A_log = nn.Parameter(torch.empty(channels, size, device="meta"))
        self.D = nn.Parameter(torch.empty(channels, device="meta"))
        each, shared = Heads(channels), Heads(1, size)
        self.sharding = Sharding(
            inputs=[[each], [each], [each], [shared], [shared]],
            output=[each],
            states=[each],
            parameters={"A_log": each, "D": each},
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        x, z, dt, b, c, state = (tensor.float() for tensor in tensors)
        state = state.unflatten(0, (b.shape[1] // state.shape[1], -1))
        values, steps = (t.unflatten(1, (len(state), -1, 1)) for t in (x, F.softplus(dt)))
        b, c = (t.unflatten(1, (len(state), 1, -1)) for t in (b, c))
        rates, rows = -self.A_log.exp().view_as(state), []
        for value, step, write, read in zip(values, steps, b, c, strict=True):
            state = state * (rates * step).exp() + step * value * write
            rows.append((state @ read.mT).flatten())
        y = (torch.stack(rows) + self.D.flatten() * x) * F.silu(z)
        return y.to(tensors[0].dtype), state.flatten(0, 1)

    def kernel(
        self,
        x: Tensor,
        z: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        pool: Tensor,
        batch: StateBatch,
    ) -> Tensor:
        from archzoo_mamba.kernels import channel_scan  # Triton may be absent

        return channel_scan(x, z, dt, b, c, self.A_log, self.D, pool, batch)


class Mamba(Module):
    """`norm` makes a norm of a given width, for the time step's low-rank form, b and c."""

    def __init__(
        self,
        hidden: int,
        channels: int,
        *,
        state_size: int,
        rank: int | Literal["auto"],
        taps: int,
        act: str,
        bias: bool,
        conv_bias: bool,
        norm: Callable[[int], Module] | None = None,
    ) -> None:
        super().__init__()
        rank = -(-hidden // 16) if rank == "auto" else rank
        self.sizes = rank, state_size, state_size
        self.xz = ColumnLinear(hidden, {"x": channels, "z": channels}, bias=bias)
        self.conv = CausalConv(channels, taps, bias=conv_bias, act=act)
        self.select = RowLinear(channels, sum(self.sizes))
        self.norms = nn.ModuleList(map(norm, self.sizes) if norm else ())
        self.dt = ColumnLinear(rank, channels, bias=True)
        self.ssm = ChannelScan(channels, state_size)
        self.out = RowLinear(channels, hidden, bias=bias)

    def forward(self, h: Stream) -> Stream:
        x, z = self.xz(h).split(self.out.inputs, self.out.inputs)
        x = self.conv(x)
        parts = self.select(x).split(*self.sizes)
        dt, b, c = [norm(part) for norm, part in zip(self.norms, parts, strict=False)] or parts
        return self.out(self.ssm(x, z, self.dt(dt), b, c))


def mamba_weights(ours: str, theirs: str) -> dict[str, str]:
    """A weight map's entries for a `Mamba`, stored as transformers stores it."""
    return {
        f"{ours}.{{x,z}}": f"{theirs}.in_proj",
        f"{ours}.{{conv,select,dt,out}}": f"{theirs}.{{conv1d,x_proj,dt_proj,out_proj}}",
        f"{ours}.norms.{{0,1,2}}": f"{theirs}.{{dt,b,c}}_layernorm",
        f"{ours}.ssm": theirs,
    }
