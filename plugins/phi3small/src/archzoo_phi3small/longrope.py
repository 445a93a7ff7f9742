"""The 128k model's LongRoPE, with one mscale for short sequences and one for long."""

from typing import Literal

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor

from archzoo.layers import RopeSpec, Rotary


class LongRopeKeys(BaseModel, extra="forbid"):
    type: Literal["su", "longrope"] = "longrope"
    original_max_position_embeddings: PositiveInt
    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]
    short_mscale: float = -1  # unset unless positive
    long_mscale: float = -1


class LongRope(Rotary):
    def __init__(self, theta: float, keys: LongRopeKeys, max_positions: int) -> None:
        self.limit = keys.original_max_position_embeddings
        self.short_gain = keys.short_mscale if keys.short_mscale > 0 else 1.0
        spec = RopeSpec(
            theta=theta,
            kind="longrope",
            original_length=self.limit,
            factor=max_positions / self.limit,
            short_factor=keys.short_factor,
            long_factor=keys.long_factor,
            attention_factor=keys.long_mscale if keys.long_mscale > 0 else None,
        )
        super().__init__(spec)

    def gain(self, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        is_long = torch.maximum(prompt_lengths, positions + 1) > self.limit
        return torch.where(is_long, super().gain(positions, prompt_lengths), self.short_gain)
