"""xIELU, an activation with learned slopes, which archzoo's layers lack."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo import Op


class XIELU(Op):
    """A parabola above zero and an exponential below, both on top of the line `beta * x`."""

    def __init__(self) -> None:
        super().__init__()
        self.alpha_p = nn.Parameter(torch.empty(1))
        self.alpha_n = nn.Parameter(torch.empty(1))
        self.beta = nn.Parameter(torch.empty(()))
        self.eps = nn.Parameter(torch.empty(()))

    def reference(self, *tensors: Tensor) -> Tensor:
        x, beta = tensors[0].float(), self.beta.float()
        above = F.softplus(self.alpha_p.float()) * x * x
        below = (beta + F.softplus(self.alpha_n.float())) * (x.minimum(self.eps).expm1() - x)
        return torch.where(x > 0, above, below) + beta * x

    def kernel(self, x: Tensor) -> Tensor:
        from archzoo_apertus.kernel import xielu  # a machine without a GPU may lack Triton

        return xielu(x, self.alpha_p, self.alpha_n, self.beta, self.eps)
