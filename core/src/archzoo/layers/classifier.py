"""The head of a `...ForSequenceClassification` checkpoint, which any family can have."""

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.layers.module import Module, parameter


class Classifier(Module):
    """Logits in fp32, from the normed stream. It is small, so it is never packed or sharded."""

    placeholder: Tensor | None = None
    """The weight that it has until an adapter brings one, if the checkpoint has none."""

    def __init__(self, hidden: int, labels: int, pad_token: int | None) -> None:
        super().__init__()
        self.weight, self.pad_token = parameter(labels, hidden), pad_token

    def logits(self, rows: Tensor) -> Tensor:
        return F.linear(rows.float(), self.weight.float())

    def await_adapter(self, device: torch.device, dtype: torch.dtype) -> None:
        zeros = torch.zeros_like(self.weight, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(zeros, requires_grad=False)
        vars(self)["placeholder"] = self.weight

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.weight.shape[0]}"
