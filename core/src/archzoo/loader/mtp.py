"""The multi-token prediction (MTP) layer that a checkpoint holds beside its model."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

from archzoo.checkpoint.source import Source
from archzoo.errors import BadCheckpoint, Unsupported
from archzoo.layers.draft_lm import DraftLM
from archzoo.loader.bindings import Alternatives
from archzoo.loader.blueprint import Blueprint
from archzoo.loader.names import unwrap
from archzoo.quant.stored import LazyTensor

_OUTER = re.compile(r"^((model|language_model|llm)\.)*")


class MtpBlueprint(Blueprint):
    """It has its model's config, and shares that model's embedding and head."""

    @classmethod
    def beside(cls, model: Blueprint) -> "MtpBlueprint":
        family = model.architecture
        if family.mtp is None:
            raise Unsupported(
                f"archzoo knows no MTP layer for {family.model_type}; draft='ngram' needs none"
            )
        own = replace(family, entry_class=family.mtp.entry_class, weights=family.mtp.weights)
        module = own._build(model.config).eval()
        assert isinstance(module, DraftLM)
        module._borrow_embedding()
        module._borrow_head()
        return cls(model.raw, own, model.config, module, model.format)

    @contextmanager
    def tensors(
        self, source: Source, rules: list[Alternatives]
    ) -> Iterator[Mapping[str, LazyTensor]]:
        """Only those under the name that all of the layer's own begin with."""
        names = [_OUTER.sub("", b.name) for ways in rules for way in ways for b in way]
        columns = map(set, zip(*(name.split(".") for name in names), strict=False))
        scope = "".join(f"{word}." for [word] in takewhile(lambda words: len(words) == 1, columns))
        with super().tensors(source, []) as tensors:
            own = {n: t for n, t in tensors.items() if _OUTER.sub("", unwrap(n)).startswith(scope)}
            if not own:
                raise BadCheckpoint(
                    f"the checkpoint holds no MTP layer ({scope}*), as is usual once transformers "
                    "has saved it; use the original, or draft='ngram'"
                )
            yield own
