"""Zamba's Mamba-1 sub-layer, whose heads of channels each select their own time step, b and c."""

import torch
from torch import Tensor, nn

from archzoo import Module, Stored, Stream
from archzoo.layers import CausalConv, ColumnLinear, Heads, RowLinear, Sharding, StateBatch
from archzoo_mamba.scan import ChannelScan


class HeadScan(ChannelScan):
    """From x and z. It holds the projections from each head's x to its dt, b and c."""

    def __init__(self, heads: Heads, size: int, rank: int) -> None:
        super().__init__(heads.width, size)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(heads.count, *shape, device="meta"))

        self.sizes = [rank, size, size]
        self.x_proj_weight = parameter(sum(self.sizes), heads.size)
        self.dt_proj_weight, self.dt_proj_bias = parameter(heads.size, rank), parameter(heads.size)
        self.A_log, self.D = parameter(heads.size, size), parameter(heads.size)
        split = {name: Heads(heads.count) for name, _ in self.named_parameters()}
        self.sharding = Sharding(
            inputs=[[heads], [heads]],
            output=[heads],
            states=[heads],
            parameters=split if heads.count > 1 else {},
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        x, z, state = tensors
        return super().scan(x, z, *self._select(x), state)

    def kernel(self, x: Tensor, z: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:  # type: ignore[override]
        dt, b, c = self._select(x)
        return super().kernel(x, z, dt, b, c, pool, batch)

    def _select(self, x: Tensor) -> list[Tensor]:
        by_head = x.unflatten(1, self.D.shape).transpose(0, 1)
        low, b, c = (by_head @ self.x_proj_weight.mT).split(self.sizes, 2)
        dt = torch.baddbmm(self.dt_proj_bias[:, None], low, self.dt_proj_weight.mT)
        return [part.transpose(0, 1).flatten(1) for part in (dt, b, c)]


class HeadMamba(Module):
    def __init__(
        self, hidden: int, ssm: HeadScan, *, taps: int, act: str, bias: bool, conv_bias: bool
    ) -> None:
        super().__init__()
        heads = Heads(*ssm.D.shape)
        parts = dict.fromkeys("xz", heads.width)
        self.xz = ColumnLinear(hidden, parts, bias=bias, heads=[heads, heads])
        self.conv = CausalConv(heads.width, taps, bias=conv_bias, act=act, heads=[heads])
        self.ssm = ssm
        self.out = RowLinear(heads.width, hidden, bias=bias)

    def forward(self, h: Stream) -> Stream:
        x, z = self.xz(h).split(self.out.inputs, self.out.inputs)
        return self.out(self.ssm(self.conv(x), z))


def head_mamba_weights(channels: int, ours: str, theirs: str) -> dict[str, str | Stored]:
    return {
        f"{ours}.{{x,z}}": Stored(f"{theirs}.in_proj", groups=channels),
        f"{ours}.{{conv,out}}": f"{theirs}.{{conv1d,out_proj}}",
        f"{ours}.ssm": theirs,
    }
