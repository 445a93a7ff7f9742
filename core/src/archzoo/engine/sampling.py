"""How one request chooses its tokens and when it stops."""

import json
from collections.abc import Callable, Mapping, Sequence, Set
from numbers import Real
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    field_validator,
    model_validator,
)
from torch import Tensor

from archzoo.errors import BadRequest, describe

Processor = Callable[[Tensor, Tensor], Tensor]
MAX_SAMPLES = 100_000
STRUCTURES = ("json_schema", "regex", "choices", "grammar")
_MAX_BIAS = 1e30
"""Far enough below the largest fp32 number that a biased logit stays finite."""


class Sampling(BaseModel):
    """The options of `generate`. They act in this order: bias, penalties, the logits processor,
    temperature, top-k, top-p, min-p. None leaves an option at its default.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: NonNegativeInt = 64
    """Left unset, an answer to a conversation or structured output may take the whole context."""
    min_new_tokens: NonNegativeInt = 0
    """End tokens and `stop_token_ids` are banned until there are this many."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    n: int = Field(default=1, gt=0, le=MAX_SAMPLES)
    """Samples for each prompt."""
    top_k: NonNegativeInt = 0
    """0 keeps every token."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: PositiveFloat = 1.0
    """Divides the positive logits, and multiplies the negative, of tokens in the text so far."""
    presence_penalty: float = 0.0
    """Taken off the logit of every token already generated."""
    frequency_penalty: float = 0.0
    """Taken off a token's logit for each time that it was generated."""
    seed: int | None = None
    """Each prompt, and each repeat of one, derives its own from it. By default torch draws one."""
    stop: str | Sequence[str] = ()
    """The text ends before the first of these strings."""
    stop_token_ids: Sequence[NonNegativeInt] = ()
    ignore_eos: bool = False
    """Go on past the checkpoint's end tokens; `stop` and `stop_token_ids` still count."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text. A stop string can hold one either way."""
    logit_bias: Mapping[NonNegativeInt, Any] = Field(default_factory=dict)
    """Added to these tokens' logits; -inf bans a token."""
    logits_processor: Processor | Sequence[Processor] = ()
    """As in transformers: (token ids [1, length], logits [1, vocab]) to new logits."""
    logprobs: bool = False
    """Report each new token's log-probability."""
    top_logprobs: NonNegativeInt = 0
    """Report that, and this many of the likeliest tokens at each step with theirs."""
    logprobs_mode: Literal["raw", "processed"] = "raw"
    """Under the model itself, or under the distribution that was sampled, after every option."""
    routed_experts: bool = False
    """Report the experts that each token chose, those of the prompt included."""
    adapter: str | None = None
    """A name from `add_adapter`."""
    json_schema: Any = None
    """The output is JSON that fits this schema: a dict, its JSON text or a pydantic class."""
    regex: str | None = None
    """The whole output matches it."""
    choices: Sequence[str] | None = Field(default=None, min_length=1)
    """The output is one of these."""
    grammar: str | None = None
    """The output follows this Lark grammar. A request has at most one of these last four."""

    def __init__(self, **options: Any) -> None:
        if unknown := sorted(options.keys() - type(self).model_fields.keys()):
            known = ", ".join(type(self).model_fields)
            raise BadRequest(f"unknown sampling option {', '.join(unknown)}; known: {known}")
        if type(count := options.get("logprobs")) is int:  # as other engines spell it
            options |= {"logprobs": True, "top_logprobs": options.get("top_logprobs") or count}
        try:
            super().__init__(**{k: v for k, v in options.items() if v is not None})
        except ValidationError as error:
            raise BadRequest(f"sampling: {describe(error)}") from None

    @field_validator(
        *("max_new_tokens", "min_new_tokens", "n", "top_k", "temperature", "seed", "top_logprobs"),
        mode="before",
    )
    @classmethod
    def _no_flags(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("it takes a number")
        return value

    @model_validator(mode="after")
    def _min_below_max(self) -> Self:
        if "max_new_tokens" in self.model_fields_set and self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is more than max_new_tokens")
        return self

    @model_validator(mode="after")
    def _one_structure(self) -> Self:
        if len(given := [name for name in STRUCTURES if getattr(self, name) is not None]) > 1:
            raise ValueError(f"pass only one of {' and '.join(given)}")
        return self

    @field_validator("json_schema")
    @classmethod
    def _schema(cls, given: Any) -> dict[str, Any]:
        """A copy, in plain JSON values."""
        try:
            if isinstance(given, type) and issubclass(given, BaseModel):
                given = given.model_json_schema()
            given = json.loads(given) if isinstance(given, str) else given
            if isinstance(given, Mapping):
                return dict(json.loads(json.dumps(dict(given), allow_nan=False)))
        except (TypeError, RuntimeError) as error:
            raise ValueError(str(error)) from None
        raise ValueError("it takes a JSON schema as a dict, or a pydantic class")

    @field_validator("stop_token_ids", mode="before")
    @classmethod
    def _any_collection(cls, ids: object) -> object:
        return tuple(ids) if isinstance(ids, Set) else ids

    @field_validator("stop")
    @classmethod
    def _stop_strings(cls, stop: str | Sequence[str]) -> tuple[str, ...]:
        strings = (stop,) if isinstance(stop, str) else tuple(stop)
        if "" in strings:
            raise ValueError("a stop string cannot be empty")
        return strings

    @field_validator("logit_bias")
    @classmethod
    def _biases(cls, biases: Mapping[int, Any]) -> dict[int, float]:
        if not all(isinstance(bias, Real) and bias <= _MAX_BIAS for bias in biases.values()):
            raise ValueError(f"each bias must be a number from -inf to {_MAX_BIAS:g}")
        return {t: float("-inf" if bias < -_MAX_BIAS else bias) for t, bias in biases.items()}

    def _processors(self) -> Sequence[Processor]:
        given = self.logits_processor
        return given if isinstance(given, Sequence) else (given,)

    def _structure(self) -> str | None:
        """The name of the option that constrains the output, if one does."""
        return next((name for name in STRUCTURES if getattr(self, name) is not None), None)

    def _penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def _fingerprint(self) -> str:
        """The options as text. Of the logits processors, only their number can count."""
        return repr([self.model_dump(exclude={"logits_processor"}), len(self._processors())])

    def _truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)
