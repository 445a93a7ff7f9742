"""Routers with another rule than softmax."""

from torch import Tensor

from archzoo.errors import ArchzooError
from archzoo.kernels.routing import Groups
from archzoo.kernels.specs import Routing
from archzoo.layers.experts import Router
from archzoo.layers.module import parameter
from archzoo.layers.stream import Stream


class SigmoidRouter(Router):
    """Chooses by `sigmoid(logit) + selection_bias`, and mixes by the sigmoids alone.

    Experts lie in `groups` of neighbours, each ranked by the sum of its best two, and only the best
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
