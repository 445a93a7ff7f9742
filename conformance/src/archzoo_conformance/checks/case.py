"""A config with a batch: what Hypothesis draws, and `--replay` takes."""

from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from archzoo_conformance.checks import variants
from archzoo_conformance.comparison import Target, outcome
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Drive, Tokens
from archzoo_conformance.tiny_checkpoint import Tiny

_Count = Annotated[int, Field(ge=0, le=256)]


class Case(BaseModel):
    """All that `--replay` needs, beside the seed."""

    model_config = ConfigDict(extra="forbid")

    config: dict[str, Any]
    batch: Annotated[list[tuple[Annotated[_Count, Field(ge=1)], _Count]], Field(min_length=1)]
    """Each request's prompt length, and how many tokens it decodes."""
    max_batch_tokens: PositiveInt | None = None

    def drive(self, tiny: Tiny) -> Drive:
        wave = []
        for index, (prompt, decoded) in enumerate(self.batch):
            ids = tiny.tokens(("drawn", index), tiny.room(prompt + decoded))
            wave.append(Tokens(ids, min(prompt, len(ids))))
        return Drive([[Tokens(t.ids) for t in wave], wave], self.max_batch_tokens)

    def run(self, base: Tiny, target: Target, trace: bool | None = None) -> Result:
        options: dict[str, Any] = {"target": target, "make_drive": self.drive, "trace": trace}
        return outcome(partial(variants.compare, base, self.config, **options))
