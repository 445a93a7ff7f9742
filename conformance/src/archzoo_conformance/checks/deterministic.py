"""With deterministic=True, a plugin's own code must not let a row depend on its neighbours."""

from collections.abc import Sequence
from functools import partial

import torch

from archzoo import ArchzooError
from archzoo_conformance.checks import variants
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.errors import Skip
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint


def cases(examples: Sequence[tuple[str, TinyCheckpoint]]) -> variants.Cases:
    for label, tiny in examples:
        yield label, partial(_same_bits, tiny)


def _same_bits(tiny: TinyCheckpoint) -> Result:
    own, other = (tiny.tokens(("deterministic", n), tiny.room(n)) for n in (11, 4))
    batches = [[Tokens(own)], [Tokens(own, max(1, len(own) - 1))]]
    alone = Scenario(batches, deterministic=True)
    shared = [[Tokens(other, batch[0].prompt and 1), *batch] for batch in batches]
    crowded = Scenario(shared, max_batch_tokens=7, deterministic=True)
    try:
        tiny.load(PLAIN, alone)
    except ArchzooError as error:
        if "deterministic=True" not in str(error):
            raise
        raise Skip(f"the mode is refused by name: {error}") from error
    expected, found = (scenario.run(tiny.load(PLAIN, scenario)) for scenario in (alone, crowded))
    tiny.unload()
    ours, theirs = torch.cat(found[1::2]), torch.cat(expected)
    if torch.equal(ours, theirs):
        return Result(status="passed")
    gap = (ours - theirs).nan_to_num().abs().max()
    reason = f"with deterministic=True, chunks and a neighbour change the logits by {gap:.1e}"
    return Result(status="failed", reason=reason)
