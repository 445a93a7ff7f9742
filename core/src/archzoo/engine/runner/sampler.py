"""The sampling options that need a request's history or the user's own code."""

import torch
from torch import Tensor

from archzoo.engine.request import Request
from archzoo.errors import ArchzooError


def edit_logits(logits: Tensor, request: Request) -> None:
    """Apply bias, penalties and processors to one row [vocab], in place."""
    sampling, device = request.sampling, logits.device
    tokens = torch.frombuffer(request.tokens[:], dtype=torch.int32).to(device, torch.int64)
    tokens = tokens[request.placeholders :]
    if sampling.logit_bias:
        biased = torch.tensor(list(sampling.logit_bias), device=device)
        logits[biased] += logits.new_tensor(list(sampling.logit_bias.values()))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = logits[tokens]
        logits[tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        new = tokens[request.prompt_length - request.placeholders :]
        counts = torch.zeros_like(logits).index_add_(0, new, logits.new_ones(len(new)))
        logits -= counts * sampling.frequency_penalty + counts.sign() * sampling.presence_penalty
    for processor in sampling._processors():
        edited = processor(tokens[None], logits[None].clone())
        if not isinstance(edited, Tensor) or edited.numel() != len(logits):
            found = list(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
            raise ArchzooError(
                f"logits_processor must return [1, {len(logits)}] logits, not {found}"
            )
        logits.copy_(edited.reshape(-1))
