"""The logits from which the engine proposes, for a draft that reads its target's hidden states."""

from collections.abc import Callable, Iterator
from functools import partial

from archzoo import testing
from archzoo_conformance.comparison import Target
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import SHORT, TinyCheckpoint


def cases(
    label: str, tiny: TinyCheckpoint, target: Target
) -> Iterator[tuple[str, Callable[[], Result]]]:
    prompts = [[Tokens(tiny.tokens(("draft", n), tiny.room(n)))] for n in (SHORT, 11, 23)]
    yield label, partial(tiny.compare, target, Scenario(prompts))
    yield (
        f"{label}, in chunks",
        partial(tiny.compare, target, Scenario(prompts, max_batch_tokens=7)),
    )
    module = tiny.plan.module
    if module.embed.weight.shape[1] == module.target_hidden:
        yield f"{label}, with the target's embedding", partial(_borrowing, tiny, target, prompts)


def _borrowing(tiny: TinyCheckpoint, target: Target, prompts: list[list[Tokens]]) -> Result:
    own = [name for name, role in testing.roles(tiny.plan).items() if role.kind == "embedding"]
    with tiny.variant(tiny.config, {k: v for k, v in tiny.tensors.items() if k not in own}) as bare:
        return bare.compare(target, Scenario(prompts))
