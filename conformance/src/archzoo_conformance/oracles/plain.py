"""A reference in plain torch."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from archzoo_conformance.oracles.base import Oracle, Recorder
from archzoo_conformance.references import Plain
from archzoo_conformance.results import Part
from archzoo_conformance.scenarios import Tokens

_PARTS: tuple[Part, ...] = ("norm", "attention", "mlp")


class PlainOracle(Oracle):
    def __init__(self, plain: Plain, name: str, notes: list[str]) -> None:
        super().__init__()
        self._plain, self.name, self.notes = plain, name, notes

    def _pass(self, tokens: Tokens, dtype: torch.dtype, recorder: Recorder | None = None) -> Tensor:
        plain = copy(self._plain)
        plain.dtype, plain.prompt_length = dtype, tokens.prompt or len(tokens.ids)
        for part in _PARTS:
            if recorder is not None and callable(method := getattr(plain, part, None)):
                setattr(plain, part, _recorded(method, part, recorder))
        leave = (lambda h: h) if recorder is None else recorder.leave
        h = leave(plain.embed(torch.tensor(tokens.ids)))
        for index in range(plain.blocks()):
            h = leave(plain.block(h, index))
        return plain.head(h)


def _recorded(method: Callable[..., Any], part: Part, recorder: Recorder) -> Callable[..., Any]:
    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        recorder.begin_part(x)
        y = method(x, *args, **kwargs)
        recorder.end_part(part, part, y)
        return y

    return run
