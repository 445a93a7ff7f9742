"""Inkling's own layers: convolutions, the position bias, a router, and Inkling 2's clip and mix."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Op, Stream, Unsupported
from archzoo.layers import Heads, Recurrent, Router, Routing, Sharding, StateBatch

MAX_TAPS = 16
EPS = 1e-6


class ShortConv(Recurrent):
    """`scale * (x + convolved(x))`, each channel alone, with the weight of a depthwise `Conv1d`.

    A `dynamic` one takes [x | each head's taps], and adds those to its weight, which is then
    [channels, taps] from the current token back.
    """

    keep_fp32, deterministic_kernel = ("weight",), True

    def __init__(self, heads: Heads, taps: int, scale: float = 1.0, dynamic: bool = False) -> None:
        if not 2 <= taps <= MAX_TAPS:
            raise Unsupported(f"conv_kernel_size can be 2 to {MAX_TAPS}, not {taps}")
        super().__init__((heads.width, taps - 1))
        self.size, self.scale, self.dynamic = heads.size, scale, dynamic
        self.weight = nn.Parameter(torch.empty(heads.width, *[1] * (not dynamic), taps))
        parts = [heads, Heads(heads.count, taps)] if dynamic else [heads]
        self.sharding = Sharding(
            inputs=[parts], output=[heads], states=[heads], parameters={"weight": heads}
        )

    def scan(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        rows, past = tensors
        channels, taps = len(past), self.weight.shape[-1]
        x, weight = rows[:, :channels].float(), self.weight.view(channels, taps)
        if self.dynamic:
            own = rows[:, channels:].unflatten(1, (-1, taps)).repeat_interleave(self.size, 1)
            weight = (weight + own).flip(-1)
        history = torch.cat([past.T, x])
        y = x + (history.unfold(0, taps, 1) * weight).sum(-1)
        return (self.scale * y).to(rows.dtype), history[len(x) :].T

    def kernel(self, rows: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
        from archzoo_inkling.kernels import short_conv  # Triton may be absent

        return short_conv(rows, pool, batch, self.weight, self.size * self.dynamic, self.scale)


class DistanceBias(Op):
    """Each head of a token mixes `proj`'s rows, which hold a bias for each distance."""

    def __init__(self, relative: Heads, extent: int) -> None:
        super().__init__()
        self.proj = nn.Parameter(torch.empty(relative.size, extent))
        self.sharding = Sharding(inputs=[[relative]], output=[Heads(relative.count, extent)])

    def reference(self, *tensors: Tensor) -> Tensor:
        x = tensors[0]
        return F.linear(x.view(-1, len(self.proj)), self.proj.T.to(x.dtype)).view(len(x), -1)

    def kernel(self, x: Tensor) -> Tensor:
        from archzoo_inkling.kernels import distance_bias

        return distance_bias(x, self.proj)


class SinkRouter(Router):
    """Its last logits are the shared experts', whose sigmoids count in the normalisation."""

    keep_fp32 = "selection_bias", "scale"

    def __init__(self, hidden: int, routed: int, shared: int, top_k: int, scale: float) -> None:
        if top_k > routed:
            raise Unsupported(f"num_experts_per_tok={top_k} is more than n_routed_experts={routed}")
        super().__init__(hidden, routed + shared, top_k)
        self.selection_bias = nn.Parameter(torch.empty(routed))
        self.scale, self.route_scale = nn.Parameter(torch.empty(1)), scale

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        return self.mix(logits, x, None)

    def mix(self, logits: Tensor, x: Stream, chosen: Tensor | None) -> Routing:
        """The shared experts beside those `chosen`, or without any, the choice itself."""
        bias, k = self.selection_bias, self.top_k
        if x.runs_kernels:
            from archzoo_inkling.kernels import route

            return route(logits, chosen, bias, self.scale, k, self.route_scale)
        routed, shared = logits[:, : len(bias)], logits[:, len(bias) :]
        ids = (routed.sigmoid() + bias).topk(k).indices if chosen is None else chosen.long()
        used = torch.cat([routed.gather(1, ids), shared], 1)
        weights = F.logsigmoid(used).softmax(1) * (self.route_scale * self.scale)
        if chosen is None:
            return Routing(ids, weights[:, :k])
        return Routing(
            torch.arange(shared.shape[1], device=ids.device).expand_as(shared), weights[:, k:]
        )


class L2Clip(Op):
    """Shortens each head to the length `limit`, if it is longer; if `scaled`, after a gain."""

    def __init__(self, heads: Heads, limit: float, scaled: bool) -> None:
        super().__init__()
        self.size, self.limit = heads.size, limit
        self.scale = nn.Parameter(torch.empty(heads.count, heads.size)) if scaled else None
        parameters = {"scale": Heads(heads.count)} if scaled else {}
        self.sharding = Sharding(inputs=[[heads]], output=[heads], parameters=parameters)

    def reference(self, *tensors: Tensor) -> Tensor:
        x = tensors[0].float().unflatten(1, (-1, self.size))
        x = x if self.scale is None else x * self.scale
        clipped: Tensor = x * (self.limit / (x.norm(dim=-1, keepdim=True) + EPS)).clamp(max=1)
        return clipped.flatten(1).to(tensors[0].dtype)

    def kernel(self, x: Tensor) -> Tensor:
        from archzoo_inkling.kernels import l2_clip

        return l2_clip(x, self.scale, self.size, self.limit, EPS)


class DepthAttention(Op):
    """Each learned query attends to a token's first `saved` sums of blocks, and to the current one.

    Scaled to an RMS of one, those sums are both keys and values. The results lie side by side.
    """

    keep_fp32 = ("query",)

    def __init__(self, hidden: int, saved: int, queries: int = 1) -> None:
        super().__init__()
        self.saved = saved
        self.query = nn.Parameter(torch.empty(*[queries] * (queries > 1), hidden))

    def reference(self, *tensors: Tensor) -> Tensor:
        current, sums = tensors
        hidden = current.shape[1]
        x = torch.cat([sums[:, : self.saved * hidden], current], 1).unflatten(1, (-1, hidden))
        x = x.float() * (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()
        scores: Tensor = F.linear(x, self.query.view(-1, hidden)) * hidden**-0.5
        terms = (scores.mT.softmax(-1)[..., None] * x[:, None]).unbind(2)
        mixed: Tensor = sum(terms[1:], terms[0])
        return mixed.flatten(1).to(current.dtype)

    def kernel(self, current: Tensor, sums: Tensor) -> Tensor:
        from archzoo_inkling.kernels import depth_attention

        return depth_attention(current, sums, self.query, self.saved, EPS)
