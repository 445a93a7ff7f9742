"""The logits from which the engine proposes, for a `Draft` and for a family's MTP layer."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from archzoo import testing
from archzoo_conformance.comparison import Target
from archzoo_conformance.draft_checkpoint import DraftCheckpoint, MtpCheckpoint
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import SHORT, TinyCheckpoint

_PROMPTS = 32


def cases(
    label: str, tiny: TinyCheckpoint, target: Target
) -> Iterator[tuple[str, Callable[[], Result]]]:
    prompts = [[Tokens(tiny.tokens(("draft", n), tiny.room(n)))] for n in (SHORT, 11, 23)]
    if not isinstance(tiny, DraftCheckpoint):
        yield from _mtp_cases(f"{label}, its MTP layer", tiny, target, prompts)
        return
    yield label, partial(tiny.compare, target, Scenario(prompts))
    yield (
        f"{label}, in chunks",
        partial(tiny.compare, target, Scenario(prompts, max_batch_tokens=7)),
    )
    module = tiny.plan.module
    if module.embed.weight.shape[1] == module.target_hidden:
        yield f"{label}, with the target's embedding", partial(_borrowing, tiny, target, prompts)


def _mtp_cases(
    label: str, tiny: TinyCheckpoint, target: Target, prompts: list[list[Tokens]]
) -> Iterator[tuple[str, Callable[[], Result]]]:
    """In 16 bits, one expert that rounding changes moves all of a prompt's proposals. So the median
    needs many prompts there.
    """
    if target.dtype != torch.float32:
        many = [[Tokens(tiny.tokens(("mtp", n), tiny.room(10 + n)))] for n in range(_PROMPTS)]
        yield label, partial(_mtp, tiny, target, Scenario(many, max_batch_tokens=16))
        return
    yield label, partial(_mtp, tiny, target, Scenario(prompts[:1]))
    yield (
        f"{label} in chunks",
        partial(_mtp, tiny, target, Scenario(prompts[1:], max_batch_tokens=7)),
    )


def _mtp(tiny: TinyCheckpoint, target: Target, scenario: Scenario) -> Result:
    with MtpCheckpoint.of(tiny) as whole:
        return whole.compare(target, scenario)


def _borrowing(tiny: TinyCheckpoint, target: Target, prompts: list[list[Tokens]]) -> Result:
    own = [name for name, role in testing.roles(tiny.plan).items() if role.kind == "embedding"]
    with tiny.variant(tiny.config, {k: v for k, v in tiny.tensors.items() if k not in own}) as bare:
        return bare.compare(target, Scenario(prompts))
