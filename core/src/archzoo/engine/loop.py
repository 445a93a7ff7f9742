"""How steps follow each other: when one is planned, launched and read."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

import torch

from archzoo.engine.runner.runner import Launched, Runner
from archzoo.engine.runner.warmup import warm_up_plans
from archzoo.engine.scheduler import Plan, Scheduler
from archzoo.errors import ArchzooError
from archzoo.kernels.specs import NO_TOKEN


def not_finite(dtype: torch.dtype) -> ArchzooError:
    hint = "; float16 overflows easily, so try dtype='bfloat16'" if dtype == torch.float16 else ""
    return ArchzooError(f"the logits are not finite, or every token is banned{hint}")


class Loop(ABC):
    """`Overlapped`, `Pipelined` or `Speculative`."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler, self.runner = scheduler, runner

    @abstractmethod
    def advance(self) -> None:
        """Plan and launch a step, and give the sequences the tokens of the steps that are read."""

    def drain(self) -> None:  # noqa: B027
        """Read the steps in flight that other ranks have a part in."""

    def reset(self) -> None:  # noqa: B027
        """Forget the step that is unread: the scheduler starts again."""

    def warm_up(self, max_length: int) -> None:
        for plan in warm_up_plans(self.runner, self.scheduler.max_batch_tokens, max_length):
            self._launch(plan).wait()

    def _launch(self, plan: Plan) -> Launched:
        return self.runner.launch(plan)

    def _run_partial(self, plan: Plan) -> Plan:
        """Requests for only some of the blocks get a pass for each range. Returns the others.

        A hook on a sub-layer rounds its output for all rows, so determinism keeps those apart too.
        """
        if not any(chunk.seq.skips_prefix_cache for chunk in plan.chunks):
            return plan
        plans: dict[Hashable, Plan] = {}
        for kind, chunks in enumerate(plan):
            for chunk in chunks:
                request = chunk.seq.request
                blocks = request.blocks  # all empty ranges are equal, so they make no key
                key: Hashable = None if blocks is None else (blocks.start, blocks.stop)
                if self.runner.backend.deterministic and not chunk.seq.generates:
                    sites = frozenset(site for site in request.hooks if isinstance(site, tuple))
                    key = (key, sites) if sites else key
                plans.setdefault(key, Plan([], []))[kind].append(chunk)
        whole = plans.pop(None, Plan([], []))
        for part in plans.values():
            self.runner.run_partial(part)
            self.runner.coordinator.check()
            for seq, _, _, last in part.chunks:
                if last and not seq.done:
                    seq.finish("length")
        return whole

    def _mark_unread(self, launched: Launched) -> None:
        """The next step takes these sequences' tokens from the device."""
        for row, (seq, _, _, last) in enumerate(launched.chunks):
            if last and seq.generates:
                seq.unread = [row]

    def _collect(self, launched: Launched) -> None:
        """Wait for a step, and append its tokens."""
        launched.wait()
        self.runner.coordinator.check()  # a collective that was aborted has left garbage
        if launched.routing is not None:
            launched.routing.deliver(launched.chunks)
        tokens, generated = launched.tokens[: len(launched.chunks)].tolist(), 0
        logprobs = launched.logprobs.sampled.tolist() if launched.logprobs else []
        for row, (seq, _, _, last) in enumerate(launched.chunks):
            if not last or seq.done:
                continue
            seq.unread = []
            if not seq.generates:
                seq.finish("length")
            elif tokens[row] == NO_TOKEN:
                constraint = seq.request.constraint
                seq.fail((constraint and constraint.error) or not_finite(self.runner.dtype))
            else:
                if seq.wants_logprobs:
                    seq.logprobs.append(logprobs[row])
                    if launched.logprobs and (k := seq.request.sampling.top_logprobs):
                        seq.top_logprobs.append(launched.logprobs.best(row, k))
                seq.append(tokens[row])
                generated += 1
        self.scheduler.stats.generated_tokens += generated


class Overlapped(Loop):
    """Queues each step before it reads the last, so the host works while the GPU does.

    A sequence that meets an end token thus wastes a row of one step.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        super().__init__(scheduler, runner)
        self.overlap = runner.device.type == "cuda"
        self._unread: Launched | None = None

    def advance(self) -> None:
        self._step(self._run_partial(self.scheduler.plan()))

    def reset(self) -> None:
        self._unread = None

    def _step(self, plan: Plan) -> None:
        earlier = self._unread
        self._unread = launched = self._launch(plan) if any(plan) else None
        if earlier is not None:
            self._collect(earlier)
        if launched is None:
            return
        if self.overlap and not any(chunk.seq.needs_sync for chunk in launched.chunks):
            self._mark_unread(launched)
        else:
            self._read()

    def _read(self) -> None:
        launched, self._unread = self._unread, None
        if launched is not None:
            self._collect(launched)
