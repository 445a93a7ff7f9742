"""A projection with a matrix for each expert."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Op

MAX_EXPERTS = 256
"""The experts' ids are a stream of the model's dtype, and bfloat16 counts this far."""


class RoutedLinear(Op):
    """From an input and the experts' ids [tokens, k] to each expert's output, side by side.

    The input is the same for all of a token's experts, or else k of them lie side by side.
    """

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs, device="meta"))

    def reference(self, *tensors: Tensor) -> Tensor:
        x, ids = tensors[0].unflatten(1, (-1, self.weight.shape[2])), tensors[1][..., None]
        y = x.new_zeros(())
        for expert, matrix in enumerate(self.weight):
            y = torch.where(ids == expert, F.linear(x, matrix), y)
        return torch.flatten(y, 1)

    def kernel(self, x: Tensor, ids: Tensor) -> Tensor:
        from archzoo_jetmoe.kernels import routed_linear  # a machine without a GPU may lack Triton

        return routed_linear(x, ids, self.weight)
