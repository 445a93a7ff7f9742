"""Steps in which the host reads or edits a request's rows. They never run as graphs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.engine.request import Request
from archzoo.engine.scheduler import Chunk
from archzoo.kernels.reference.batch_invariant import WideBackend
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stream import Stream

SLAB_LOGITS = 1 << 26
"""The most logits that a step holds at once for its readers."""


def log_softmax(logits: Tensor) -> Tensor:
    """The same bits wherever a row lies: a GPU's order of summation depends on alignment."""
    vocab = logits.shape[-1]
    if vocab % 16:
        logits = F.pad(logits, (0, -vocab % 16), value=-torch.inf)
    return logits.log_softmax(-1)[:, :vocab]


def apply_hooks(chunks: Sequence[Chunk], block: int, h: Stream) -> Stream:
    """The stream that enters a block, once each request's taps have had their own rows."""
    edited, row = None, 0
    for request, start, end, _ in chunks:
        rows = slice(row, row := row + end - start)
        for hook in request.hooks.get(block, ()):
            edited = h.tensor().clone() if edited is None else edited
            try:
                if not request.done:
                    edited[rows] = hook(start, h.like(edited[rows].clone()))
            except Exception as error:  # the user's code: it fails its own request alone
                request.fail(error)
    return h if edited is None else h.like(edited)


def serve_consumers(model: CausalLM, h: Stream, chunks: Sequence[Chunk]) -> None:
    """`h` is the stream before the final norm. Readers of one kind share each pass of the head."""
    for kind in "normed", "logits", "fp32 logits":
        room = size = max(1, SLAB_LOGITS // model.head.outputs)
        slab: list[tuple[Request, int, Tensor]] = []
        row = 0
        for request, start, end, _ in chunks:
            row += end - start
            if request.consumer is None or request.consumer.kind != kind:
                continue
            at = max(start, request.consumer.first)
            while at < end:
                count = min(room, end - at)
                slab.append((request, at, h.tensor()[row - (end - at) :][:count]))
                at, room = at + count, room - count
                if not room:
                    _serve(model, h, kind, slab)
                    slab, room = [], size
        if slab:
            _serve(model, h, kind, slab)


def _serve(model: CausalLM, h: Stream, kind: str, slab: list[tuple[Request, int, Tensor]]) -> None:
    x = h.like(torch.cat([rows for _, _, rows in slab]))
    if kind == "fp32 logits" and not x._step.backend.runs_kernels:
        x = Stream(replace(x._step, backend=WideBackend()), x.shape, x.tensor())
    if kind == "normed":
        result = (x if model.norm is None else model.norm(x)).tensor()
    else:
        result = model.logits(x)
    shares = result.split([len(rows) for _, _, rows in slab])
    for (request, at, _), share in zip(slab, shares, strict=True):
        assert request.consumer is not None
        request.consumer.take(at, share)
