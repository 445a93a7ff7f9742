"""How a family of chat templates marks up thinking and tool calls, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from archzoo.errors import BadRequest


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """How a model writes tool calls. The grammar of a required or strict call is made from it."""

    call: str
    """One call, with `$name` and then `$arguments` in it."""
    before: str = ""
    """What comes before the first call; `after` comes after the last."""
    after: str = ""
    between: str | None = ""
    """What comes between two calls; None if a turn has only one."""
    argument: str | None = None
    """One argument, with `$key` and then `$value` in it. With None, arguments are a JSON object.

    A value is JSON, except that a string is written bare.
    """
    quote: str | None = None
    """For arguments like JSON, but with bare keys and with this on both sides of a string."""

    def __post_init__(self) -> None:
        _check_order("call", self.call, "$name", "$arguments")
        if self.argument is not None:
            _check_order("argument", self.argument, "$key", "$value")


@dataclass(frozen=True, kw_only=True, eq=False)
class ChatFormat:
    """A plugin's `archzoo_chat_formats` lists these.

    Fine-tunes change the format and keep the architecture, so the chat template decides which
    one applies.
    """

    name: str
    markers: Sequence[str]
    """It applies to a chat template that holds all of these. The most characters win."""
    response_template: Mapping[str, Any]
    """In transformers' form, with the fields `content`, `thinking` and `tool_calls`.

    A checkpoint's own comes first.
    """
    thinking: tuple[str, str] | None = None
    """What opens and what closes the thinking. A grammar applies after it."""
    answer: str = ""
    """What opens the answer."""
    calls: CallSyntax | None = None
    end_tokens: Sequence[str] = ()
    """Tokens that end a turn of tool calls, which a checkpoint may not list."""
    plugin: str = ""
    """The name of the plugin that registered it; the registry fills this in."""

    def __post_init__(self) -> None:
        if isinstance(self.markers, str) or not self.markers or isinstance(self.end_tokens, str):
            raise BadRequest(f"the markers and end_tokens of {self.name} must be lists of strings")


def _check_order(name: str, text: str, first: str, second: str) -> None:
    if text.count(first) != 1 or text.count(second) != 1 or text.find(first) > text.find(second):
        raise BadRequest(f"{name} must hold {first} and then {second}, not {text!r}")
