"""What the checks ask of any reference."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from archzoo_conformance.results import Part
from archzoo_conformance.scenarios import Tokens
from archzoo_conformance.traces import Call, Stage, Trace


class Oracle(ABC):
    """A reference with its weights, on the CPU."""

    name: str
    """What it is, with its version."""
    notes: list[str]
    by_block = False
    """Whether it holds one block at a time, so that each pass reads the checkpoint again."""
    decodes_stepwise = False
    """Whether it decodes from its KV cache, since that gives other logits than one pass does."""

    def __init__(self) -> None:
        self._logits: dict[tuple[Tokens, torch.dtype], Tensor] = {}

    def logits(self, tokens: Tokens, dtype: torch.dtype = torch.float32) -> Tensor:
        """Logits from position `tokens.first` on, computed in `dtype`."""
        if (tokens, dtype) not in self._logits:
            self._logits[tokens, dtype] = self.once(tokens, dtype)
        return self._logits[tokens, dtype]

    def once(self, tokens: Tokens, dtype: torch.dtype = torch.float32) -> Tensor:
        """The same, with nothing taken from a cache or kept in one."""
        with torch.no_grad():
            return self._compute(tokens, dtype)

    def trace(self, tokens: Tokens, dtype: torch.dtype, feed: Trace | None = None) -> Trace:
        """The values in one pass. With `feed`, each stage starts from that trace's input to it."""
        recorder = Recorder(feed)
        with torch.no_grad():
            recorder.leave(self._pass(tokens, dtype, recorder))
        return recorder.trace

    def _compute(self, tokens: Tokens, dtype: torch.dtype) -> Tensor:
        if tokens.prompt is not None and self.decodes_stepwise:
            return self._decode(tokens, dtype)
        return self._pass(tokens, dtype)[tokens.first :]

    @abstractmethod
    def _pass(
        self, tokens: Tokens, dtype: torch.dtype, recorder: "Recorder | None" = None
    ) -> Tensor:
        """Logits at every position."""

    def _decode(self, tokens: Tokens, dtype: torch.dtype) -> Tensor:
        return self._pass(tokens, dtype)


class Recorder:
    """Builds a trace as a reference runs. Parts inside a part, such as a QK norm, are its own."""

    def __init__(self, feed: Trace | None) -> None:
        self.trace: Trace = []
        self._feed = feed
        self._calls: list[Call] = []
        self._open: list[Tensor] = []

    def leave(self, h: Tensor) -> Tensor:
        """End a stage with its output, and return the next one's input."""
        self.trace.append(Stage(_rows(h), self._calls))
        self._calls = []
        if self._feed is None:
            return h
        return self._feed[len(self.trace) - 1].output.to(h.dtype, copy=True).view_as(h)

    def begin_part(self, x: Tensor) -> None:
        self._open.append(x if self._open else _rows(x))

    def end_part(self, part: Part, module: str, y: Tensor) -> None:
        x = self._open.pop()
        if not self._open:
            self._calls.append(Call(part, module, x, _rows(y)))


def _rows(x: Tensor) -> Tensor:
    """A copy as [tokens, width], with residual streams side by side. Some work in place."""
    x = x.flatten(2) if x.ndim == 4 else x
    return x.reshape(-1, x.shape[-1]).to(torch.float32, copy=True)
