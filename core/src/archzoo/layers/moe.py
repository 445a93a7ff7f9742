"""Mixture of experts (MoE): routers and experts."""

from collections.abc import Callable
from functools import partial
from itertools import product

from torch import Tensor

from archzoo.errors import ArchzooError
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import Groups, PartialRouting, Routing
from archzoo.layers import activation
from archzoo.layers.linear import Linear
from archzoo.layers.module import Module, parameter
from archzoo.layers.parallel.partition import Partition, Sharder
from archzoo.layers.parallel.streams import Partial, Term
from archzoo.layers.stream import Product, Stream, expect


class Router(Linear):
    """Softmax over all experts, then the best `top_k`; `normalize` rescales those to sum to one.

    For another rule, subclass it and override `choose`. A weight that the checkpoint stores in
    fp32 stays in fp32, since to round it would send some tokens to other experts.
    """

    _hook: Callable[["Router", Tensor, Stream], Routing] | None = None
    """Stands in for `choose` while `archzoo.testing` edits the routing."""

    def __init__(
        self, hidden: int, experts: int, top_k: int, *, normalize: bool = False, bias: bool = False
    ) -> None:
        super().__init__(hidden, experts, bias)
        if not 1 <= top_k <= experts:
            raise ArchzooError(f"cannot route each token to {top_k} of {experts} experts")
        self.top_k = top_k
        self.normalize = normalize

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        """Each token's `top_k` distinct experts and their weights, from fp32 logits."""
        return x._step.backend.route(logits, self.top_k, self.normalize)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, top {self.top_k}" + ", normalized" * self.normalize

    def logits(self, x: Stream) -> Tensor:
        """Fp32 [tokens, experts], for a layer that needs them beside the routing."""
        return self._product(x, fp32=True)

    def route(self, logits: Tensor, x: Stream) -> Routing:
        """`choose`, as the engine must see it. Give the result to `Experts` as `route`."""
        ids, weights = self.choose(logits, x) if self._hook is None else self._hook(self, logits, x)
        routing = Routing(ids.int().contiguous(), weights.float().contiguous())
        for probe in x._step.probes:
            probe(self, lambda: routing)
        return routing


class Experts(Module):
    """MLPs mixed by a router. Map `router`, and `gate`, `up` and `down` (with `{e}`).

    Unless `gated`, an expert is `down(act(up(x)))`, and there is no `gate`. There are `count`
    experts, by default one for each of the router's outputs. Without a router, every call must
    bring its `Routing`.
    """

    _expert_partition: Partition | None = None
    """Set under expert parallelism: a rank holds whole experts, and not a slice of each."""

    def __init__(
        self,
        hidden: int,
        width: int,
        router: Router | None,
        *,
        act: str | activation.Activation = "silu",
        bias: bool = False,
        gated: bool = True,
        count: int | None = None,
    ) -> None:
        super().__init__()
        if count is None:
            if router is None:
                raise ArchzooError("Experts need a router or a count")
            count = router.outputs
        self.router, self.count = router, count
        parts = {"gate": width, "up": width} if gated else {"up": width}
        self.gate_up = Linear(hidden, parts, bias, stack=count)
        self.down = Linear(width, hidden, bias, stack=count)
        self.act = activation.resolve(act, gated)

    def forward(self, x: Stream, route: Stream | Routing | None = None) -> Stream:
        """The router reads `route`, which may have another width, or else `x`.

        A `Routing` as `route` is used as it is.
        """
        step = expect(x, self.gate_up.inputs, self)
        routing = self._routing(x if route is None else route, x.shape[0])
        if isinstance(step.backend, TorchBackend) and not routing.ids.is_meta:
            self._check_ids(routing.ids)
        if self._expert_partition is not None:
            routing = _local_routing(self._expert_partition.spans[0].whole, routing)
        weights = self.gate_up.weight, self.down.weight
        biases = self.gate_up.bias, self.down._local_bias()
        run = partial(
            step.backend.experts, *x._as_input(), *weights, self.act, routing, biases=biases
        )
        if (partition := self._expert_partition or self.down._partition) is not None:
            return Partial(step, x.shape, partition.group, [Term(run)])
        return Product(step, x.shape, run)

    def _routing(self, route: Stream | Routing, rows: int) -> Routing:
        if isinstance(route, Routing):
            ids, weights = route
            if ids.shape != weights.shape or ids.shape[:-1] != (rows,):
                shapes = f"{list(ids.shape)} and {list(weights.shape)}"
                raise ArchzooError(f"a Routing's ids and weights must be [{rows}, k], not {shapes}")
            return Routing(ids.int().contiguous(), weights.float().contiguous())
        if self.router is None:
            raise ArchzooError("Experts without a router must be given a Routing")
        return self.router.route(self.router.logits(route), route)

    def _check_ids(self, ids: Tensor) -> None:
        """The kernels take this on trust, since to look would make the host wait."""
        ordered = ids.sort().values
        wrong = (ordered.diff() == 0).any(1) | (ids.clamp(0, self.count - 1) != ids).any(1)
        if wrong.any():
            source = "a Routing" if self.router is None else type(self.router).__name__
            raise ArchzooError(
                f"{source} sends a token to the experts {ids[wrong][0].tolist()}, but they must be "
                f"distinct and in 0 to {self.count - 1}. Name a repeated expert once, with the sum "
                "of its weights, and fill the row with other experts at weight 0"
            )

    def _uneven(self, ranks: int) -> str | None:
        experts, width = self.count, self.down.inputs
        return f"{experts} experts of width {width}" if experts % ranks and width % ranks else None

    def _shard(self, sharder: Sharder) -> None:
        """By width, which balances the work, unless that would split a quantisation group."""
        experts, width = self.count, self.down.inputs
        if experts % sharder.size or not width % (sharder.size * sharder.quant_group):
            self.gate_up._shard_outputs(sharder, sharder.partition(*self.gate_up.parts.values()))
            self.down._shard_inputs(sharder, sharder.partition(width))
            return
        self._expert_partition = sharder.partition(experts)
        for linear, name in product((self.gate_up, self.down), ("weight", "bias")):
            sharder.parameter(linear, name, self._expert_partition)


def _local_routing(held: range, routing: Routing) -> PartialRouting:
    ids = routing.ids - held.start
    others = ids.clamp(0, len(held) - 1) != ids
    return PartialRouting(ids.masked_fill_(others, -1), routing.weights.masked_fill(others, 0))


class SigmoidRouter(Router):
    """Chooses by `sigmoid(logit) + selection_bias`, and mixes by the sigmoids alone.

    Consecutive experts form `groups`, each scored by the sum of its best two, and only the best
    `top_groups` may be chosen from. Weights are rescaled to sum to one if asked, then by `scale`.
    Map `weight` and `selection_bias`, which stays in fp32.
    """

    keep_fp32 = ("selection_bias",)

    def __init__(
        self,
        hidden: int,
        experts: int,
        top_k: int,
        *,
        groups: int = 1,
        top_groups: int = 1,
        normalize: bool = False,
        scale: float = 1.0,
    ) -> None:
        super().__init__(hidden, experts, top_k, normalize=normalize)
        if not 1 <= top_groups <= groups:
            raise ArchzooError(f"cannot keep the best {top_groups} of {groups} groups of experts")
        if experts % groups or (top_groups < groups and experts < 2 * groups):
            raise ArchzooError(
                f"{experts} experts do not form {groups} equal groups of two or more"
            )
        if top_k > experts // groups * top_groups:
            raise ArchzooError(
                f"cannot route each token to {top_k} experts "
                f"within {top_groups} groups of {experts // groups}"
            )
        self.groups, self.top_groups, self.scale = groups, top_groups, scale
        self.selection_bias = parameter(experts)

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        return x._step.backend.route_groups(logits, self._spec())

    def extra_repr(self) -> str:
        groups = f", best {self.top_groups} of {self.groups} groups" * (self.groups > 1)
        return f"{super().extra_repr()}, sigmoid{groups}, scale {self.scale:g}"

    def _spec(self) -> Groups:
        rule = self.top_k, self.groups, self.top_groups, self.normalize, self.scale
        return Groups(self.selection_bias, *rule)
