"""A routing rule that several families derive from DeepSeek's."""

import torch

from archzoo.layers import SigmoidRouter


class UnbiasedRouter(SigmoidRouter):
    """Chooses and mixes by the sigmoids alone. Map only `weight`."""

    def __init__(
        self, hidden: int, experts: int, top_k: int, *, normalize: bool, scale: float = 1.0
    ) -> None:
        super().__init__(hidden, experts, top_k, normalize=normalize, scale=scale)
        del self.selection_bias
        self.register_buffer("selection_bias", torch.zeros(experts), persistent=False)
