"""Running a draft, whose tokens reach the target without passing through the host.

The draft's KV lies in the same slots as the target's, so it is shared, kept and lost with it.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from archzoo.engine.runner.hooks import AuxHiddenStates
from archzoo.engine.runner.inputs import Inputs
from archzoo.engine.runner.runner import Runner, last_rows
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.engine.sequence import SequenceState
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.draft_lm import DraftLM
from archzoo.layers.stream import Stream

Depths = Mapping[SequenceState, int]
"""How many tokens to propose, for each sequence that gets any."""


class LoadedDraft(NamedTuple):
    module: CausalLM
    depth: int
    """The most tokens that it proposes in a round."""
    token_ids: Tensor | None = None
    """The target's id for each of the head's outputs, unless they are the same."""

    @property
    def passes(self) -> int:
        """The most in a round: one for each proposal, and one to catch up with the target."""
        return self.depth + 1


class Proposer(ABC):
    """Each of a round's draft passes has its own inputs, and its own stretch of the samples.

    Under TP every rank runs the whole draft on the same values, and so proposes the same.
    """

    _shift: int
    """How far the token that the draft takes in a slot is ahead of the target's."""

    def __init__(self, runner: Runner, draft: LoadedDraft) -> None:
        self.runner, self.draft = runner, draft
        self._buffers = [runner.buffers.another() for _ in range(draft.passes)]
        self._vocab = runner.model.head.outputs
        self.reset()

    def propose(self, plan: Plan, depths: Depths) -> None:
        """Queue the draft's passes, and list each sequence's proposals in its `unread`."""
        first = self._first_proposals(plan)
        depths = {seq: depth for seq, depth in depths.items() if seq in first}
        for seq in depths:
            seq.unread = [_sample_index(0, first[seq])]
        for draft_step in range(1, max(depths.values(), default=0)):
            going = [chunk for chunk in plan.decodes if depths.get(chunk.seq, 0) > draft_step]
            ahead = [moved(chunk, draft_step - self._shift) for chunk in going]
            self._pass(draft_step, Plan(ahead, []), [~chunk.seq.unread[-1] for chunk in going])
            for row, chunk in enumerate(going):
                chunk.seq.unread.append(_sample_index(draft_step, row))

    def follow(self, plan: Plan) -> None:  # noqa: B027
        """Called once the target's pass over this plan is queued."""

    @abstractmethod
    def resume(self, seq: SequenceState, row: int, all_accepted: bool) -> None:
        """Note the row of the target's pass that gave a sequence's newest token."""

    @abstractmethod
    def reset(self) -> None:
        """Forget the last round."""

    @abstractmethod
    def _first_proposals(self, plan: Plan) -> Mapping[SequenceState, int]:
        """For each sequence that has a first proposal, its row in the draft's pass number 0."""

    @abstractmethod
    def _forward(self, draft_step: int, inputs: Inputs) -> Stream:
        """The draft's stream before its final norm, at each sequence's last row."""

    def _pass(self, draft_step: int, plan: Plan, tokens: Sequence[int] | None = None) -> None:
        """The draft samples with the noise that the target will have at the same position."""
        runner, shift = self.runner, self._shift
        inputs = runner.send(self._buffers[draft_step], plan, tokens)
        mode = runner.sampler.prepare_draft(plan.chunks, shift, follows=draft_step < shift)

        def step() -> None:
            batch = inputs.sampling
            if shift:
                batch = batch._replace(position=batch.position + shift)
            with runner.torch_mode:
                logits = self.draft.module.logits(self._forward(draft_step, inputs))
            offset = _sample_index(draft_step, 0)
            runner.sampler.sample(self._by_target_id(logits), batch, mode, offset)

        runner.run(("draft", draft_step, mode), inputs, step)

    def _by_target_id(self, logits: Tensor) -> Tensor:
        if (ids := self.draft.token_ids) is not None:
            wide = logits.new_full((len(logits), self._vocab), -torch.inf)
            logits = wide.index_copy_(1, ids, logits)
        return logits[:, : self.runner.model.head.outputs]

    def _draft_tokens(self, inputs: Inputs) -> Stream:
        """The target's vocabulary may have spare ids past the draft's, or an adapter's new ones."""
        tokens, known = self.runner.token_stream(inputs), self.draft.module.embed._vocab
        if known >= self.runner.model.embed._vocab:
            return tokens
        return Stream(tokens._step, tokens.shape, tokens.tensor().clamp(max=known - 1))


class DraftModelProposer(Proposer):
    """For a draft that is a model of its own. It runs each step's tokens before the target does."""

    _shift = 0

    def resume(self, seq: SequenceState, row: int, all_accepted: bool) -> None:
        if all_accepted:
            self._behind.add(seq)

    def reset(self) -> None:
        self._behind: WeakSet[SequenceState] = WeakSet()
        """Those whose last proposal was accepted, which the draft itself has not yet run."""

    def _first_proposals(self, plan: Plan) -> Mapping[SequenceState, int]:
        late = {c.seq: moved(c, -1) for c in plan.decodes if c.seq in self._behind}
        self._behind.difference_update(chunk.seq for chunk in plan.chunks)
        if late and (plan.prefills or len(late) + len(plan.decodes) > MAX_SEQUENCES):
            self._pass(self.draft.depth, Plan(list(late.values()), []))
            late = {}
        rows = [row for c in plan.decodes for row in (late.get(c.seq), c) if row is not None]
        self._pass(0, Plan(rows, plan.prefills))
        return {chunk.seq: row for row, chunk in enumerate(rows)}

    def _forward(self, draft_step: int, inputs: Inputs) -> Stream:
        return last_rows(self.draft.module(self._draft_tokens(inputs)), inputs)


class EagleProposer(Proposer):
    """For a `DraftLM`. Slot t holds what it made of the target's state at t and the token at t + 1.

    It follows the target over every row, with the tokens just sampled. That gives the next round's
    first proposal whichever row is the last to be accepted, and runs while the host finds out.
    """

    _shift = 1

    def __init__(self, runner: Runner, draft: LoadedDraft) -> None:
        super().__init__(runner, draft)
        assert isinstance(draft.module, DraftLM)
        self._module = draft.module
        layers = list(draft.module.target_layers(len(runner.model.blocks)))
        self._aux = runner.aux_hidden = AuxHiddenStates(runner.model, layers, runner.buffers.rows)
        self._carried: Tensor | None = None
        """The draft's hidden state beside each sample."""

    def follow(self, plan: Plan) -> None:
        tokens = array("i")
        for row, (seq, start, end, last) in enumerate(plan.chunks):
            tokens += seq.tokens[start + 1 : end + (not last)]
            if last:
                tokens.append(~row if seq.generates else 0)
        self._pass(0, plan, tokens)

    def resume(self, seq: SequenceState, row: int, all_accepted: bool) -> None:
        self._rows[seq] = row

    def reset(self) -> None:
        self._rows: WeakKeyDictionary[SequenceState, int] = WeakKeyDictionary()

    def _first_proposals(self, plan: Plan) -> Mapping[SequenceState, int]:
        """A sequence that sat out the last step has lost its row, and so gets no proposal."""
        self._aux.allocate()
        rows, self._rows = self._rows, WeakKeyDictionary()
        return rows

    def _forward(self, draft_step: int, inputs: Inputs) -> Stream:
        module, runner = self._module, self.runner
        if module._borrows_embedding:
            embedded = runner.model.embed._rows(runner.token_stream(inputs))
        else:
            embedded = module.embed(self._draft_tokens(inputs))
        if draft_step == 0:
            assert self._aux.buffer is not None
            state = module.read(embedded.like(self._aux.buffer[: len(inputs.tokens)]))
        else:
            assert self._carried is not None
            state = embedded.like(self._carried[~inputs.tokens])
        h = last_rows(module.step(embedded, state), inputs)
        carried = module.carry(h).tensor()
        if self._carried is None:  # during the warm-up, so never inside a graph
            self._carried = carried.new_zeros(len(runner.sampler.sampled), carried.shape[1])
        self._carried[_sample_index(draft_step, 0) :][: len(carried)] = carried
        return h


def proposer_for(runner: Runner, draft: LoadedDraft) -> Proposer:
    kind = EagleProposer if isinstance(draft.module, DraftLM) else DraftModelProposer
    return kind(runner, draft)


def moved(chunk: Chunk, by: int) -> Chunk:
    return Chunk(chunk.seq, chunk.start + by, chunk.end + by, chunk.last)


def _sample_index(draft_step: int, row: int) -> int:
    """Where a draft pass leaves a row's token in `Sampler.sampled`. The target's come first."""
    return (1 + draft_step) * MAX_SEQUENCES + row
