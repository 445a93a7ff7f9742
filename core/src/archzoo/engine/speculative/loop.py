"""Speculative decoding: a draft proposes some tokens, and one step of the target verifies them all.

The sampler's noise depends only on seed, position and token, so the target's token at a position
follows from the tokens before it. The target therefore just samples at every row, and its tokens
are kept for as long as the proposals before them were its own. The draft cannot change the output.
"""

from dataclasses import replace

from archzoo.engine.loop import Overlapped
from archzoo.engine.runner.runner import Launched
from archzoo.engine.runner.warmup import dummies
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.engine.sequence import SequenceState
from archzoo.engine.speculative.backoff import Backoff, StepTime
from archzoo.engine.speculative.proposer import Depths, Proposer
from archzoo.kernels.batch import MAX_SEQUENCES


class Speculative(Overlapped):
    """A step with proposals is a round. Any other is plain, and overlaps as it would with no draft.

    A round needs the step before it read, and is read at once, since it decides the positions.
    """

    def __init__(self, proposer: Proposer) -> None:
        super().__init__(proposer.scheduler, proposer.runner)
        self.proposer = proposer
        self.backoff = Backoff(StepTime(self.runner.device.type, self.runner.model))

    def reset(self) -> None:
        super().reset()
        self.proposer.reset()

    def warm_up(self, max_length: int) -> None:
        """Also the kernels that only a round needs, at every power of two."""
        super().warm_up(max_length)
        for count in (1 << power for power in range(MAX_SEQUENCES.bit_length() - 1)):
            for depth in {1, min(2, self.proposer.depth, MAX_SEQUENCES // count - 1)}:
                sequences = dummies(self.runner, count, 2)
                plan = Plan([Chunk(seq, 1, 2, True) for seq in sequences], [])
                self._launch(plan).wait()
                for seq in sequences:
                    seq.state_chain = [0] * depth if self.scheduler.states else []
                self._launch_round(plan, dict.fromkeys(sequences, depth)).wait()
        self.reset()

    def _step(self, plan: Plan) -> None:
        offers = self._offers(plan)
        if waited := bool(offers) and self._unread is not None:
            self._read()
            # A sequence that has failed or was aborted may lack the token for its row.
            plan = Plan([chunk for chunk in plan.decodes if chunk.end == len(chunk.seq.tokens)], [])
            offers = self._offers(plan)
        if offers and (depths := self._reserve(offers)):
            self._accept(self._launch_round(plan, depths))
            return
        if waited:  # for nothing
            self.backoff.add_round(self.backoff.saving(1, 0, 0))
        if any(plan):
            self.backoff.add_plain_step(only_prompts=not plan.decodes)
        super()._step(plan)

    def _launch(self, plan: Plan) -> Launched:
        return self.proposer.launch_plain(plan, not self.backoff.holds_back)

    def _offers(self, plan: Plan) -> Depths:
        """The rows that a step has to spare are shared evenly. Prompts leave none."""
        scheduler, proposer, backoff = self.scheduler, self.proposer, self.backoff
        spare = min(MAX_SEQUENCES, scheduler.max_batch_tokens) - len(plan.decodes)
        if plan.prefills or spare < len(plan.decodes):
            return {}
        able = [s for s, *_ in plan.decodes if s.generates and not (s.needs_sync or s.done)]
        offers = proposer.proven_offers(able) if backoff.holds_back else proposer.offers(able)
        depths = {}
        for seq, offer in offers.items():
            # No row may lie past the last that is needed, or past a change of RoPE regime.
            changes = [at for at in scheduler.hasher.recompute_past if at >= seq.rope_length]
            depth = min(offer, spare // len(offers), min([seq.limit - 1, *changes]) - seq.length)
            if depth > 0:
                depths[seq] = depth
        if depths and backoff.holds_back:
            total = sum(depths.values())
            return depths if backoff.saving(len(plan.decodes), total, total) > 0 else {}
        return depths

    def _reserve(self, offers: Depths) -> Depths:
        """Those for which there are pages, and as deep as there are state slots."""
        tables, states = self.scheduler.tables, self.scheduler.states
        depths = {seq: n for seq, n in offers.items() if tables.reserve(seq, seq.length + n)}
        if states is not None and depths:
            share = max(states.pool.available // len(depths), 1)
            depths = {seq: states.chain(seq, min(n, share)) for seq, n in depths.items()}
        return {seq: depth for seq, depth in depths.items() if depth}

    def _launch_round(self, plan: Plan, depths: Depths) -> Launched:
        """After each decoding row come the rows of the tokens proposed to follow it."""
        self.proposer.propose(plan, depths)
        rows = [chunk.moved(i) for chunk in plan.decodes for i in range(1 + len(chunk.seq.unread))]
        launched = self.runner.launch(verify := Plan(rows, []))
        self.proposer.follow(verify)
        return launched

    def _accept(self, launched: Launched) -> None:
        """Give each sequence its rows' tokens, up to the first that the draft did not guess."""
        launched.wait()
        samples, chunks = launched.tokens.tolist(), list(launched.chunks)
        rounds: list[tuple[SequenceState, int, int, int]] = []
        row = 0
        while row < len(chunks):
            seq, _, end, _ = chunks[row]
            # Where the draft's logits are not finite, the target is fed token 0.
            proposed = [max(samples[index], 0) for index in seq.unread]
            count = len(proposed)
            right = next((i for i in range(count) if proposed[i] != samples[row + i]), count)
            for wrong in range(row + right + 1, row + count + 1):
                chunks[wrong] = chunks[wrong]._replace(last=False)
            self.proposer.resume(seq, row + right, all_accepted=0 < right == count)
            rounds.append((seq, end, count, right))
            row += 1 + count
        self._collect(replace(launched, chunks=chunks))
        stats, states = self.scheduler.stats, self.scheduler.states
        if states is not None:
            states.end_step()
        for seq, length, count, right in rounds:
            accepted = min(right, max(len(seq.tokens) - length, 0))
            if states is not None:
                states.keep(seq, accepted)
            seq.computed = length + accepted
            seq.drafted += count
            seq.accepted += accepted
            stats.drafted_tokens += count
            stats.accepted_tokens += accepted
        _, _, counts, rights = zip(*rounds, strict=True)
        drafting = max(counts) * self.proposer.pass_time(len(rounds))
        self.backoff.add_round(self.backoff.saving(len(rounds), sum(counts), sum(rights), drafting))
