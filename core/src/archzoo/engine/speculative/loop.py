"""Speculative decoding: a draft proposes some tokens, and one step of the target checks them all.

The sampler's noise depends only on seed, position and token, so the target's token at a position
follows from the tokens before it. The target therefore just samples at every row, and its tokens
are kept for as long as the proposals before them were its own. The draft cannot change the output.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from archzoo.engine.engine import Engine
from archzoo.engine.parallel.tensor import RankedEngine, RankedRunner
from archzoo.engine.request import Request
from archzoo.engine.runner.inputs import InputBuffers
from archzoo.engine.runner.runner import Launched
from archzoo.engine.runner.warmup import dummy
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.engine.speculative.proposers import (
    Depths,
    Drafter,
    LoadedDraft,
    ModelDrafter,
    StateDrafter,
)
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.draft_lm import DraftLM


class SpeculativeEngine(Engine):
    """Each round is read before the next is planned, since it decides the positions."""

    runner: Drafter

    def __init__(
        self, model: CausalLM, backend: Backend, *, draft: LoadedDraft, **options: Any
    ) -> None:
        self._draft = draft
        super().__init__(model, backend, beside=draft.module, **options)
        del self._draft  # the runner alone holds weights, so that closing frees them
        # A page's last slot has the draft's key only once the token after it is known.
        self.scheduler.lookahead = 1
        if self._stream is not None and backend.runs_kernels:
            with self._on_device():
                self._warm_up_verify()

    def _new_runner(
        self,
        model: CausalLM,
        backend: Backend,
        caches: Mapping[nn.Module, Any],
        buffers: InputBuffers,
    ) -> Drafter:
        kind = StateDrafter if isinstance(self._draft.module, DraftLM) else ModelDrafter
        return kind(model, backend, caches, buffers, self._draft)

    def _step(self) -> None:
        plan = self.scheduler.plan()
        if plan.decodes or plan.prefills:
            self._settle(self.runner.launch(plan, depths=self._depths(plan)))

    def _depths(self, plan: Plan) -> Depths:
        """The rows that a step has to spare are shared evenly. Prompts leave none."""
        able = [c.request for c in plan.decodes if c.request.generates and not c.request.needs_sync]
        if plan.prefills or not able:
            return {}
        scheduler, depths = self.scheduler, {}
        spare = min(MAX_SEQUENCES, scheduler.max_batch_tokens) - len(plan.decodes)
        share = min(self.runner.draft.depth, spare // len(able))
        for request in able:
            # No row may lie past the last that is needed, or past a change of rotary regime.
            changes = [at for at in scheduler._recompute_past if at >= request.rotary_length]
            depth = min(share, min([request.limit - 1, *changes]) - request.length)
            if depth > 0 and scheduler.reserve(request, request.length + depth):
                depths[request] = depth
        return depths

    def _settle(self, launched: Launched) -> None:
        """Give each request its rows' tokens, up to the first that the draft did not guess."""
        launched.wait()
        samples, chunks = launched.tokens.tolist(), list(launched.chunks)
        runs: list[tuple[Request, int, int, int]] = []
        row = 0
        while row < len(chunks):
            request, _, end, last = chunks[row]
            # Where the draft's logits are not finite, the target is fed token 0.
            proposed = [max(samples[at], 0) for at in self.runner.proposals.get(request, ())]
            count = len(proposed)
            right = next((i for i in range(count) if proposed[i] != samples[row + i]), count)
            for wrong in range(row + right + 1, row + count + 1):
                chunks[wrong] = chunks[wrong]._replace(last=False)
            if last:
                self.runner.resume(request, row + right, 0 < right == count)
            if count:
                runs.append((request, end, count, right))
            row += 1 + count
        self._collect(replace(launched, chunks=chunks))
        for request, length, count, right in runs:
            request.computed = length + right
            request.drafted += count
            request.accepted += min(right, len(request.tokens) - length)

    def _warm_up_verify(self) -> None:
        """The kernels that only a round with proposals needs, at every power of two."""
        runner = self.runner
        for count in (1 << power for power in range(MAX_SEQUENCES.bit_length() - 1)):
            for depth in {1, min(2, runner.draft.depth, MAX_SEQUENCES // count - 1)}:
                requests = [dummy(runner, 2) for _ in range(count)]
                for row, request in enumerate(requests):
                    runner.resume(request, row, to_the_end=True)
                plan = Plan([Chunk(request, 1, 2, True) for request in requests], [])
                runner.launch(plan, False, dict.fromkeys(requests, depth)).wait()


class _RankedModelDrafter(RankedRunner, ModelDrafter):
    pass


class _RankedStateDrafter(RankedRunner, StateDrafter):
    pass


class RankedSpeculativeEngine(RankedEngine, SpeculativeEngine):
    """Every tensor rank runs the whole draft on the same values, and so proposes the same."""

    def _new_runner(
        self,
        model: CausalLM,
        backend: Backend,
        caches: Mapping[nn.Module, Any],
        buffers: InputBuffers,
    ) -> Drafter:
        reads = isinstance(self._draft.module, DraftLM)
        kind = _RankedStateDrafter if reads else _RankedModelDrafter
        return kind(self.ranks, model, backend, caches, buffers, self._draft)
