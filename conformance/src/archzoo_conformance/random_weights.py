"""Random weights on which faults show.

With the usual initialisation, logits barely depend on rotary, norms or epsilon. Here matrices keep
the variance, scores are sharp, gains and biases are far from neutral, and embeddings are so small
that epsilon matters. Each stored tensor is drawn independently: the plugin's view of it sets only
the scale, so it cannot make a wrong weight map look right.
"""

import re
import zlib
from collections.abc import Mapping
from math import prod

import torch
from torch import Tensor

from archzoo import testing
from archzoo.layers import LayerNorm, RMSNorm
from archzoo.testing import Role

_EMBEDDING = 0.003
_BIAS = 0.3
_SHARPNESS = 1.3
_LATE = 0.6
"""Matrices past the second block are smaller, or a deep model would amplify rounding errors."""
_NORMS = RMSNorm, LayerNorm
_RANGES = {"A_log": (-4.0, 0.5), "dt_bias": (-1.0, 1.0), "sinks": (0.0, 3.0)}
"""By a parameter's usual name. Some heads forget within a token or two and some over several
pages, and sinks take a share of attention that ranges from small to large."""
_SELECTION = 0.1, 0.5
"""A router's bias changes some choices, but does not decide them all."""


def weights(
    plan: testing.Blueprint, seed: int, shapes: Mapping[str, tuple[int, ...]] | None = None
) -> dict[str, Tensor]:
    """In bfloat16, so that every dtype holds the same values. `shapes` overrides the plugin's."""
    roles, head = testing.roles(plan), plan.module.head
    # A tied head is as small as the embedding; the final norm makes up for it.
    epsilons = [module.eps for module in plan.module.modules() if isinstance(module, _NORMS)]
    embedding = max(_EMBEDDING, max(epsilons, default=0) ** 0.5 / 2)
    if plan.module.norm is None and (head.tied or plan.module.leave is None):
        # With none, the logits would be too small to judge. And without norms before its first
        # layers, their biases would drown the tokens, and leave attention uniform.
        embedding = head.inputs**-0.5
    tensors = {}
    for name, shape in (shapes or {name: role.shape for name, role in roles.items()}).items():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        role = roles.get(name, Role(shape, "bias" if name.endswith("bias") else "other", ("",)))
        if role.integers is not None:
            tensors[name] = role._replace(shape=shape).random_integers(generator)
            continue
        values = _draw(role, shape, embedding, generator)
        if head.tied and role.slots[0].startswith("norm."):
            values /= embedding / plan.module.embed.scale * head.scale * head.inputs**0.5
        tensors[name] = (values - role.offset).bfloat16()
    return tensors


def _draw(
    role: Role, shape: tuple[int, ...], embedding: float, generator: torch.Generator
) -> Tensor:
    named = _RANGES.get(role.slots[0].rpartition(".")[2])
    if (bounds := _SELECTION if role.kind == "selection" else named) is not None:
        return _spread_over(*bounds, shape, generator)
    if role.kind == "gain" or (role.kind == "other" and len(shape) < 2):
        return torch.rand(shape, generator=generator) + 0.5
    sharp = any(slot.endswith((".q.weight", ".k.weight")) for slot in role.slots)
    late = re.match(r"blocks\.([2-9]|\d\d)", role.slots[0]) is not None
    spreads = {
        "embedding": embedding / role.gain,
        "matrix": (_SHARPNESS if sharp else 1) * (_LATE if late else 1) / role.gain,
        "bias": _BIAS,
    }
    return torch.randn(shape, generator=generator) * spreads.get(role.kind, shape[-1] ** -0.5)


def _spread_over(
    low: float, high: float, shape: tuple[int, ...], generator: torch.Generator
) -> Tensor:
    """One value in each equal stretch of the range, so that even a few reach both ends."""
    count = prod(shape)
    steps = torch.randperm(count, generator=generator) + torch.rand(count, generator=generator)
    return (low + (high - low) * steps / count).view(shape)
