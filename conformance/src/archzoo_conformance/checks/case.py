"""A config with a batch: what Hypothesis draws, and `--replay` takes."""

from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from archzoo_conformance.checks import variants
from archzoo_conformance.comparison import Target, outcome
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_Count = Annotated[int, Field(ge=0, le=256)]


class Case(BaseModel):
    """All that `--replay` needs, beside the seed."""

    model_config = ConfigDict(extra="forbid")

    config: dict[str, Any]
    batch: Annotated[list[tuple[Annotated[_Count, Field(ge=1)], _Count]], Field(min_length=1)]
    """Each request's prompt length, and how many tokens it decodes."""
    max_batch_tokens: PositiveInt | None = None

    def scenario(self, tiny: TinyCheckpoint) -> Scenario:
        batch = []
        for index, (prompt, decoded) in enumerate(self.batch):
            ids = tiny.tokens(("drawn", index), tiny.room(prompt + decoded))
            batch.append(Tokens(ids, min(prompt, len(ids))))
        return Scenario([[Tokens(t.ids) for t in batch], batch], self.max_batch_tokens)

    def run(self, base: TinyCheckpoint, target: Target, trace: bool | None = None) -> Result:
        options: dict[str, Any] = {"target": target, "make_scenario": self.scenario, "trace": trace}
        return outcome(partial(variants.compare, base, self.config, **options))
