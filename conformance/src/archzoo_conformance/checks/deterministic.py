"""With deterministic=True, a plugin's own code must not let a row depend on its neighbours."""

from collections.abc import Sequence
from functools import partial

import torch

from archzoo import ArchzooError
from archzoo_conformance.checks import variants
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.errors import Skip
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Drive, Tokens
from archzoo_conformance.tiny_checkpoint import Tiny


def cases(examples: Sequence[tuple[str, Tiny]]) -> variants.Cases:
    for label, tiny in examples:
        yield label, partial(_same_bits, tiny)


def _same_bits(tiny: Tiny) -> Result:
    own, other = (tiny.tokens(("deterministic", n), tiny.room(n)) for n in (11, 4))
    waves = [[Tokens(own)], [Tokens(own, max(1, len(own) - 1))]]
    alone = Drive(waves, deterministic=True)
    shared = [[Tokens(other, wave[0].prompt and 1), *wave] for wave in waves]
    crowded = Drive(shared, max_batch_tokens=7, deterministic=True)
    try:
        tiny.load(PLAIN, alone)
    except ArchzooError as error:
        if "deterministic=True" not in str(error):
            raise
        raise Skip(f"the mode is refused by name: {error}") from error
    expected, found = (drive.run(tiny.load(PLAIN, drive)) for drive in (alone, crowded))
    tiny.unload()
    ours, theirs = torch.cat(found[1::2]), torch.cat(expected)
    if torch.equal(ours, theirs):
        return Result(status="passed")
    gap = (ours - theirs).nan_to_num().abs().max()
    reason = f"with deterministic=True, chunks and a neighbour change the logits by {gap:.1e}"
    return Result(status="failed", reason=reason)
