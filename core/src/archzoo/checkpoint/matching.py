"""Holding a checkpoint's headers against a model's bindings, before any memory is spent."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from archzoo.checkpoint.bindings import Binding, Ways
from archzoo.checkpoint.names import settle_names
from archzoo.checkpoint.tensors import StoredTensor
from archzoo.errors import ArchzooError, some, warn

_BUFFERS = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "rotary_pos_emb.inv_freq",
    ".attn.bias",
    ".attention.bias",
    ".masked_bias",
)
_VISION = re.compile(r"(model\.)?(vision_tower|vision_model|multi_modal_projector|projector)[._]")
TIED = ("embed.weight", "head.weight")

Match = tuple[Binding, StoredTensor]


def match(
    rules: Sequence[Ways], tensors: Mapping[str, StoredTensor], ignore: Sequence[str], tied: bool
) -> list[Match]:
    """Pair each binding with its tensor. With `tied`, one of embedding and head may be absent."""
    held = settle_names({b.name for ways in rules for way in ways for b in way}, tensors)
    chosen = [
        binding
        for ways in rules
        for binding in max(ways, key=lambda way: sum(b.name in held for b in way) / len(way))
    ]
    matches = [(binding, held[binding.name]) for binding in chosen if binding.name in held]
    spare = TIED if tied and any(b.slots[0].name in TIED for b, _ in matches) else ()
    missing = [b.name for b in chosen if b.name not in held and b.slots[0].name not in spare]
    used = {binding.name for binding in chosen}
    unused = [
        name
        for name in held
        if name not in used
        and not name.endswith(_BUFFERS)
        and not any(fnmatchcase(n, pattern) for n in (name, held[name].name) for pattern in ignore)
    ]
    stray = [held[name].name for name in unused if not _VISION.match(name)]
    cast = [f"{t.name} ({t.dtype_name})" for _, t in matches if t.dtype is None]
    misshapen = [
        f"{tensor.name} is {list(tensor.shape)} but should be {list(binding.shape())}"
        for binding, tensor in matches
        if tensor.shape != binding.shape()
    ]
    findings = {
        "missing tensors": missing,
        "tensors that nothing uses": stray,
        "quantised tensors, which are not supported": cast,
        "shapes that differ from config.json's": misshapen,
    }
    if problems := [f"{what}: {some(names)}" for what, names in findings.items() if names]:
        raise ArchzooError(f"the checkpoint does not fit its architecture; {'; '.join(problems)}")
    if unused:
        warn(f"loading the language model alone, without {len(unused)} vision tensors")
    return matches
