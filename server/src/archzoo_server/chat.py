"""/v1/chat/completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from archzoo import Completion, Delta
from archzoo_server import choices
from archzoo_server.fields import Conversing, Count, TopLogprobs, WithChoices
from archzoo_server.logprobs import chat_logprobs
from archzoo_server.served import Served
from archzoo_server.settings import MAX_MESSAGES
from archzoo_server.wire import Events, Json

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
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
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


def texts_of(messages: list[Json]) -> Iterator[Any]:
    for content in (message.get("content") for message in messages):
        for part in content if isinstance(content, list) else [content]:
            yield part.get("text") if isinstance(part, dict) else part


async def handle(served: Served, body: Json) -> Json | Events:
    request = ChatRequest.parse(body)
    served.check_name(request.model)
    served.check_length(texts_of(request.messages), "messages")
    options, writer = served.sampling(request), _Writer(served, request)
    options["template_options"] = served.template_options.of(
        request.chat_template_kwargs, request.reasoning_effort, "reasoning_effort"
    )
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
        self._begun: set[int] = set()

    def choice(self, index: int, result: Completion) -> Json:
        message: Json = {
            "role": "assistant",
            "content": result.text,
            "refusal": None,
            "annotations": [],
        }
        fields = {"index": index, "message": message, "finish_reason": result.finish_reason}
        return fields | self._tokens(result)

    def chunks(self, delta: Delta) -> list[Json]:
        """As OpenAI's: the role alone, then the text, then the finish reason alone."""
        chunks, index, request = [], delta.index, self._request
        if index not in self._begun:
            self._begun.add(index)
            chunks.append(_chunk(index, {"role": "assistant", "content": ""}))
        gained = {"content": delta.content} if delta.content else {}
        if gained or request.logprobs or request.return_token_ids:
            chunks.append(_chunk(index, gained) | self._tokens(delta))
        if delta.finish_reason:
            chunks.append(_chunk(index, {}, delta.finish_reason))
        return chunks

    def _tokens(self, result: Completion | Delta) -> Json:
        logprobs = None
        if self._request.logprobs:
            logprobs = {"content": chat_logprobs(self._vocabulary, result), "refusal": None}
        return {"logprobs": logprobs, **choices.token_ids(self._request, result)}


def _chunk(index: int, delta: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
