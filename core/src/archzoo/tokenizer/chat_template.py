"""Rendering a conversation through a chat template, in the forms that the template understands.

Templates disagree: some want content as a string and some as parts, some want a tool call's
arguments as an object and some as JSON text. Given the wrong form, many print a Python repr or
nothing. So each form is first tried on a short probe conversation, once for each template.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from archzoo.errors import BadRequest, Unsupported
from archzoo.tokenizer.messages import Message, Parts
from archzoo.tokenizer.responses import REASONING
from archzoo.tokenizer.time_limit import within_time_limit

_ONE, _TWO, _UNREAD, _NUMBER = "zqone", "zqtwo", "zqunread", 918273645
_PART = {"type": "text", "text": _ONE, "unread": _UNREAD}
_SAMPLES: dict[str, tuple[Any, Sequence[str]]] = {
    "string": (_ONE, [_ONE]),
    "part": ([_PART], [_ONE]),
    "parts": ([_PART, _PART | {"text": _TWO}], [_ONE, _TWO]),
    "dict": ({_ONE: _TWO}, [_ONE, _TWO]),
    "list": ([{_ONE: _TWO}], [_ONE, _TWO]),
    "int": (_NUMBER, [str(_NUMBER)]),
    "float": (_NUMBER + 0.5, [str(_NUMBER)]),
    "json": (json.dumps({_ONE: _TWO}), [json.dumps({_ONE: _TWO})]),
}
"""For each form, a sample and what a template that understands it must print."""
_INSTRUCTING = "system", "developer"
_CALL_ID = "abcdef123"  # some templates require nine alphanumeric characters
_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "a",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
_RESTORE_NONE = (
    "{% set restored = namespace(all=[]) %}{% for m in messages %}"
    "{% set restored.all = restored.all + [dict(m, content=m.get('content'))] %}"
    "{% endfor %}{% set messages = restored.all %}\n"
)
"""Goes before a template that needs a content of None, which `apply_chat_template` drops."""


class IgnoredRole(BadRequest):
    """The template prints nothing of a message, where others raise an error."""


class _CallForm(NamedTuple):
    """How a template takes tool calls."""

    no_content: Message
    """What stands for the content of a message that has only tool calls."""
    arguments: set[str]
    """The forms of arguments that it prints: "dict", "json", both or neither."""


class ChatTemplate:
    """One of a tokenizer's templates, for conversations with tools or for those without."""

    def __init__(self, tokenizer: Any, text: str, with_tools: bool) -> None:
        self._tokenizer, self.text = tokenizer, text
        tools = [_TOOL] if with_tools else None
        self._probe_options = {"add_generation_prompt": True, "tools": tools}
        self._probed: dict[tuple[str, str], bool] = {}

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        """`apply_chat_template` with these options, on messages from `parse_conversation`."""
        adapted = [self._adapt(message) for message in messages]
        try:
            text = self._apply(adapted, options)
        except Exception as error:
            raise BadRequest(f"the chat template refused the conversation: {error}") from error
        self._refuse_ignored(adapted, options, text)
        return text

    def _refuse_ignored(
        self, messages: Sequence[Message], options: Mapping[str, Any], text: str
    ) -> None:
        """A template passes over what it does not know, so the model would never see that."""
        if "tool_calls" not in self.text and any("tool_calls" in item for item in messages):
            raise Unsupported(
                "the chat template ignores tool_calls, so the model would not see its calls; "
                "pass the text that it wrote as the message's content, or another chat_template"
            )
        for key in "tools", "documents":
            if options.get(key) and text == self._attempt(messages, {**options, key: None}):
                raise Unsupported(
                    f"the chat template ignores {key}, so the model would never see them; "
                    "put them into a message, or pass another chat_template"
                )
        roles = {item["role"] for item in messages if item.get("content")} - {"user", "assistant"}
        for role in sorted(roles):
            others = [item for item in messages if item["role"] != role]
            if not self._mentions(role) and text == self._attempt(others, options):
                raise IgnoredRole(
                    f"the chat template ignores the role {role!r:.40}, so the model would never "
                    "see that message; put its text into a 'user' message"
                )
        # Many print just one such message. Trying each would take quadratic time.
        found = [i for i, item in enumerate(messages) if item["role"] in _INSTRUCTING]
        for i in () if found == [0] else dict.fromkeys(found[:2] + found[-1:]):
            content, others = messages[i].get("content") or "", [*messages[:i], *messages[i + 1 :]]
            is_printed = isinstance(content, str) and content.strip() in text
            if not is_printed and text == self._attempt(others, options):
                raise BadRequest(
                    f"the chat template ignores the {messages[i]['role']} message at index {i}, so "
                    "the model would never see it; give all instructions in one first message"
                )

    def _attempt(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str | None:
        try:
            return self._apply(messages, options)
        except Exception:
            return None

    def _apply(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        has_none = any(message.get("content", "") is None for message in messages)
        options = {
            **options,
            "chat_template": _RESTORE_NONE + self.text if has_none else self.text,
        }
        apply = self._tokenizer.apply_chat_template
        text: str = within_time_limit(lambda: apply(list(messages), tokenize=False, **options))
        return text

    def _adapt(self, given: Message) -> Message:
        message = dict(given)
        if message["role"] == "developer" and not self._mentions("developer"):
            message["role"] = "system"
        if message["role"] == "function" and self._mentions("tool"):  # OpenAI's older name
            message["role"] = "tool"
        if "tool_calls" in message:
            message["tool_calls"] = [self._adapt_call(call) for call in message["tool_calls"]]
            if not message.get("content"):
                message.pop("content", None)
                return message | self._call_form.no_content
            if any(map(message.get, REASONING)) and self._refuses_thinking_beside_content:
                message = _thinking_in_content(message)
        return message | {"content": self._adapt_content(message["role"], message["content"])}

    def _adapt_content(self, role: str, content: Any) -> Any:
        if isinstance(content, Parts):
            takes_parts = self._takes(role, "parts")
            for kind in sorted({part["type"] for part in content} - {"text"}):
                if not (takes_parts and self._mentions(kind)):
                    raise Unsupported(f"the chat template does not take {kind!r:.40} parts")
            if takes_parts:
                return list(content)
            content = "\n".join(part["text"] for part in content)
        elif not isinstance(content, str):
            if (form := type(content).__name__) in _SAMPLES and self._takes(role, form):
                return content
            content = json.dumps(content, ensure_ascii=False)
        return self._text_content(role, content)

    def _text_content(self, role: str, text: str) -> Any:
        if self._takes(role, "string") or not self._takes(role, "part"):
            return text
        return [{"type": "text", "text": text}]

    def _adapt_call(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        nested = call.get("function")
        function = nested or call
        arguments = function["arguments"]
        forms = self._call_form.arguments
        if isinstance(arguments, str):
            if forms == {"dict"}:
                raise BadRequest(
                    f"the arguments of the call to {function['name']} must be a JSON object, "
                    f"not {arguments!r:.80}"
                )
        elif forms == {"json"}:
            function = {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}
        return {**call, "function": function} if nested else function

    def _mentions(self, name: str) -> bool:
        return re.search(f"""["']{re.escape(name)}["']""", self.text) is not None

    @cached_property
    def _call_form(self) -> _CallForm:
        """Some templates need a string beside tool calls, and some print calls only without one."""
        user, empty = self._user(), {"content": self._text_content("assistant", "")}
        for no_content in empty, {}, {"content": None}:
            calls = {form: _call(_SAMPLES[form][0]) | no_content for form in ("dict", "json")}
            if forms := {form for form, call in calls.items() if self._prints([user, call], form)}:
                return _CallForm(no_content, forms)
        return _CallForm(empty, set())

    @cached_property
    def _refuses_thinking_beside_content(self) -> bool:
        """In a message of tool calls. Such a template shows either of the two as thinking."""
        said = self._adapt(_call({}) | {"content": "a"})
        alone, both = (
            self._attempt([self._user(), said | more], self._probe_options)
            for more in ({}, dict.fromkeys(REASONING, "a"))
        )
        return alone is not None and both is None

    def _takes(self, role: str, form: str) -> bool:
        """Whether the template understands a form as a role's content."""
        if role not in ("system", "developer", "assistant", "tool"):
            role = "user"
        if (role, form) not in self._probed:
            conversation = self._conversation_around({"role": role, "content": _SAMPLES[form][0]})
            self._probed[role, form] = self._prints(conversation, form)
        return self._probed[role, form]

    def _prints(self, conversation: Sequence[Message], form: str) -> bool:
        """Whether the form's sample, which the conversation holds, is rendered as it should be."""
        sample, expected = _SAMPLES[form]
        text = self._attempt(conversation, self._probe_options) or ""
        wrong = [_UNREAD, repr(sample)] if isinstance(sample, dict | list) else []
        return all(item in text for item in expected) and not any(item in text for item in wrong)

    def _conversation_around(self, probed: Message) -> list[Message]:
        match probed["role"]:
            case "user":
                return [probed]
            case "assistant":
                return [self._user(), probed, self._user()]
            case "tool":
                result = probed | {"tool_call_id": _CALL_ID, "name": "f"}
                return [self._user(), self._adapt(_call({})), result]
        return [probed, self._user()]

    def _user(self) -> Message:
        return {"role": "user", "content": self._text_content("user", "a")}


def _thinking_in_content(message: Message) -> Message:
    thinking, content = next(filter(None, map(message.get, REASONING))), message["content"]
    parts = content if isinstance(content, Parts) else [{"type": "text", "text": content}]
    rest = {key: value for key, value in message.items() if key not in REASONING}
    return rest | {"content": Parts([{"type": "text", "text": str(thinking)}, *parts])}


def _call(arguments: Any) -> Message:
    function = {"name": "f", "arguments": arguments}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    return {"role": "assistant", "tool_calls": calls}
