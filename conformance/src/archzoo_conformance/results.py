"""What a check finds. `Report` is the schema of `--json`."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, computed_field

Status = Literal["passed", "failed", "skipped"]
Proof = Literal["followed", "refused", "failed"]
Part = Literal["embedding", "norm", "attention", "mlp", "residual", "head", "unknown"]


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="null")


class Measures(_Record):
    """Logits against the fp32 reference's, over all positions."""

    max_error: float
    median_relative_error: float
    """The median over tokens of the relative L2 error."""
    kl: float
    """KL(reference ‖ ours) in nats, the mean over tokens."""
    top1: float
    """The share of tokens with the same most likely successor."""


class Verdict(_Record):
    """The figure that decides, and the most that it may be."""

    measure: str
    value: float
    bound: float
    reference_error: float | None = None
    """The same figure for the reference itself: in the tested dtype, or its rounding in fp32."""

    @property
    def holds(self) -> bool:
        return self.value <= self.bound

    @property
    def status(self) -> Status:
        return "passed" if self.holds else "failed"


class Divergence(_Record):
    block: int | None
    """None outside the blocks: the embedding, the final norm and the head."""
    part: Part
    module: str | None = None
    """The plugin's name for it."""
    hint: str | None = None

    def __str__(self) -> str:
        place = self.part if self.block is None else f"block {self.block}, {self.part}"
        place = "the final norm" if place == "norm" else place
        return place + (f" ({self.module})" if self.module else "")


class Curve(_Record):
    """Relative L2 error along positions or blocks: ours, and the reference's own if known."""

    ours: list[float]
    reference: list[float] | None = None
    start: int = 0


class Result(_Record):
    """One check of one config, on one backend in one dtype."""

    check: str = ""
    case: str = ""
    status: Status
    backend: str | None = None
    dtype: str | None = None
    reference: str | None = None
    reason: str | None = None
    """Why it was skipped, or why it failed if no figure says so."""
    notes: list[str] = []
    verdict: Verdict | None = None
    measures: Measures | None = None
    first_divergence: Divergence | None = None
    by_position: Curve | None = None
    by_block: Curve | None = None
    config: dict[str, Any] | None = None
    """The tiny config, on a failure."""
    replay: str | None = None
    """A command that runs a failed case again."""
    key: str | None = None
    """The config key that the case is about."""
    proof: Proof | None = None
    """What it shows of that key, if anything."""


class Keys(_Record):
    """What was proven of each key that the reference reads. A key is in one list only."""

    followed: list[str]
    """A change moved the reference's logits, and the plugin's with them."""
    refused: list[str]
    """The plugin refuses, by name, every such change that was tried."""
    failed: list[str]
    never_mattered: list[str]
    """No config was found in which it moves the logits, so nothing is proven of it."""


class Subject(_Record):
    """An architecture, or a checkpoint, with all its results."""

    name: str
    plugin: str
    results: list[Result] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Status:
        return overall(self.results)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def references(self) -> list[str]:
        return list(dict.fromkeys(r.reference for r in self.results if r.reference))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def keys(self) -> Keys | None:
        """None unless the check `keys` ran."""
        left = {result.key for result in self.results if result.key is not None}
        if not left:
            return None
        lists = {}
        for proof in "failed", "followed", "refused":
            lists[proof] = sorted(left & {r.key for r in self.results if r.proof == proof})
            left.difference_update(lists[proof])
        return Keys(**lists, never_mattered=sorted(left))


class Report(_Record):
    schema_version: Literal[1] = 1
    """Fields may be added within a version; none is removed or changes its meaning."""
    kind: Literal["checkpoint", "plugins"]
    versions: dict[str, str]
    settings: dict[str, Any]
    subjects: list[Subject]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Nothing failed, and something passed."""
        return overall(self.subjects) == "passed"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_divergence(self) -> Divergence | None:
        failed = (r for s in self.subjects for r in s.results if r.status == "failed")
        return next((r.first_divergence for r in failed if r.first_divergence), None)


def overall(items: Iterable[Result | Subject]) -> Status:
    found = {item.status for item in items}
    return "failed" if "failed" in found else "passed" if "passed" in found else "skipped"
