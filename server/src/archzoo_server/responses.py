"""/v1/responses, without stored state: the request, and its input as a conversation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from archzoo_server.fields import (
    Conversing,
    Count,
    Effort,
    Fields,
    JsonSchema,
    PlainFormat,
    structure,
)
from archzoo_server.response_output import ResponseWriter
from archzoo_server.served import Served
from archzoo_server.settings import MAX_MESSAGES
from archzoo_server.wire import ApiError, Events, Json

_INSTRUCTING = "system", "developer"


class _SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class _Text(Fields):
    format: Annotated[PlainFormat | _SchemaFormat, Field(discriminator="type")] = PlainFormat(
        type="text"
    )
    verbosity: Literal["medium"] = "medium"


class _Reasoning(Fields):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None
    """The thinking is given whole, so "auto" means no summary."""


class ResponsesRequest(Conversing):
    input: str | Annotated[list[Json], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(max_length=1)] | None = (
        None
    )
    """Clients ask for it so that they can send the thinking back, which they can as it is."""
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0

    def sampling(self) -> Json:
        form = self.text.format
        held = structure(form if isinstance(form, PlainFormat) else form.definition)
        return super().sampling() | held | {"max_new_tokens": self.max_output_tokens}


async def handle(served: Served, body: Json) -> Json | Events:
    request, model = ResponsesRequest.parse(body), served.model
    served.check_name(request.model)
    messages = _conversation(request)
    options = served.chat_options(request, messages, request.reasoning.effort)
    writer = ResponseWriter(served, _restated(request, options), request.parallel_tool_calls)
    if request.stream:
        return writer.stream(model.astream(messages, **options))
    [completion] = await model.achat(messages, **options)
    return await writer.whole(completion)


def _restated(request: ResponsesRequest, options: Json) -> Json:
    """The settings that a response repeats."""
    same = {
        *("model", "instructions", "max_output_tokens", "reasoning", "text", "tool_choice"),
        *("parallel_tool_calls", "store", "background", "truncation", "top_logprobs"),
        *("metadata", "prompt_cache_key", "safety_identifier", "user"),
    }
    unset = dict.fromkeys(["description", "parameters", "strict"])
    defaults = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
    return {
        **request.model_dump(include=same, by_alias=True),
        **{name: options.get(name, default) for name, default in defaults.items()},
        "tools": [unset | tool for tool in request.tools],
        "previous_response_id": None,
        "max_tool_calls": None,
        "service_tier": "default",
    }


def _conversation(request: ResponsesRequest) -> list[Json]:
    given = request.input
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages: list[Json] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    names: dict[str, Any] = {}
    for index, item in enumerate(items):
        match {"type": "message"} | item:
            case {
                "type": "message",
                "role": "system" | "developer" | "user" as role,
                "content": said,
            }:
                if len(messages) == 1 and {role, messages[0]["role"]} <= {*_INSTRUCTING}:
                    # Many templates take only one system message.
                    messages[0]["content"] = _parts(messages[0]["content"]) + _parts(said)
                else:
                    messages.append({"role": role, "content": said})
            case {"type": "message", "role": "assistant", "content": said}:
                _turn(messages, "content")["content"] = said
            case {"type": "reasoning"} if not item.get("encrypted_content"):
                thought = _thought(item.get("content") or item.get("summary") or [], index)
                turn = _turn(messages, "reasoning", "content", "tool_calls")
                turn["reasoning"] = turn["reasoning_content"] = thought
            case {"type": "function_call", "call_id": str(id_), "name": name, "arguments": values}:
                names[id_], function = name, {"name": name, "arguments": values}
                call = {"id": id_, "type": "function", "function": function}
                _turn(messages).setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(id_), "output": said} if (
                id_ in names
            ):
                messages.append(
                    {"role": "tool", "tool_call_id": id_, "name": names[id_], "content": said}
                )
            case _:
                raise _bad_item(index)
    return messages


def _turn(messages: list[Json], *without: str) -> Json:
    """Thinking, text and calls are separate items, but one message of the assistant's."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & without:
        messages.append({"role": "assistant"})
    return messages[-1]


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _thought(parts: Any, index: int) -> str:
    texts = [part.get("text") if isinstance(part, dict) else None for part in _parts(parts)]
    if not all(isinstance(text, str) for text in texts):
        raise _bad_item(index)
    return "".join(map(str, texts))


def _bad_item(index: int) -> ApiError:
    message = (
        f"input.{index} must be a message with a role and content, reasoning in plain text, a "
        "function_call, or the function_call_output of an earlier one"
    )
    return ApiError(400, message, f"input.{index}")
