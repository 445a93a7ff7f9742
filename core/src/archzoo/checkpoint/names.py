"""From the names that a checkpoint uses to those that the weight map expects."""

import re
from collections.abc import Mapping, Set

from archzoo.checkpoint.tensors import StoredTensor
from archzoo.errors import ArchzooError

_WRAPPERS = re.compile(r"(^(module\.|_orig_mod\.)+)|((?<=\.)(_orig_mod\.)+)")
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.")


def settle_names(wanted: Set[str], tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Drop what trainers and multimodal models wrap around a name, and settle its prefix.

    A backbone that was saved alone lacks the prefix, and a model saved inside another has it twice.
    """
    bare = {name: _WRAPPERS.sub("", name) for name in tensors}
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
    held: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        if (rival := held.setdefault(settle(bare[name], prefix), tensor)) is not tensor:
            raise ArchzooError(f"the checkpoint holds one weight twice: {rival.name} and {name}")
    return held
