"""Which of a chat template's variables a request may set."""

import inspect
import re
from typing import Any

from archzoo_server.wire import ApiError, Json

_JINJA_CODE = re.compile(r"\{[{%](.*?)[%}]\}", re.DOTALL)
_SUPPLIED = {"messages", "conversations", "raise_exception", "strftime_now", "range", "namespace"}
"""What transformers and Jinja give to a template, beside the arguments and the special tokens."""


class TemplateOptions:
    """Options become keywords of `apply_chat_template`, among which is the template itself."""

    def __init__(self, tokenizer: Any) -> None:
        found = tokenizer.chat_template or ""
        text = "".join(found.values()) if isinstance(found, dict) else found
        words = set(re.findall(r"\w+", " ".join(_JINJA_CODE.findall(text))))
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        reserved = {*arguments, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *_SUPPLIED}
        self._settable = words - reserved - {"chat_template"}

    def of(self, given: Json, effort: str | None) -> Json:
        for name in given:
            if name not in self._settable:
                message = f"the chat template has no variable {name!r:.80} that a request may set"
                raise ApiError(400, message, "chat_template_kwargs")
        return given if effort is None else self._of_effort(effort) | given

    def _of_effort(self, effort: str) -> Json:
        options: Json = {}
        if "enable_thinking" in self._settable:
            options["enable_thinking"] = effort != "none"
        if "reasoning_effort" in self._settable and not (options and effort == "none"):
            options["reasoning_effort"] = effort
        if not options:
            raise ApiError(400, "this model's chat template cannot set the reasoning effort")
        return options
