"""Runners that also run a draft, whose tokens reach the target without passing through the host.

The draft's keys lie in the same slots as the target's, so they are shared, kept and lost with them.
"""

from array import array
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from archzoo.engine.request import Request
from archzoo.engine.runner import cuda_graphs
from archzoo.engine.runner.inputs import InputBuffers, Inputs
from archzoo.engine.runner.runner import Launched, Runner, shape_of
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import MAX_SEQUENCES, Shape
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.draft_lm import DraftLM
from archzoo.layers.stream import Stream

Depths = Mapping[Request, int]
"""How many tokens to propose, for each request that gets any."""


class LoadedDraft(NamedTuple):
    module: CausalLM
    depth: int
    """The most tokens that it proposes in a round."""
    token_ids: Tensor | None = None
    """The target's id for each of the head's outputs, unless they are the same."""


class Drafter(Runner):
    """Each of a round's draft passes has its own inputs, and its own stretch of the samples."""

    _shift: int
    """How far the token that the draft takes in a slot is ahead of the target's."""

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        caches: Mapping[nn.Module, Any],
        buffers: InputBuffers,
        draft: LoadedDraft,
    ) -> None:
        super().__init__(model, backend, caches, buffers)
        self.draft = draft
        self.proposals: WeakKeyDictionary[Request, list[int]] = WeakKeyDictionary()
        """Where each request's proposed tokens lie among the last round's samples."""
        self._draft_inputs = [buffers.another() for _ in range(draft.depth + 1)]
        size = _place(len(self._draft_inputs), 0)
        self._sampled = self._sampled.new_zeros(size)
        self._outboxes = [
            torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu)
            for _ in self._outboxes
        ]
        self._vocab = model.head.outputs

    def launch(self, plan: Plan, capture: bool = True, depths: Depths | None = None) -> Launched:
        """A round: after each decoding row come the rows of the tokens proposed to follow it."""
        if any(chunk.request.blocks is not None for chunk in plan.decodes + plan.prefills):
            self.proposals.clear()
            return self._launch_apart(plan)  # it comes back here with the other requests
        first = self._begin(plan, capture)
        depths = {request: n for request, n in (depths or {}).items() if request in first}
        self.proposals = WeakKeyDictionary({r: [_place(0, first[r])] for r in depths})
        for draft_step in range(1, max(depths.values(), default=0)):
            going = [chunk for chunk in plan.decodes if depths.get(chunk.request, 0) > draft_step]
            tokens = [~self.proposals[chunk.request][-1] for chunk in going]
            ahead = [_moved(chunk, draft_step - self._shift) for chunk in going]
            self._pass(draft_step, Plan(ahead, []), tokens, capture)
            for row, chunk in enumerate(going):
                self.proposals[chunk.request].append(_place(draft_step, row))
        rows = [_moved(c, i) for c in plan.decodes for i in range(1 + depths.get(c.request, 0))]
        return self._verify(Plan(rows, plan.prefills), capture)

    def resume(self, request: Request, row: int, to_the_end: bool) -> None:
        """Note the row that gave a request's newest token, and if all that was proposed is kept."""
        raise NotImplementedError

    def _begin(self, plan: Plan, capture: bool) -> Mapping[Request, int]:
        """For each request that has a first proposal, its row in the draft's pass number 0."""
        raise NotImplementedError

    def _guess(self, draft_step: int, inputs: Inputs) -> Stream:
        """The draft's stream before its final norm, at each sequence's last row."""
        raise NotImplementedError

    def _verify(self, plan: Plan, capture: bool) -> Launched:
        return super().launch(plan, capture)

    def _send(self, plan: Plan, shape: Shape) -> Inputs:
        if not shape.chained:
            return super()._send(plan, shape)
        tokens = [
            r.tokens[at] if at < len(r.tokens) else ~self.proposals[r][at - len(r.tokens)]
            for r, at, _, _ in plan.decodes
        ]
        return self.buffers.send(plan, shape, tokens)

    def _pass(
        self, draft_step: int, plan: Plan, tokens: Sequence[int] | None, capture: bool
    ) -> None:
        """The draft samples with the noise that the target will have at the same position."""
        shape = shape_of(plan)
        graphed = self._graphed(shape)
        inputs = self._draft_inputs[draft_step].send(
            plan, cuda_graphs.pad(shape) if graphed else shape, tokens
        )
        self.backend.prepare(inputs.batch)
        truncate = any(chunk.request.truncates for chunk in plan.decodes + plan.prefills)

        def step() -> None:
            draw = inputs.draw
            if self._shift:
                draw = draw._replace(position=draw.position + self._shift)
            with self._mode:
                logits = self.draft.module.logits(self._guess(draft_step, inputs))
            out = self._sampled[_place(draft_step, 0) :][: len(logits)]
            self.backend.sample(self._by_target_id(logits), draw, truncate, out)

        if self.graphs is not None and graphed and capture:
            self.graphs.run(("draft", draft_step, inputs.batch.shape, truncate), step)
        else:
            step()

    def _by_target_id(self, logits: Tensor) -> Tensor:
        if (ids := self.draft.token_ids) is not None:
            wide = logits.new_full((len(logits), self._vocab), -torch.inf)
            logits = wide.index_copy_(1, ids, logits)
        return logits[:, : self.model.head.outputs]

    def _draft_tokens(self, inputs: Inputs) -> Stream:
        """The target's vocabulary may have spare ids past the draft's, or an adapter's new ones."""
        tokens, known = self._tokens(inputs), self.draft.module.embed._vocab
        if known >= self.model.embed._vocab:
            return tokens
        return Stream(tokens._step, tokens.shape, tokens.tensor().clamp(max=known - 1))


class ModelDrafter(Drafter):
    """For a draft that is a model of its own. It runs each step's tokens before the target does."""

    _shift = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._behind: WeakSet[Request] = WeakSet()
        """Those whose last proposal was kept, which the draft itself has not yet taken in."""

    def resume(self, request: Request, row: int, to_the_end: bool) -> None:
        if to_the_end:
            self._behind.add(request)

    def _begin(self, plan: Plan, capture: bool) -> Mapping[Request, int]:
        late = {c.request: _moved(c, -1) for c in plan.decodes if c.request in self._behind}
        self._behind.difference_update(chunk.request for chunk in plan.decodes + plan.prefills)
        if late and (plan.prefills or len(late) + len(plan.decodes) > MAX_SEQUENCES):
            self._pass(self.draft.depth, Plan(list(late.values()), []), None, capture)
            late = {}
        rows = [row for c in plan.decodes for row in (late.get(c.request), c) if row is not None]
        self._pass(0, Plan(rows, plan.prefills), None, capture)
        return {chunk.request: row for row, chunk in enumerate(rows)}

    def _guess(self, draft_step: int, inputs: Inputs) -> Stream:
        return _last_rows(self.draft.module(self._draft_tokens(inputs)), inputs)


class StateDrafter(Drafter):
    """For a `DraftLM`. Slot t holds what it made of the target's state at t and the token at t + 1.

    It follows the target over every row, with the tokens just sampled. That gives the next round's
    first proposal whichever row is the last to be kept, and runs while the host finds out which.
    """

    _shift = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert isinstance(self.draft.module, DraftLM)
        self._module = self.draft.module
        self._layers = list(self._module.target_layers(len(self.model.blocks)))
        self._rows: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._streams: Tensor | None = None
        """What the target's last pass left for the draft to read."""
        self._carried: Tensor | None = None
        """The draft's state beside each sample."""

    def drop_graphs(self) -> None:
        super().drop_graphs()
        self._streams = None

    def resume(self, request: Request, row: int, to_the_end: bool) -> None:
        self._rows[request] = row

    def _begin(self, plan: Plan, capture: bool) -> Mapping[Request, int]:
        """A request that sat out the last step has lost its row, and gets no proposal this time."""
        rows, self._rows = self._rows, WeakKeyDictionary()
        if self._streams is None:
            size = self.buffers.rows, len(self._layers) * self._module.target_hidden
            self._streams = torch.empty(size, dtype=self.dtype, device=self.device)
        return rows

    def _verify(self, plan: Plan, capture: bool) -> Launched:
        launched, tokens = super()._verify(plan, capture), array("i")
        for row, (request, start, end, last) in enumerate(launched.chunks):
            tokens += request.tokens[start + 1 : end + (not last)]
            if last:
                tokens.append(~row if request.generates else 0)
        self._pass(0, plan, tokens, capture)
        return launched

    def _forward(self, inputs: Inputs, chunks: list[Chunk]) -> Stream | None:
        """Streams are only noted on the way, and read once the blocks have resolved them."""
        seen: dict[int, Stream] = {}
        with ExitStack() as hooks:
            for layer, block in enumerate(self.model.blocks):
                if layer in self._layers:
                    hook = partial(_note, seen, layer)
                    hooks.enter_context(block.register_forward_pre_hook(hook))
            h = super()._forward(inputs, chunks)
        assert h is not None and self._streams is not None
        seen[len(self.model.blocks)] = h
        streams = [seen[layer].tensor() for layer in self._layers]
        torch.cat(streams, 1, out=self._streams[: h.shape[0]])
        return h

    def _guess(self, draft_step: int, inputs: Inputs) -> Stream:
        module = self._module
        if module._borrows_embedding:
            embedded = self.model.embed._rows(self._tokens(inputs))
        else:
            embedded = module.embed(self._draft_tokens(inputs))
        if draft_step == 0:
            assert self._streams is not None
            state = module.read(embedded.like(self._streams[: len(inputs.tokens)]))
        else:
            assert self._carried is not None
            state = embedded.like(self._carried[~inputs.tokens])
        h = _last_rows(module.step(embedded, state), inputs)
        carried = module.carry(h).tensor()
        if self._carried is None:  # in the rehearsal, where graphs are in use
            self._carried = carried.new_zeros(len(self._sampled), carried.shape[1])
        self._carried[_place(draft_step, 0) :][: len(carried)] = carried
        return h


def _place(draft_step: int, row: int) -> int:
    """Where a draft pass leaves a row's token among the samples. The target's come first."""
    return (1 + draft_step) * MAX_SEQUENCES + row


def _moved(chunk: Chunk, by: int) -> Chunk:
    return Chunk(chunk.request, chunk.start + by, chunk.end + by, chunk.last)


def _last_rows(h: Stream, inputs: Inputs) -> Stream:
    if not inputs.batch.shape.prefills:
        return h
    return h.like(h.tensor().index_select(0, inputs.last_rows))


def _note(seen: dict[int, Stream], layer: int, block: nn.Module, inputs: tuple[Stream]) -> None:
    seen[layer] = inputs[0]
