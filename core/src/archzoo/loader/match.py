"""Matching a checkpoint's tensors to a model's bindings, from the headers alone.

Every binding needs a tensor of its shape, and every tensor must be used or known to be unneeded.
Only the LM head may be absent: if it is tied, or if the checkpoint is a bare backbone.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from archzoo.errors import BadCheckpoint, some, warn
from archzoo.layers.causal_lm import CausalLM
from archzoo.loader.bindings import Alternatives, Binding, by_fit
from archzoo.loader.names import settle_names, unwrap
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
_VALUE_HEAD = re.compile(r"(v_head|value_head)\.")
TIED = ("embed.weight", "head.weight")

Match = tuple[Binding, LazyTensor]


class TensorMismatch(BadCheckpoint):
    """The tensors' names, shapes or dtypes are not those that the architecture expects."""


def match(
    rules: Sequence[Alternatives],
    tensors: Mapping[str, LazyTensor],
    ignore: Sequence[str],
    tied: bool,
) -> list[Match]:
    """Pair each binding with its tensor. With `tied`, one of embedding and head may be absent."""
    held = settle_names({b.name for ways in rules for way in ways for b in way}, tensors)
    shapes = {name: tensor.shape for name, tensor in held.items()}
    chosen = [binding for ways in rules for binding in by_fit(ways, shapes)[0]]
    matches = [_paired(binding, held[binding.name]) for binding in chosen if binding.name in held]
    spare = TIED if tied and any(b.slots[0].name in TIED for b, _ in matches) else ()
    missing = [b.name for b in chosen if b.name not in held and b.slots[0].name not in spare]
    used = {binding.name for binding in chosen}
    unused = [
        name
        for name in held
        if name not in used
        and not is_spare(name, held[name].name, ignore)
        and not is_value_head(held[name].name)
        and not is_cache_scale(name)
        and not is_spare_bias(name, held)
    ]
    stray = [held[name].name for name in unused if not is_vision(name)]
    cast = [
        f"{t.name} ({t.dtype_name})"
        for b, t in matches
        if t.dtype is None and b.slots[0].integers is None
    ]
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
        raise TensorMismatch(f"the checkpoint does not fit its architecture; {'; '.join(problems)}")
    if unused:
        warn(f"loading the language model alone, without {len(unused)} vision tensors")
    return matches


def is_spare_bias(name: str, held: Mapping[str, LazyTensor]) -> bool:
    """Some quantisers give every layer a bias. One of zeros changes nothing."""
    weight = held.get(name.removesuffix("bias") + "weight")
    return isinstance(weight, Quantised) and not held[name].read().float().any()


def is_spare(name: str, as_stored: str, ignore: Sequence[str]) -> bool:
    """Whether a tensor is a buffer, or one that the weight map leaves unread."""
    return name.endswith(_BUFFERS) or any(
        fnmatchcase(n, pattern) for n in (name, as_stored) for pattern in ignore
    )


def is_vision(name: str) -> bool:
    """Whether a tensor is of a multimodal model's vision tower or projector."""
    return _VISION.match(name) is not None


def is_value_head(as_stored: str) -> bool:
    """RLHF trainers save a critic's head beside the policy. The logits do not depend on it."""
    return _VALUE_HEAD.match(unwrap(as_stored)) is not None


def drop_absent_head(
    model: CausalLM,
    config: Mapping[str, Any],
    rules: list[Alternatives],
    tensors: Mapping[str, LazyTensor],
    files: Collection[str] = (),
) -> list[Alternatives]:
    """The rules left to match. A bare backbone, an embedder or a classifier needs no LM head.

    `files` are the names in the checkpoint's folder, where modules.json marks an embedder.
    """
    head = [ways for ways in rules if ways[0][0].slots[0].name.startswith("head.")]
    if not head or (model.head.tied and model.head.bias is None):
        return rules
    wanted = {b.name for ways in rules for way in ways for b in way}
    held = settle_names(wanted, tensors)
    if any(b.name in held for ways in head for way in ways for b in way):
        return rules
    # Whatever its config says, a backbone that was saved alone lacks the prefix of its names.
    unprefixed = any(n.endswith(f".{unwrap(t.name)}") for n, t in held.items() if n in wanted)
    has_other_head = model._classifier is not None or "modules.json" in files
    if not (unprefixed or _names_a_backbone(config) or has_other_head):
        return rules
    # Tied, it takes no memory. Nothing that needs it is allowed to run.
    model._headless = model.head.tied = True
    model.head.weight, model.head.bias = model.embed.weight, None
    return [ways for ways in rules if not any(ways is other for other in head)]


def _names_a_backbone(config: Mapping[str, Any]) -> bool:
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    return name.endswith("Model") and not name.endswith("HeadModel")


def _paired(binding: Binding, tensor: LazyTensor) -> Match:
    """A quantised weight is read [out, in] where it can be, however the module is stored."""
    stored = binding.stored
    if isinstance(tensor, Quantised) and stored.transposed and not stored.flat:
        turned = tensor.turned()
        if turned is not None:
            return replace(binding, stored=replace(stored, transposed=False)), turned
    return binding, tensor
