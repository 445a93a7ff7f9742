"""The values inside a forward pass, in one form for a plugin and for its reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from archzoo_conformance.results import Part


class Call(NamedTuple):
    """One use of a norm, an attention or an MLP; values are [tokens, width]."""

    part: Part
    module: str
    input: Tensor
    output: Tensor


@dataclass
class Stage:
    """What comes before the first block, one block, or what comes after the last."""

    output: Tensor
    calls: list[Call] = field(default_factory=list)


Trace = list[Stage]
"""The embedding, each block, and the head. A stage's input is the output of the one before."""


def joined(traces: Sequence[Trace]) -> Trace:
    """Passes of one model as one trace, with their rows one after another."""
    return [
        Stage(
            torch.cat([stage.output for stage in stages]),
            [
                calls[0]._replace(
                    input=torch.cat([call.input for call in calls]),
                    output=torch.cat([call.output for call in calls]),
                )
                for calls in zip(*(stage.calls for stage in stages), strict=True)
            ],
        )
        for stages in zip(*traces, strict=True)
    ]
