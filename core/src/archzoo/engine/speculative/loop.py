"""Speculative decoding: a draft proposes some tokens, and one step of the target verifies them all.

The sampler's noise depends only on seed, position and token, so the target's token at a position
follows from the tokens before it. The target therefore just samples at every row, and its tokens
are kept for as long as the proposals before them were its own. The draft cannot change the output.
"""

from dataclasses import replace

from archzoo.engine.loop import Loop
from archzoo.engine.runner.runner import Launched
from archzoo.engine.runner.warmup import dummies, warm_up_plans
from archzoo.engine.scheduler import Chunk, Plan, Scheduler
from archzoo.engine.sequence import SequenceState
from archzoo.engine.speculative.proposers import Depths, Proposer, moved
from archzoo.kernels.batch import MAX_SEQUENCES


class Speculative(Loop):
    """Each round is read before the next is planned, since it decides the positions."""

    def __init__(self, scheduler: Scheduler, proposer: Proposer) -> None:
        super().__init__(scheduler, proposer.runner)
        self.proposer = proposer

    def advance(self) -> None:
        if any(plan := self._run_partial(self.scheduler.plan())):
            self._accept(self._launch(plan, self._depths(plan)))

    def reset(self) -> None:
        self.proposer.reset()

    def warm_up(self, max_length: int) -> None:
        """Also the kernels that only a round with proposals needs, at every power of two."""
        for plan in warm_up_plans(self.runner, self.scheduler.max_batch_tokens, max_length):
            self._launch(plan, {}).wait()
        for count in (1 << power for power in range(MAX_SEQUENCES.bit_length() - 1)):
            for depth in {1, min(2, self.proposer.draft.depth, MAX_SEQUENCES // count - 1)}:
                sequences = dummies(self.runner, count, 2)
                for row, seq in enumerate(sequences):
                    self.proposer.resume(seq, row, all_accepted=True)
                plan = Plan([Chunk(seq, 1, 2, True) for seq in sequences], [])
                self._launch(plan, dict.fromkeys(sequences, depth)).wait()

    def _depths(self, plan: Plan) -> Depths:
        """The rows that a step has to spare are shared evenly. Prompts leave none."""
        able = [seq for seq, *_ in plan.decodes if seq.generates and not seq.needs_sync]
        if plan.prefills or not able:
            return {}
        scheduler, depths = self.scheduler, {}
        spare = min(MAX_SEQUENCES, scheduler.max_batch_tokens) - len(plan.decodes)
        share = min(self.proposer.draft.depth, spare // len(able))
        for seq in able:
            # No row may lie past the last that is needed, or past a change of RoPE regime.
            changes = [at for at in scheduler.hasher.recompute_past if at >= seq.rope_length]
            depth = min(share, min([seq.limit - 1, *changes]) - seq.length)
            if depth > 0 and scheduler.tables.reserve(seq, seq.length + depth):
                depths[seq] = depth
        return depths

    def _launch(self, plan: Plan, depths: Depths) -> Launched:
        """After each decoding row come the rows of the tokens proposed to follow it."""
        self.proposer.propose(plan, depths)
        rows = [moved(chunk, i) for chunk in plan.decodes for i in range(1 + len(chunk.seq.unread))]
        launched = self.runner.launch(verify := Plan(rows, plan.prefills))
        self.proposer.follow(verify)
        return launched

    def _accept(self, launched: Launched) -> None:
        """Give each sequence its rows' tokens, up to the first that the draft did not guess."""
        launched.wait()
        samples, chunks = launched.tokens.tolist(), list(launched.chunks)
        rounds: list[tuple[SequenceState, int, int, int]] = []
        row = 0
        while row < len(chunks):
            seq, _, end, last = chunks[row]
            # Where the draft's logits are not finite, the target is fed token 0.
            proposed = [max(samples[index], 0) for index in seq.unread]
            count = len(proposed)
            right = next((i for i in range(count) if proposed[i] != samples[row + i]), count)
            for wrong in range(row + right + 1, row + count + 1):
                chunks[wrong] = chunks[wrong]._replace(last=False)
            if last:
                self.proposer.resume(seq, row + right, all_accepted=0 < right == count)
            if count:
                rounds.append((seq, end, count, right))
            row += 1 + count
        self._collect(replace(launched, chunks=chunks))
        stats = self.scheduler.stats
        for seq, length, count, right in rounds:
            accepted = min(right, len(seq.tokens) - length)
            seq.computed = length + right
            seq.drafted += count
            seq.accepted += accepted
            stats.drafted_tokens += count
            stats.accepted_tokens += accepted
