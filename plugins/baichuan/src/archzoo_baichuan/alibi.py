"""ALiBi: in place of RoPE, a linear bias on distance, with a slope for each head."""

import torch
from torch import Tensor


def slopes(heads: int) -> Tensor:
    """A geometric series for the largest power of two; further heads fall between its terms."""
    whole = 2 ** (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(whole) + 1.0, torch.arange(heads - whole) + 0.5])
    return torch.exp2(-8 * steps / whole)
