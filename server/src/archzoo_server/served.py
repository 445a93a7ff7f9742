"""The model, and what the routes must know of it."""

from collections.abc import Iterable, Iterator
from typing import Any

from archzoo import Model, Unsupported
from archzoo_server.fields import Conversing, Generating
from archzoo_server.logprobs import Vocabulary
from archzoo_server.settings import MAX_CHARACTERS_PER_TOKEN
from archzoo_server.template_options import TemplateOptions
from archzoo_server.wire import TOO_LONG, ApiError, Json


class Served:
    def __init__(self, model: Model, name: str, adapters: Iterable[str] = ()) -> None:
        if (tokenizer := model.tokenizer) is None:
            raise Unsupported(f"serving needs a tokenizer, and {name} has none")
        self.model = model
        self.adapters = {name: None} | {adapter: adapter for adapter in adapters}
        """By the id of each model that is offered."""
        self.vocabulary = Vocabulary(tokenizer)
        self._template_options = TemplateOptions(tokenizer)
        self._defaults = {"temperature": 1.0} | model.sampling_defaults

    def check_name(self, name: str) -> None:
        if name not in self.adapters:
            message = (
                f"there is no model {name!r:.80} here, only {', '.join(map(repr, self.adapters))}"
            )
            raise ApiError(404, message, "model", "model_not_found")

    def check_length(self, texts: Iterable[Any], param: str) -> None:
        """Tokenizing megabytes takes seconds, for which other requests would wait."""
        limit = MAX_CHARACTERS_PER_TOKEN * self.model.max_length
        if (length := sum(len(text) for text in texts if isinstance(text, str))) > limit:
            message = (
                f"{param} has {length} characters, and a context of {self.model.max_length} "
                f"tokens takes at most {limit}"
            )
            raise ApiError(400, message, param, TOO_LONG)

    def sampling(self, request: Generating) -> Json:
        """The request's options, over the checkpoint's, over OpenAI's temperature of 1."""
        return self._defaults | request.sampling() | {"adapter": self.adapters[request.model]}

    def chat_options(self, request: Conversing, messages: list[Json], effort: str | None) -> Json:
        """The keywords of `achat`."""
        self.check_length(_texts(messages), "messages")
        return self.sampling(request) | {
            "template_options": self._template_options.of(request.chat_template_kwargs, effort),
            "tools": request.tools,
            "tool_choice": request.tool_choice,
        }


def _texts(messages: list[Json]) -> Iterator[Any]:
    for content in (message.get("content") for message in messages):
        for part in content if isinstance(content, list) else [content]:
            yield part.get("text") if isinstance(part, dict) else part
