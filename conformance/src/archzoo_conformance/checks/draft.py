"""The logits from which the engine proposes, for a `Draft` and for a family's MTP layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial

import torch

from archzoo import Architecture, ArchzooError, testing
from archzoo_conformance.checks import depth
from archzoo_conformance.comparison import Target
from archzoo_conformance.draft_checkpoint import DraftCheckpoint, MtpCheckpoint
from archzoo_conformance.errors import Mismatch, Skip, one_line
from archzoo_conformance.keys.edits import Config
from archzoo_conformance.keys.search import Search
from archzoo_conformance.oracles.draft import PROPOSALS
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import SHORT, TinyCheckpoint, full_config

_PROMPTS, _BATCH = 32, 8
_Cases = Iterator[tuple[str, Callable[[], Result]]]


def cases(
    label: str, tiny: TinyCheckpoint, targets: Sequence[Target]
) -> Iterator[tuple[str, Target, Callable[[], Result]]]:
    """Each must run before the next is asked for: they share a checkpoint with the MTP layer."""
    prompts = [[Tokens(tiny.tokens(("draft", n), tiny.room(n)))] for n in (SHORT, 11, 23)]
    with ExitStack() as stack:
        whole = cache(lambda: stack.enter_context(MtpCheckpoint.of(tiny)))

        def mtp(target: Target, scenario: Scenario) -> Result:
            whole().unload()
            return whole().compare(target, scenario)

        for target in targets:
            if isinstance(tiny, DraftCheckpoint):
                yield from ((label + n, target, case) for n, case in _own(tiny, target, prompts))
                tiny.unload()
            else:
                for name, scenario in _mtp_scenarios(tiny, target, prompts):
                    yield f"{label}, its MTP layer{name}", target, partial(mtp, target, scenario)


def with_other_options(
    search: Search, targets: Sequence[Target]
) -> Iterator[tuple[str, Target, Callable[[], Result]]]:
    """An MTP layer reads its model's config. A `Draft` has its own, and gets the check `keys`."""
    exact = [target for target in targets if target.dtype == torch.float32]
    if exact and search.base.architecture.mtp and search.roots:
        for label, context in depth.combined(
            search, 0, partial(_has_layer, search.base.architecture)
        ):
            case = partial(_mtp_of, search.base, context.config, exact[0])
            yield f"{context.example} with {label}, its MTP layer", exact[0], case


def _has_layer(architecture: Architecture, config: Config) -> bool:
    """A model with no experts may state sizes for them that its MTP layer has to refuse."""
    try:
        testing.MtpBlueprint.beside(
            testing.blueprint(architecture, full_config(architecture, config))
        )
    except ArchzooError:
        return False
    return True


def _mtp_of(base: TinyCheckpoint, config: Config, target: Target) -> Result:
    with ExitStack() as stack:
        tiny = stack.enter_context(base.variant(config))
        batch = [Tokens(tiny.tokens(("draft", n), tiny.room(n))) for n in (SHORT, 23)]
        try:
            whole = stack.enter_context(MtpCheckpoint.of(tiny))
            whole.oracle.logits(batch[-1])
        except (Skip, Mismatch, ArchzooError):
            raise
        except Exception as error:
            raise Skip(f"the reference cannot run the config: {one_line(error)}") from error
        return whole.compare(target, Scenario([batch])).model_copy(update={"config": config})


def _own(tiny: DraftCheckpoint, target: Target, prompts: list[list[Tokens]]) -> _Cases:
    yield "", partial(tiny.compare, target, Scenario(prompts))
    yield ", in chunks", partial(tiny.compare, target, Scenario(prompts, max_batch_tokens=7))
    module = tiny.plan.module
    if module.embed.weight.shape[1] == module.target_hidden:
        yield ", with the target's embedding", partial(_borrowing, tiny, target, prompts)


def _mtp_scenarios(
    tiny: TinyCheckpoint, target: Target, prompts: list[list[Tokens]]
) -> Iterator[tuple[str, Scenario]]:
    """In 16 bits, one expert that rounding changes moves all of a prompt's proposals. So the median
    needs many prompts there. They run in batches, whose rounds just fit a step.
    """
    if target.dtype == torch.float32:
        yield "", Scenario(prompts[:1])
        yield " in chunks", Scenario(prompts[1:], max_batch_tokens=7)
        return
    many = [Tokens(tiny.tokens(("mtp", n), tiny.room(10 + n))) for n in range(_PROMPTS)]
    batches = [many[first : first + _BATCH] for first in range(0, _PROMPTS, _BATCH)]
    yield "", Scenario(batches, max_batch_tokens=_BATCH * (1 + PROPOSALS))


def _borrowing(tiny: TinyCheckpoint, target: Target, prompts: list[list[Tokens]]) -> Result:
    own = [name for name, role in testing.roles(tiny.plan).items() if role.kind == "embedding"]
    with tiny.variant(tiny.config, {k: v for k, v in tiny.tensors.items() if k not in own}) as bare:
        return bare.compare(target, Scenario(prompts))
