"""The fields that several kinds of request share. Ranges that archzoo checks are left to it."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from archzoo_server.settings import (
    MAX_BIASES,
    MAX_LOGPROBS,
    MAX_N,
    MAX_SCHEMA_BYTES,
    MAX_SEQUENCES,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
    MAX_TOOLS,
)
from archzoo_server.wire import ApiError, Json, dumps


def _prompts(given: Any) -> list[Any]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and {*map(type, value)} <= {int}

    prompts = [given] if isinstance(given, str) or is_ids(given) else given
    if not isinstance(prompts, list) or not all(isinstance(p, str) or is_ids(p) for p in prompts):
        raise ValueError("it takes a string, a list of token ids, or a list of either")
    return prompts


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _by_token(biases: dict[str, float]) -> dict[int, float]:
    if not all(key.isdecimal() for key in biases):
        raise ValueError("its keys must be token ids")
    return {int(key): bias for key, bias in biases.items()}


def _small(schema: Any) -> Any:
    if len(dumps(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is larger than {MAX_SCHEMA_BYTES >> 10} KiB")
    return schema


_SMALL = AfterValidator(_small)
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
Prompts = Annotated[list[Any], Field(max_length=MAX_SEQUENCES), BeforeValidator(_prompts)]
Count = Annotated[int, Field(ge=0)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
_Biases = Annotated[dict[str, float], Field(max_length=MAX_BIASES), AfterValidator(_by_token)]


class Fields(BaseModel):
    """A JSON object in which null means unset, and any unknown field is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {key: value for key, value in given.items() if value is not None}
        return given


class Body(Fields):
    model: str
    user: str | None = None
    """This asks for nothing, and is not kept."""

    @classmethod
    def parse(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:200] or None
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
        reason = first["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{param}: {reason}" if param else reason, param, "invalid_value")


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generating(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = []
    logit_bias: _Biases = {}
    # These are not OpenAI's, and have vLLM's names.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_BIASES)] = []
    skip_special_tokens: bool | None = None

    def sampling(self) -> Json:
        """The options of `archzoo.Sampling` that the request has set."""
        options = {name: getattr(self, name) for name in _SAME_NAMES}
        options["top_k"] = 0 if self.top_k == -1 else self.top_k
        options["min_new_tokens"] = self.min_tokens
        return {name: value for name, value in options.items() if value is not None}


_SAME_NAMES = [
    *("temperature", "top_p", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    "skip_special_tokens",
]


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class JsonSchema(Fields):
    definition: Annotated[Json, Field(alias="schema"), _SMALL]
    name: str = "response"
    description: str | None = None
    strict: bool = True
    """The schema holds either way."""


class _SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class _StructuredOutputs(Fields):
    """As vLLM takes them."""

    json_schema: Annotated[Json | None, Field(alias="json"), _SMALL] = None
    regex: Annotated[str | None, _SMALL] = None
    choices: Annotated[list[str] | None, Field(alias="choice"), _SMALL] = None
    grammar: Annotated[str | None, _SMALL] = None


def structure(form: PlainFormat | Json) -> Json:
    """The sampling option for a format or a schema."""
    if isinstance(form, PlainFormat):
        return {} if form.type == "text" else {"json_schema": {"type": "object"}}
    return {"json_schema": form}


class WithChoices(Generating):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    return_token_ids: bool = False
    response_format: Annotated[PlainFormat | _SchemaFormat, Field(discriminator="type")] = (
        PlainFormat(type="text")
    )
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    def sampling(self) -> Json:
        form, other = self.response_format, self.structured_outputs.model_dump(exclude_none=True)
        held = structure(form if isinstance(form, PlainFormat) else form.json_schema.definition)
        if held and other:
            raise ApiError(400, "give response_format or structured_outputs, not both")
        return super().sampling() | held | other | {"n": self.n}


class Conversing(Generating):
    """What chat and the Responses API share."""

    chat_template_kwargs: Annotated[dict[str, bool | int | str], Field(max_length=16)] = {}
    tools: Annotated[list[Json], Field(max_length=MAX_TOOLS), _SMALL] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    """If false, only the first call is given."""
    store: Literal[False] = False
    # These change no answer.
    metadata: Annotated[dict[str, str], Field(max_length=16)] = {}
    service_tier: Literal["auto", "default"] = "auto"
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
