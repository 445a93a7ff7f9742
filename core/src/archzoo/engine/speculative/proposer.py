"""What the speculative loop asks of a draft."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from archzoo.engine.runner.runner import Launched, Runner
from archzoo.engine.scheduler import Plan, Scheduler
from archzoo.engine.sequence import SequenceState
from archzoo.kernels.batch import MAX_SEQUENCES

Depths = Mapping[SequenceState, int]
"""How many tokens to propose, for each sequence that gets any."""


class Proposer(ABC):
    """Leaves its proposals in `Sampler.sampled`, where the target and the sampler read them.

    Under TP every rank proposes the same.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner, depth: int) -> None:
        self.scheduler, self.runner, self.depth = scheduler, runner, depth

    def offers(self, sequences: Sequence[SequenceState]) -> Depths:
        """The most tokens that it would propose. A sequence's newest token may still be unread."""
        return dict.fromkeys(sequences, self.depth)

    def proven_offers(self, sequences: Sequence[SequenceState]) -> Depths:
        """Those offers whose like it knows to have been right, though none was verified."""
        return {}

    def pass_time(self, rows: int) -> float:
        """The cost of one more proposal for this many sequences, in the unit of `StepTime`."""
        return 0.0

    def launch_plain(self, plan: Plan, before_round: bool) -> Launched:
        """Queue a step without proposals. Unless `before_round`, the next will have none either."""
        return self.runner.launch(plan)

    @abstractmethod
    def propose(self, plan: Plan, depths: Depths) -> None:
        """List each sequence's proposals in its `unread`. Every earlier step has been read."""

    def follow(self, plan: Plan) -> None:  # noqa: B027
        """Called once the target's pass over the proposals is queued."""

    def resume(self, seq: SequenceState, row: int, all_accepted: bool) -> None:  # noqa: B027
        """Note the row of that pass that gave a sequence's newest token."""

    def reset(self) -> None:  # noqa: B027
        """Forget all steps: the scheduler starts again."""


def sample_index(draft_step: int, row: int) -> int:
    """Where a draft leaves a row's token in `Sampler.sampled`. The target's come first."""
    return (1 + draft_step) * MAX_SEQUENCES + row
