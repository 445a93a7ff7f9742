"""What PP stages send each other: the stream, with the carried values beside it."""

import torch
from torch import Tensor

from archzoo.errors import Unsupported
from archzoo.layers.block_inputs import TokenIds
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stream import Stream


def message_width(model: CausalLM, dtype: torch.dtype) -> int:
    return model._width + sum(carry._columns(dtype) for carry in model._carries)


def pack(model: CausalLM, h: Stream) -> Tensor:
    """[tokens, message_width]. A `Carry` without a value is sent as zeros."""
    if h.shape[1] != model._width:
        raise Unsupported(
            f"pipeline_parallel needs the embedding's width times `streams` between blocks, "
            f"{model._width}, not {h.shape[1]}"
        )
    rows, carried = h.tensor(), h._step.carried
    more = [
        carried[c].view(rows.dtype)
        if c in carried
        else rows.new_zeros(len(rows), c._columns(rows.dtype))
        for c in model._carries
    ]
    return torch.cat([rows, *more], 1) if more else rows


def unpack(model: CausalLM, tokens: Stream, message: Tensor, block: int) -> Stream:
    """The input of `block`. The token ids and the carried values go into its step."""
    widths = [carry._columns(message.dtype) for carry in model._carries]
    rows, *more = message.split([model._width, *widths], 1)
    carried, needed = tokens._step.carried, model._carried_into(block)
    carried[TokenIds] = tokens.tensor()
    for carry, value in zip(model._carries, more, strict=True):
        if carry in needed:
            own = value.clone(memory_format=torch.contiguous_format)  # aligned for any dtype
            carried[carry] = own.view(carry._dtype or own.dtype)
    return tokens.like(rows)
