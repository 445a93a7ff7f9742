"""OLMo Hybrid's gated delta rule, whose write may overshoot, and the layouts of its convolution."""

from itertools import pairwise

from archzoo import Module, Stream
from archzoo.layers import CausalConv, ColumnLinear, Heads, RowLinear
from archzoo_kimi.kda import DeltaRule


class DeltaNet(Module):
    def __init__(
        self, hidden: int, keys: Heads, values: Heads, *, taps: int, act: str, strength: float
    ) -> None:
        super().__init__()
        self.heads, heads = values.count, [keys, keys, values]
        parts = {"q": keys.width, "k": keys.width, "v": values.width}
        self.qkv = ColumnLinear(hidden, parts, heads=heads)
        self.ab = ColumnLinear(
            hidden, dict.fromkeys("ab", self.heads), heads=[Heads(self.heads)] * 2
        )
        self.g = ColumnLinear(hidden, values.width, heads=[values])
        runs = {f"conv{n}": len(run) for n, run in enumerate(_runs(keys, values))}
        self.conv = CausalConv(runs, taps, act=act, heads=heads)
        self.rule = DeltaRule(keys, values, 1e-5, by_channel=False, strength=strength, gate="silu")
        self.o = RowLinear(values.width, hidden)

    def forward(self, x: Stream) -> Stream:
        a, b = self.ab(x).split(self.heads, self.heads)
        return self.o(self.rule(self.conv(self.qkv(x)), a, self.g(x), b))


def _widths(keys: Heads, values: Heads) -> tuple[int, int]:
    """Of the convolution's first two tensors: as published, and as transformers saves it.

    That cuts it in thirds, whatever the widths of q, k and v.
    """
    return keys.width, -(-(2 * keys.width + values.width) // 3)


def _runs(keys: Heads, values: Heads) -> list[range]:
    """The runs of the convolution's channels that lie within one tensor in both layouts."""
    cuts = {n * width for width in _widths(keys, values) for n in range(3)}
    return [range(*ends) for ends in pairwise(sorted({*cuts, 2 * keys.width + values.width}))]


def delta_weights(keys: Heads, values: Heads) -> dict[str, str | list[str]]:
    runs = _runs(keys, values)
    ours = ",".join(f"conv{n}" for n in range(len(runs)))
    layouts = [
        ",".join("qkv"[min(run.start // width, 2)] for run in runs)
        for width in _widths(keys, values)
    ]
    convolutions = [f"linear_attn.{{{letters}}}_conv1d" for letters in layouts]
    return {
        "delta.{q,k,v,a,b,g,o}": "linear_attn.{}_proj",
        f"delta.{{{ours}}}": [*convolutions, "linear_attn.conv1d"],
        "delta.rule.{A_log,dt_bias,gain}": "linear_attn.{A_log,dt_bias,o_norm.weight}",
    }
