"""/v1/chat/completions."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from archzoo import Completion, Delta, ToolCall
from archzoo_server import choices
from archzoo_server.fields import Conversing, Count, Effort, TopLogprobs, WithChoices
from archzoo_server.logprobs import chat_logprobs
from archzoo_server.served import Served
from archzoo_server.settings import MAX_MESSAGES
from archzoo_server.wire import Events, Json, call_arguments, new_call_id

_ROLES = "system", "developer", "user", "assistant", "tool"


def _message(given: Json) -> Json:
    """archzoo checks the rest. Thinking gets both of its names, as templates differ too."""
    if given.get("role") not in _ROLES:
        raise ValueError(f"role must be one of {', '.join(_ROLES)}")
    if not (reasoning := given.get("reasoning") or given.get("reasoning_content")):
        return given
    if not isinstance(reasoning, str):
        raise ValueError("reasoning must be a string")
    return given | {"reasoning": reasoning, "reasoning_content": reasoning}


class ChatRequest(WithChoices, Conversing):
    messages: Annotated[
        list[Annotated[Json, AfterValidator(_message)]],
        Field(min_length=1, max_length=MAX_MESSAGES),
    ]
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: Effort | None = None
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_completion_tokens, self.max_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give only one")
        return self

    def sampling(self) -> Json:
        limit = self.max_completion_tokens if self.max_tokens is None else self.max_tokens
        logprobs = {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        return super().sampling() | logprobs | {"max_new_tokens": limit}


async def handle(served: Served, body: Json) -> Json | Events:
    request = ChatRequest.parse(body)
    served.check_name(request.model)
    options = served.chat_options(request, request.messages, request.reasoning_effort)
    writer = _Writer(served, request)
    if request.stream:
        fields = choices.head(request, "chatcmpl-", "chat.completion.chunk")
        deltas = served.model.astream(request.messages, **options)
        return choices.stream(request, fields, deltas, writer.chunks)
    results = list(enumerate(await served.model.achat(request.messages, **options)))
    return choices.head(request, "chatcmpl-", "chat.completion") | {
        "choices": [writer.choice(index, result) for index, result in results],
        "usage": choices.usage(results, request.n),
    }


class _Writer:
    def __init__(self, served: Served, request: ChatRequest) -> None:
        self._vocabulary, self._request = served.vocabulary, request
        self._calls: dict[int, int] = {}
        """For each choice that has begun, how many tool calls it has given."""

    def choice(self, index: int, result: Completion) -> Json:
        calls = [_call(call) for call in self._allowed(result.tool_calls, 0)]
        content = result.content or (None if calls else "")
        message: Json = {
            "role": "assistant",
            "content": content,
            "refusal": None,
            "annotations": [],
        }
        message |= _thinking(result.reasoning) | ({"tool_calls": calls} if calls else {})
        fields = {"index": index, "message": message, "finish_reason": _finish_reason(result)}
        return fields | self._tokens(result)

    def chunks(self, delta: Delta) -> list[Json]:
        """As OpenAI's: the role alone, then text and calls, then the finish reason alone."""
        chunks, index, request = [], delta.index, self._request
        if index not in self._calls:
            self._calls[index] = 0
            chunks.append(_chunk(index, {"role": "assistant", "content": ""}))
        gained = _thinking(delta.reasoning)
        if delta.content:
            gained["content"] = delta.content
        if delta.tool_calls and (calls := self._allowed(delta.tool_calls, self._calls[index])):
            numbered = enumerate(calls, self._calls[index])
            gained["tool_calls"] = [{"index": number} | _call(call) for number, call in numbered]
            self._calls[index] += len(calls)
        if gained or request.logprobs or request.return_token_ids:
            chunks.append(_chunk(index, gained) | self._tokens(delta))
        if delta.completion is not None:
            chunks.append(_chunk(index, {}, _finish_reason(delta.completion)))
        return chunks

    def _allowed(self, calls: list[ToolCall], earlier: int) -> list[ToolCall]:
        return calls if self._request.parallel_tool_calls else calls[: 1 - earlier]

    def _tokens(self, result: Completion | Delta) -> Json:
        logprobs = None
        if self._request.logprobs:
            logprobs = {"content": chat_logprobs(self._vocabulary, result), "refusal": None}
        return {"logprobs": logprobs, **choices.token_ids(self._request, result)}


def _chunk(index: int, delta: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}


def _thinking(text: str | None) -> Json:
    """Clients read one name or the other."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call_arguments(call)}
    return {"id": new_call_id(), "type": "function", "function": function}


def _finish_reason(result: Completion) -> str:
    is_calling = result.tool_calls and result.finish_reason == "stop"
    return "tool_calls" if is_calling else result.finish_reason
