"""The logits from which the engine proposes, for a `Draft` and for a family's MTP layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain, islice

import torch

from archzoo import Architecture, ArchzooError, testing
from archzoo_conformance.checks import depth
from archzoo_conformance.comparison import Target, with_resampling
from archzoo_conformance.draft_checkpoint import DraftCheckpoint, MtpCheckpoint
from archzoo_conformance.errors import Mismatch, Skip, one_line
from archzoo_conformance.keys import values
from archzoo_conformance.keys.contexts import Context
from archzoo_conformance.keys.edits import Config, describe
from archzoo_conformance.keys.search import Search
from archzoo_conformance.oracles.draft import PROPOSALS
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import SHORT, TinyCheckpoint, full_config

_BATCH = 8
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

        def sampled(target: Target) -> Result:
            return with_resampling(lambda n, _: mtp(target, _batches(tiny, n)), target.dtype, None)

        for target in targets:
            if isinstance(tiny, DraftCheckpoint):
                yield from ((label + n, target, case) for n, case in _own(tiny, target, prompts))
                tiny.unload()
            elif target.dtype == torch.float32:
                chunked = Scenario(prompts[1:], max_batch_tokens=7)
                for name, scenario in ("", Scenario(prompts[:1])), (" in chunks", chunked):
                    yield f"{label}, its MTP layer{name}", target, partial(mtp, target, scenario)
            else:
                yield f"{label}, its MTP layer", target, partial(sampled, target)


def with_other_options(
    search: Search, targets: Sequence[Target]
) -> Iterator[tuple[str, Target, Callable[[], Result]]]:
    """An MTP layer reads its model's config. A `Draft` has its own, and gets the check `keys`."""
    exact = [target for target in targets if target.dtype == torch.float32]
    if exact and search.base.architecture.mtp and search.roots:
        accepts = partial(_has_layer, search.base.architecture)
        found = [*depth.combined(search, 0, accepts), *_with_its_own_keys(search, accepts)]
        for label, context in found:
            case = partial(_mtp_of, search.base, context.config, exact[0])
            yield f"{context.example} with {label}, its MTP layer", exact[0], case


def _with_its_own_keys(
    search: Search, accepts: Callable[[Config], bool]
) -> Iterator[tuple[str, Context]]:
    """A key that moves none of the model's logits may be the layer's. All are changed at once,
    and those that say so by their names also one by one."""
    root, unproven = search.roots[0], search.never_mattered()
    changes = [f.options[0] for f in search.outcome.inert if f.key in unproven]
    found: list[Context | None] = [search.with_most(root, changes, accepts)]
    for name in unproven:
        if name.startswith("mtp_") and name in search.run(root).keys:
            options = chain.from_iterable(values.options(name, search.run(root)))
            valid = (new for c in options if (new := search.after(root, c)) and accepts(new.config))
            found += islice(valid, 2)
    yield from {describe(new.changes): new for new in found if new and new.changes}.items()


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


def _batches(tiny: TinyCheckpoint, count: int) -> Scenario:
    """In 16 bits, one expert that rounding changes moves all of a prompt's proposals. So a sample
    is a batch of prompts, whose rounds just fit a step.
    """
    batches = [
        [Tokens(tiny.tokens(("mtp", batch, n), tiny.room(10 + 4 * n))) for n in range(_BATCH)]
        for batch in range(count)
    ]
    return Scenario(batches, max_batch_tokens=_BATCH * (1 + PROPOSALS))


def _borrowing(tiny: TinyCheckpoint, target: Target, prompts: list[list[Tokens]]) -> Result:
    own = [name for name, role in testing.roles(tiny.plan).items() if role.kind == "embedding"]
    with tiny.variant(tiny.config, {k: v for k, v in tiny.tensors.items() if k not in own}) as bare:
        return bare.compare(target, Scenario(prompts))
