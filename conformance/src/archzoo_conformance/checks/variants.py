"""Checkpoints that differ a little from an example."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from archzoo import ArchzooError
from archzoo_conformance.comparison import PLAIN, Target
from archzoo_conformance.errors import Mismatch, Skip, one_line
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.select import Reference
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import SHORT, Crashed, Refused, TinyCheckpoint, full_config

Examples = Sequence[tuple[str, TinyCheckpoint]]
Cases = Iterator[tuple[str, Callable[[], Result]]]
"""A check's cases: a label, and how to run it."""


def one_prefill(tiny: TinyCheckpoint) -> Scenario:
    return Scenario([[Tokens(tiny.tokens("variant", tiny.room(SHORT)))]])


def compare(
    base: TinyCheckpoint,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor] | None = None,
    *,
    target: Target = PLAIN,
    make_scenario: Callable[[TinyCheckpoint], Scenario] = one_prefill,
    trace: bool | None = None,
    known_valid: bool = False,
    **limits: int,
) -> Result:
    """Either side may decline a variant, which is then skipped. Neither may misread it.

    If the reference is `known_valid` for it, whatever the plugin raises is left to the caller.
    """
    with ExitStack() as stack:
        try:
            if config is base.config and tensors is None and not limits:
                stack.callback((tiny := base).unload)
            else:
                tiny = stack.enter_context(base.variant(config, tensors, **limits))
            scenario = make_scenario(tiny)
            for tokens in scenario.sequences:
                if not tiny.oracle.logits(tokens).amax(-1).isfinite().all():
                    raise Skip("the reference's logits are not finite")
        except Exception as error:
            if isinstance(error, Refused) and not known_valid:
                raise Skip(str(error)) from error
            if isinstance(error, Crashed) and not known_valid and base.is_native:
                raw = full_config(base.architecture, config)
                parsed = Reference(base.architecture, raw, base.tensors).parsed
                library.skeleton(parsed)  # a config that the reference cannot build is skipped
            if known_valid or isinstance(error, Skip | Mismatch | ArchzooError):
                raise
            raise Skip(f"the reference cannot run the config: {one_line(error)}") from error
        try:
            result = tiny.compare(target, scenario, trace)
        except ArchzooError as error:
            result = Result(status="failed", reason=str(error), reference=tiny.oracle.name)
    result.config = tiny.config if result.status == "failed" else None
    return result
