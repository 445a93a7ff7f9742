"""The first QWen's dynamic NTK scaling of RoPE."""

import torch
from torch import Tensor

from archzoo.layers import RopeSpec, Rotary


class SteppedNTK(Rotary):
    """The base grows each time that the prompt's length doubles past the trained one.

    It is chosen for the prompt and stays the same while decoding.
    """

    limits: Tensor
    table: Tensor

    def __init__(self, spec: RopeSpec, width: int, trained_length: int) -> None:
        super().__init__(spec, width=width)
        self.trained_length = trained_length
        doublings = torch.arange(32)
        theta = spec.theta * (2.0 ** (doublings + 1) - 1) ** (width / (width - 2))
        self.register_buffer("limits", trained_length * 2**doublings, persistent=False)
        table = 1 / theta[:, None] ** (torch.arange(0, width, 2) / width)
        self.register_buffer("table", table, persistent=False)

    def frequencies(self, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        return self.table.index_select(0, torch.bucketize(prompt_lengths, self.limits))

    def regime(self, length: int) -> int:
        return ((length - 1) // self.trained_length).bit_length()
