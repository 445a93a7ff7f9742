"""Running a draft with weights, whose tokens reach the target without passing through the host.

The draft's KV lies in the same slots as the target's, so it is shared, kept and lost with it.
"""

from abc import abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from archzoo.engine.kv_cache.layout import layers_of
from archzoo.engine.runner.hooks import AuxHiddenStates
from archzoo.engine.runner.inputs import Inputs
from archzoo.engine.runner.runner import Launched, Runner, last_rows
from archzoo.engine.scheduler import Chunk, Plan, Scheduler
from archzoo.engine.sequence import SequenceState
from archzoo.engine.speculative.backoff import StepTime
from archzoo.engine.speculative.proposer import Depths, Proposer, sample_index
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.draft_lm import DraftLM
from archzoo.layers.stateful import StateLayer
from archzoo.layers.stream import Stream

MAX_BACKLOG = 1024
"""The most rows that the draft falls behind by, in all sequences together. One pass takes them."""


class LoadedDraft(NamedTuple):
    module: CausalLM
    token_ids: Tensor | None = None
    """The target's id for each of the head's outputs, unless they are the same."""


class ModelProposer(Proposer):
    """Each of a round's draft passes has its own inputs, and its own stretch of the samples.

    The draft runs prompts with the target. It skips the decoding rows of plain steps, which join
    their sequences' `backlog`, and runs them all in one pass: before a round, or after as many
    steps as a page has tokens. That pass is number `depth`.
    """

    _shift: int
    """How far the token that the draft takes in a slot is ahead of the target's."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, depth: int, draft: LoadedDraft
    ) -> None:
        super().__init__(scheduler, runner, depth)
        self.draft, self._eager = draft, not runner.can_capture(draft.module)
        self._buffers = [runner.buffers.another() for _ in range(depth + 1)]
        self._vocab = runner.model.head.outputs
        self._time = StepTime(runner.device.type, draft.module)
        self._sent: torch.cuda.Event | None = None
        self.reset()

    def pass_time(self, rows: int) -> float:
        return self._time(rows)

    def launch_plain(self, plan: Plan, before_round: bool) -> Launched:
        full = self._backlog_rows + len(plan.chunks) > MAX_BACKLOG
        if full or self._backlog_steps >= self.scheduler.page_size:
            self._catch_up(plan, samples=False)
        launched = self.runner.launch(plan)
        self._backlog_steps += 1
        self._skip(plan)
        if plan.prefills:
            self._follow_target(Plan([], plan.prefills), samples=False)
        return launched

    def propose(self, plan: Plan, depths: Depths) -> None:
        first = self._first_proposals(plan)
        depths = {seq: depth for seq, depth in depths.items() if seq in first}
        for seq in depths:
            seq.unread = [first[seq]]
        for draft_step in range(1, max(depths.values(), default=0)):
            going = [chunk for chunk in plan.decodes if depths.get(chunk.seq, 0) > draft_step]
            ahead = [chunk.moved(draft_step - self._shift) for chunk in going]
            self._pass(draft_step, Plan(ahead, []), [~chunk.seq.unread[-1] for chunk in going])
            for row, chunk in enumerate(going):
                chunk.seq.unread.append(sample_index(draft_step, row))

    def reset(self) -> None:
        self._backlog_rows = self._backlog_steps = 0

    @abstractmethod
    def _first_proposals(self, plan: Plan) -> Mapping[SequenceState, int]:
        """For each sequence that has a first proposal, its index in the samples."""

    @abstractmethod
    def _skip(self, plan: Plan) -> None:
        """Add to the backlog, once the target's pass is queued."""

    @abstractmethod
    def _forward(self, draft_step: int, inputs: Inputs) -> Stream:
        """The draft's stream before its final norm, at each sequence's last row."""

    def _add_to_backlog(self, sequences: Sequence[SequenceState]) -> None:
        for row, seq in enumerate(sequences, self._backlog_rows):
            seq.backlog.append(row)
        self._backlog_rows += len(sequences)

    def _catch_up(self, plan: Plan, samples: bool) -> list[SequenceState]:
        """Before the target runs this plan, run the whole backlog. Returns the pass's sequences."""
        ends = {seq: seq.computed for seq in self.scheduler.running if not seq.done}
        ends |= {seq: start for seq, start, _, _ in plan.decodes}
        behind = [Chunk(s, end - len(s.backlog), end, True) for s, end in ends.items() if s.backlog]
        if behind:
            self._run_backlog(Plan([], behind), samples)
        for seq, *_ in behind:
            seq.backlog = []
        self._backlog_rows = self._backlog_steps = 0
        return [chunk.seq for chunk in behind]

    def _run_backlog(self, plan: Plan, samples: bool) -> None:
        self._pass(self.depth, plan, samples=samples)

    def _follow_target(self, plan: Plan, samples: bool) -> None:
        """Reading the target's step does not show that this pass's inputs have left the host."""
        if self._sent is not None:
            self._sent.synchronize()
        self._pass(0, plan, self._following_tokens(plan), samples)
        if self.runner.device.type == "cuda":
            self._sent = torch.cuda.current_stream().record_event()

    def _following_tokens(self, plan: Plan) -> Sequence[int] | None:
        return None

    def _pass(
        self, draft_step: int, plan: Plan, tokens: Sequence[int] | None = None, samples: bool = True
    ) -> None:
        """The draft samples with the noise that the target will have at the same position."""
        runner, shift = self.runner, self._shift
        inputs, mode = runner.send(self._buffers[draft_step], plan, tokens, self._eager), None
        if samples:
            mode = runner.sampler.prepare_draft(plan.chunks, shift, follows=draft_step < shift)

        def step() -> None:
            with runner.torch_mode:
                h = self._forward(draft_step, inputs)
                if mode is None:
                    return
                logits = self._logits(h)
            batch = inputs.sampling
            if shift:
                batch = batch._replace(position=batch.position + shift)
            offset = sample_index(draft_step, 0)
            runner.sampler.sample(self._by_target_id(logits), batch, mode, offset)

        runner.run(("draft", draft_step, mode), inputs, step)

    def _logits(self, h: Stream) -> Tensor:
        return self.draft.module.logits(h)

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


class DraftModelProposer(ModelProposer):
    """For a draft that is a model of its own. It runs a round's tokens before the target does."""

    _shift = 0

    def resume(self, seq: SequenceState, row: int, all_accepted: bool) -> None:
        if all_accepted:  # the draft has not run its own last proposal
            self._add_to_backlog([seq])

    def _skip(self, plan: Plan) -> None:
        self._add_to_backlog([chunk.seq for chunk in plan.decodes])

    def _first_proposals(self, plan: Plan) -> Mapping[SequenceState, int]:
        """A backlog of one row needs no pass of its own."""
        late = {c.seq: c.moved(-1) for c in plan.decodes if len(c.seq.backlog) == 1}
        for seq in late:
            seq.backlog = []
        self._catch_up(plan, samples=False)
        rows = [row for c in plan.decodes for row in (late.get(c.seq), c) if row is not None]
        self._pass(0, Plan(rows, []))
        return {chunk.seq: sample_index(0, row) for row, chunk in enumerate(rows)}

    def _forward(self, draft_step: int, inputs: Inputs) -> Stream:
        return last_rows(self.draft.module(self._draft_tokens(inputs)), inputs)


class EagleProposer(ModelProposer):
    """For a `DraftLM`. Slot t holds what it made of the target's state at t and the token at t + 1.

    It follows a round over every row, with the tokens just sampled. That gives the next round's
    first proposal whichever row is the last to be accepted, and runs while the host finds out.
    After a plain step, the pass over the backlog gives it.
    """

    _shift = 1

    def __init__(
        self, scheduler: Scheduler, runner: Runner, depth: int, draft: LoadedDraft
    ) -> None:
        super().__init__(scheduler, runner, depth, draft)
        assert isinstance(draft.module, DraftLM)
        self._module = draft.module
        layers = list(draft.module.target_layers(len(runner.model.blocks)))
        self._aux = AuxHiddenStates(runner.model, layers, runner.buffers.rows + MAX_BACKLOG)
        """The target's states: those of a pass, and in the last rows those of the backlog."""
        runner.aux_hidden = self._aux
        self._carried: Tensor | None = None
        """The draft's hidden state beside each sample."""

    def launch_plain(self, plan: Plan, before_round: bool) -> Launched:
        self._followed.clear()
        self._aux.allocate()
        return super().launch_plain(plan, before_round)

    def follow(self, plan: Plan) -> None:
        self._follow_target(plan, samples=True)

    def resume(self, seq: SequenceState, row: int, all_accepted: bool) -> None:
        self._followed[seq] = sample_index(0, row)

    def reset(self) -> None:
        super().reset()
        self._followed: WeakKeyDictionary[SequenceState, int] = WeakKeyDictionary()

    def _skip(self, plan: Plan) -> None:
        """A prompt's last row counts too. The prompts' states then move to the front."""
        states, decodes = self._aux.allocate(), len(plan.decodes)
        kept = states[-MAX_BACKLOG:][self._backlog_rows :]
        kept[:decodes] = states[:decodes]
        sequences, row, ends = [chunk.seq for chunk in plan.decodes], decodes, []
        for seq, start, end, last in plan.prefills:
            row += end - start
            if last and seq.generates:
                sequences.append(seq)
                ends.append(row - 1)
        if ends:
            torch.index_select(states[:row], 0, self._upload(ends), out=kept[decodes:][: len(ends)])
        if 0 < decodes < row:
            states[: row - decodes] = states[decodes:row].clone()
        self._add_to_backlog(sequences)

    def _run_backlog(self, plan: Plan, samples: bool) -> None:
        states, tokens = self._aux.allocate(), array("i")
        rows = self._upload([row for chunk in plan.prefills for row in chunk.seq.backlog])
        states[: len(rows)] = states[-MAX_BACKLOG:][rows]
        for seq, start, end, _ in plan.prefills:
            tokens += seq.tokens[start + 1 : end + 1]
            if end == len(seq.tokens):
                tokens.append(~seq.unread[0] if seq.unread else 0)
        self._pass(self.depth, plan, tokens, samples)

    def _following_tokens(self, plan: Plan) -> Sequence[int]:
        tokens = array("i")
        for row, (seq, start, end, last) in enumerate(plan.chunks):
            tokens += seq.tokens[start + 1 : end + (not last)]
            if last:
                tokens.append(~row if seq.generates and not seq.backlog else 0)
        return tokens

    def _first_proposals(self, plan: Plan) -> Mapping[SequenceState, int]:
        """A sequence that sat out the step after a round has lost its row, and gets no proposal."""
        self._aux.allocate()
        first, behind = dict(self._followed), self._catch_up(plan, samples=True)
        self._followed.clear()
        return first | {seq: sample_index(self.depth, row) for row, seq in enumerate(behind)}

    def _forward(self, draft_step: int, inputs: Inputs) -> Stream:
        module, runner = self._module, self.runner
        if module._borrows_embedding:
            embedded = runner.model.embed._rows(runner.token_stream(inputs))
        else:
            embedded = module.embed(self._draft_tokens(inputs))
        if draft_step in (0, self.depth):
            streams = embedded.like(self._aux.allocate()[: len(inputs.tokens)])
            if module.reads_normed:
                streams = _normed(runner.model, runner.model._leave(streams))
            state = module.read(streams)
        else:
            assert self._carried is not None
            state = embedded.like(self._carried[~inputs.tokens])
        h = last_rows(module.step(embedded, state), inputs)
        carried = module.carry(h).tensor()
        if self._carried is None:  # during the warm-up, so never inside a graph
            self._carried = carried.new_zeros(len(runner.sampler.sampled), carried.shape[1])
        self._carried[sample_index(draft_step, 0) :][: len(carried)] = carried
        return h

    def _logits(self, h: Stream) -> Tensor:
        if not self._module._borrows_head:
            return super()._logits(h)
        logits: Tensor = nn.Module.__call__(self.runner.model.head, _normed(self._module, h))
        return logits

    def _upload(self, rows: list[int]) -> Tensor:
        device = self.runner.device
        host = torch.tensor(rows, device="cpu", pin_memory=device.type == "cuda")
        return host.to(device, non_blocking=True)


class StatefulProposer(EagleProposer):
    """For a `DraftLM` with recurrent state, which lies in the same slots as the target's.

    Those slots change with each step, so it follows every step and has no backlog.
    """

    def launch_plain(self, plan: Plan, before_round: bool) -> Launched:
        self._followed.clear()
        self._aux.allocate()
        launched = self.runner.launch(plan)
        self._follow_target(plan, samples=before_round)
        for row, (seq, _, _, last) in enumerate(plan.chunks if before_round else ()):
            if last:
                self.resume(seq, row, all_accepted=False)
        return launched

    def _pass(
        self, draft_step: int, plan: Plan, tokens: Sequence[int] | None = None, samples: bool = True
    ) -> None:
        """Later proposals write the round's spare slots, and leave the state that is followed."""
        own = {seq: (seq.state_in, seq.state_out) for seq, *_ in plan.chunks if draft_step}
        for seq in own:
            seq.state_in, seq.state_out = [seq.state_in, *seq.state_chain][draft_step - 1 :][:2]
        super()._pass(draft_step, plan, tokens, samples)
        for seq, slots in own.items():
            seq.state_in, seq.state_out = slots


def _normed(model: CausalLM, h: Stream) -> Stream:
    return h if model.norm is None else model.norm(h)


def proposer_for(scheduler: Scheduler, runner: Runner, depth: int, draft: LoadedDraft) -> Proposer:
    kind: type[ModelProposer] = DraftModelProposer
    if isinstance(draft.module, DraftLM):
        kind = StatefulProposer if layers_of(draft.module, StateLayer) else EagleProposer
    return kind(scheduler, runner, depth, draft)
