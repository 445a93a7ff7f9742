"""Holding a checkpoint's headers against a model's bindings, before any memory is spent."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from archzoo.errors import ArchzooError, some, warn
from archzoo.layers.causal_lm import CausalLM
from archzoo.loader.bindings import Alternatives, Binding
from archzoo.loader.names import settle_names
from archzoo.quant.kv_scales import is_cache_scale
from archzoo.quant.matrix import Quantised
from archzoo.quant.stored import LazyTensor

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

Match = tuple[Binding, LazyTensor]


def match(
    rules: Sequence[Alternatives],
    tensors: Mapping[str, LazyTensor],
    ignore: Sequence[str],
    tied: bool,
) -> list[Match]:
    """Pair each binding with its tensor. With `tied`, one of embedding and head may be absent."""
    held = settle_names({b.name for ways in rules for way in ways for b in way}, tensors)
    chosen = [
        binding
        for ways in rules
        for binding in max(ways, key=lambda way: sum(b.name in held for b in way) / len(way))
    ]
    matches = [_paired(binding, held[binding.name]) for binding in chosen if binding.name in held]
    spare = TIED if tied and any(b.slots[0].name in TIED for b, _ in matches) else ()
    missing = [b.name for b in chosen if b.name not in held and b.slots[0].name not in spare]
    used = {binding.name for binding in chosen}
    unused = [
        name
        for name in held
        if name not in used
        and not is_spare(name, held[name].name, ignore)
        and not is_cache_scale(name)
        and not is_spare_bias(name, held)
    ]
    stray = [held[name].name for name in unused if not _VISION.match(name)]
    cast = [f"{t.name} ({t.dtype_name})" for _, t in matches if t.dtype is None]
    misshapen = [
        f"{tensor.name} is {list(tensor.shape)} but should be {list(binding.shape())}"
        + " (as ZeRO-3 saves what was not gathered; see zero_to_fp32.py)" * (0 in tensor.shape)
        for binding, tensor in matches
        if tensor.shape != binding.shape()
    ]
    findings = {
        "missing tensors": missing,
        "tensors that nothing uses": stray,
        "quantised tensors that no quantization_config and scale explain": cast,
        "shapes that differ from config.json's": misshapen,
    }
    if problems := [f"{what}: {some(names)}" for what, names in findings.items() if names]:
        raise ArchzooError(f"the checkpoint does not fit its architecture; {'; '.join(problems)}")
    if unused:
        warn(f"loading the language model alone, without {len(unused)} vision tensors")
    return matches


def _paired(binding: Binding, tensor: LazyTensor) -> Match:
    """A quantised weight is read [out, in] where it can be, however the module is stored."""
    stored = binding.stored
    if isinstance(tensor, Quantised) and stored.transposed and not stored.flat:
        turned = tensor.turned()
        if turned is not None:
            return replace(binding, stored=replace(stored, transposed=False)), turned
    return binding, tensor


def is_spare_bias(name: str, held: Mapping[str, LazyTensor]) -> bool:
    """Some quantisers give every layer a bias. One of zeros changes nothing."""
    weight = held.get(name.removesuffix("bias") + "weight")
    return isinstance(weight, Quantised) and not held[name].read().float().any()


def is_spare(name: str, as_stored: str, ignore: Sequence[str]) -> bool:
    """Whether a tensor is a buffer, or one that the weight map leaves unread."""
    return name.endswith(_BUFFERS) or any(
        fnmatchcase(n, pattern) for n in (name, as_stored) for pattern in ignore
    )


def drop_absent_head(
    model: CausalLM,
    config: Mapping[str, Any],
    rules: list[Alternatives],
    tensors: Mapping[str, LazyTensor],
) -> list[Alternatives]:
    """The rules left to match. A head may be absent only if the config names a bare backbone."""
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if not name.endswith("Model") or name.endswith("HeadModel"):
        return rules
    head = [ways for ways in rules if ways[0][0].slots[0].name.startswith("head.")]
    held = settle_names({b.name for ways in rules for way in ways for b in way}, tensors)
    stored = any(b.name in held for ways in head for way in ways for b in way)
    if stored or (model.head.tied and model.head.bias is None):
        return rules
    # Tied, it takes no memory. Nothing that needs it is allowed to run.
    model._headless = model.head.tied = True
    model.head.weight, model.head.bias = model.embed.weight, None
    return [ways for ways in rules if not any(ways is other for other in head)]
