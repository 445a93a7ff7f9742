"""When a round is worth running.

Costs follow from the models' sizes and never from a clock, so every rank and every run decides
alike.
"""

from collections import Counter

from torch import nn

from archzoo.layers.linear import Linear
from archzoo.layers.moe import Experts

_ROWS_PER_READ = {"cpu": 3, "cuda": 200}
"""About how many rows a weight multiplies in the time that it takes to read it."""
_ROUND = 0.15
"""The steps that any round loses, since it does not overlap its neighbours."""
_MAX_PROPOSAL = 0.7
"""The most that a proposal is taken to cost, in tokens. The estimate is too rough to hold back a
draft that is nearly always right."""
_EARNED = 0.015
"""By each plain step. It is the share of the time that goes to trying a draft that fails."""
_MAX_CREDIT = 4.0


class StepTime:
    """The time of a pass through some modules, in units of reading one weight."""

    def __init__(self, device_type: str, *modules: nn.Module) -> None:
        self._rows_per_read = _ROWS_PER_READ[device_type]
        layers = [layer for module in modules for layer in module.modules()]
        shares = {
            linear: layer.router.top_k / layer.count
            for layer in layers
            if isinstance(layer, Experts) and layer.router is not None
            for linear in (layer.gate_up, layer.down)
        }
        self._weights = Counter[float]()
        """By the share of them that a row uses."""
        for layer in layers:
            if isinstance(layer, Linear):
                size = (layer.stack or 1) * layer.inputs * layer.outputs
                self._weights[shares.get(layer, 1.0)] += size

    def __call__(self, rows: int) -> float:
        return sum(
            count * (1 - (1 - share) ** rows + share * rows / self._rows_per_read)
            for share, count in self._weights.items()
        )


class Backoff:
    """Keeps the balance of what rounds have saved and cost, in plain steps.

    Rounds run while it is not negative. Plain steps slowly restore it, so that a draft which has
    failed is tried again now and then.
    """

    def __init__(self, step_time: StepTime) -> None:
        self._step_time, self._credit = step_time, _MAX_CREDIT
        self.enabled = True

    @property
    def holds_back(self) -> bool:
        return self.enabled and self._credit < 0

    def saving(self, sequences: int, proposed: int, accepted: int, draft_time: float = 0) -> float:
        """What a round saves over plain steps for the same tokens; negative for a loss."""
        plain = self._step_time(sequences)
        extra = (self._step_time(sequences + proposed) + draft_time) / plain - 1
        return accepted / sequences - min(extra, _MAX_PROPOSAL * proposed / sequences) - _ROUND

    def add_round(self, saving: float) -> None:
        self._credit = min(self._credit + saving, _MAX_CREDIT)

    def add_plain_step(self, only_prompts: bool) -> None:
        """Requests that start alone get a try, whatever became of those before them."""
        if self._credit < 0:
            self._credit = 0.0 if only_prompts else self._credit + _EARNED
