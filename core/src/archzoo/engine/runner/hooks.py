"""Reading and editing hidden states and logits during a step."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from archzoo.engine.request import RowConsumer, Site
from archzoo.engine.scheduler import Chunk
from archzoo.kernels.reference.batch_invariant import WideBackend
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stream import Stream

MAX_HELD_LOGITS = 1 << 26
"""The most logits that a step holds at once for its consumers."""

_Piece = tuple[RowConsumer, int, Tensor]
"""A consumer, a first position, and the hidden states from there on."""


def is_hooked(chunks: Sequence[Chunk], site: Site) -> bool:
    return any(site in chunk.seq.request.hooks for chunk in chunks)


def apply_hooks(chunks: Sequence[Chunk], site: Site, h: Stream) -> Tensor:
    """The hidden states at a site, once each request's hooks have had its own rows."""
    edited, row = h.tensor().clone(), 0
    for seq, start, end, _ in chunks:
        rows = slice(row, row := row + end - start)
        for hook in seq.request.hooks.get(site, ()):
            try:
                if not seq.done:
                    edited[rows] = hook(start, h.like(edited[rows].clone()))
            except Exception as error:  # the user's code: it fails its own request alone
                seq.fail(error)
    return edited


def serve_consumers(model: CausalLM, h: Stream, chunks: Sequence[Chunk]) -> None:
    """`h` is the stream before the final norm. Consumers of one kind share passes of the head."""
    for kind in "normed", "logits", "fp32 logits":
        room = size = max(1, MAX_HELD_LOGITS // model.head.outputs)
        pieces: list[_Piece] = []
        row = 0
        for seq, start, end, _ in chunks:
            row += end - start
            if (consumer := seq.request.consumer) is None or consumer.kind != kind:
                continue
            at = max(start, consumer.first)
            while at < end:
                count = min(room, end - at)
                pieces.append((consumer, at, h.tensor()[row - (end - at) :][:count]))
                at, room = at + count, room - count
                if not room:
                    _serve(model, h, kind, pieces)
                    pieces, room = [], size
        if pieces:
            _serve(model, h, kind, pieces)


def _serve(model: CausalLM, h: Stream, kind: str, pieces: list[_Piece]) -> None:
    x = h.like(torch.cat([rows for _, _, rows in pieces]))
    if kind == "fp32 logits" and x._step.dtype.itemsize < 4 and not x._step.backend.runs_kernels:
        x = Stream(replace(x._step, backend=WideBackend()), x.shape, x.tensor())
    if kind == "normed":
        result = (x if model.norm is None else model.norm(x)).tensor()
    else:
        result = model.logits(x)
    shares = result.split([len(rows) for _, _, rows in pieces])
    for (consumer, at, _), share in zip(pieces, shares, strict=True):
        consumer.take(at, share)


class AuxHiddenStates:
    """The inputs of some blocks, side by side, as an EAGLE draft reads them."""

    def __init__(self, model: CausalLM, layers: Sequence[int], max_rows: int) -> None:
        self._model, self._layers, self._max_rows = model, layers, max_rows
        self.buffer: Tensor | None = None

    def allocate(self) -> Tensor:
        if self.buffer is None:
            model = self._model
            size = self._max_rows, len(self._layers) * model._width
            self.buffer = torch.empty(size, dtype=model._dtype, device=model._device)
        return self.buffer

    def record(self, forward: Callable[[], Stream]) -> Stream:
        """Streams are only noted on the way, and read once the blocks have resolved them."""
        seen: dict[int, Stream] = {}
        with ExitStack() as hooks:
            for layer, block in enumerate([*self._model.blocks, self._model.leave]):
                if block is not None and layer in self._layers:
                    hook = partial(_note, seen, layer)
                    hooks.enter_context(block.register_forward_pre_hook(hook))
            h = forward()
        seen.setdefault(len(self._model.blocks), h)
        assert self.buffer is not None
        streams = [seen[layer].tensor() for layer in self._layers]
        torch.cat(streams, 1, out=self.buffer[: h.shape[0]])
        return h


def _note(seen: dict[int, Stream], layer: int, block: nn.Module, inputs: tuple[Stream]) -> None:
    seen[layer] = inputs[0]
