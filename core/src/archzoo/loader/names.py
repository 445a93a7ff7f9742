"""From the names that a checkpoint uses to those that the weight map expects."""

import re
from collections.abc import Mapping, Set
from typing import Protocol, TypeVar

from archzoo.errors import BadCheckpoint

_WRAPPER = r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|_module)\."
_WRAPPERS = re.compile(rf"^(module\.|pretrained_model\.|{_WRAPPER})+|(?<=\.)({_WRAPPER})+")
_LANGUAGE_MODEL = re.compile(r"^(thinker\.)?((model\.)?(language|text)_model\.)?")


class _Named(Protocol):
    @property
    def name(self) -> str: ...


T = TypeVar("T", bound=_Named)


def unwrap(name: str) -> str:
    """A name without what DDP, FSDP, Lightning, Opacus, TRL and torch.compile add to it."""
    return _WRAPPERS.sub("", name)


def settle_names(wanted: Set[str], tensors: Mapping[str, T]) -> dict[str, T]:
    """Drop what trainers and multimodal models wrap around a name, and settle its prefix.

    A backbone that was saved alone lacks the prefix, and a model saved inside another has it twice.
    """
    bare = {name: unwrap(name) for name in tensors}
    bare = {k: v if v in wanted else _LANGUAGE_MODEL.sub("", v) for k, v in bare.items()}

    def settle(name: str, prefix: str) -> str:
        if name in wanted:
            return name
        if name.startswith(prefix):
            inner = name.removeprefix(prefix)
            return inner if inner in wanted or inner.startswith(prefix) else name
        return prefix + name

    prefixes = ["", *sorted({name.partition(".")[0] + "." for name in wanted})]
    prefix = max(prefixes, key=lambda p: sum(settle(name, p) in wanted for name in bare.values()))
    held: dict[str, T] = {}
    for name, tensor in tensors.items():
        if (rival := held.setdefault(settle(bare[name], prefix), tensor)) is not tensor:
            raise BadCheckpoint(f"the checkpoint holds one weight twice: {rival.name} and {name}")
    return held
