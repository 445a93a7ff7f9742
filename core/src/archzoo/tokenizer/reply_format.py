"""Choosing the response template and the markup that go with a chat template."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from archzoo.errors import ArchzooError, ArchzooWarning, Unsupported
from archzoo.registry.chat_format import CallSyntax, ChatFormat
from archzoo.registry.plugins import chat_formats
from archzoo.tokenizer.chat_template import ChatTemplate
from archzoo.tokenizer.messages import parse_conversation
from archzoo.tokenizer.responses import REASONING, ResponseParser, ResponseTemplate
from archzoo.tokenizer.tools import ToolCall, Tools, parse_tools

_QUESTION, _CALL = "zqquestion", ToolCall("zqname", {"zqkey": "zqvalue"})
_PROPERTY = {"type": "string", "description": "a"}
_TOOL = {"name": _CALL.name, "parameters": {"type": "object", "properties": {"zqkey": _PROPERTY}}}


@dataclass(frozen=True, eq=False)
class ReplyFormat:
    """How the answers to one chat template are marked up. The fields are `ChatFormat`'s."""

    template: ResponseTemplate
    thinking: tuple[str, str] | None = None
    may_think: bool = False
    """Whether the chat template knows of thinking. A format also covers models that never think."""
    answer: str = ""
    calls: CallSyntax | None = None
    end_tokens: frozenset[int] = frozenset()


class Reply(NamedTuple):
    """What is known of an answer before it is generated."""

    format: ReplyFormat
    prefix: str
    """What the prompt already holds of it."""
    tools: Tools | None

    def parser(self) -> ResponseParser:
        return ResponseParser(self.format.template, self.prefix, self.tools)


def reply_format(tokenizer: Any, chat: ChatTemplate, with_tools: bool) -> ReplyFormat | None:
    """None if the answers are plain text, as far as the checkpoint and the plugins know."""
    found = chat_formats(chat.text)
    found.sort(key=lambda own: -sum(map(len, own.markers)))
    if with_tools:
        found = _best_for_calls(tokenizer, chat, found)
    template = _own_template(tokenizer) or (_compiled(found[0]) if found else None)
    if with_tools and (template is None or template.calls is None):
        raise Unsupported(
            "neither the checkpoint nor a plugin has a response template for this chat template's "
            "tool calls; add a response_template to tokenizer_config.json, or pass "
            "template_options={'tools': ...} and read the calls from the text"
        )
    if template is None:
        return None
    own = found[0] if found else _markup_of(template.spec)
    may_think = not found or any(part.strip() in chat.text for part in own.thinking or ())
    added = tokenizer.get_added_vocab() if with_tools and own.end_tokens else {}
    ends = frozenset(added[token] for token in own.end_tokens if token in added)
    return ReplyFormat(template, own.thinking, may_think, own.answer, own.calls, ends)


def _own_template(tokenizer: Any) -> ResponseTemplate | None:
    """It may need a newer transformers, which is no reason to refuse a chat."""
    if (spec := getattr(tokenizer, "response_template", None)) is None:
        return None
    try:
        return ResponseTemplate(spec)
    except (ValueError, TypeError) as error:
        message = f"cannot use the response_template of {tokenizer.name_or_path}: {error}"
        warnings.warn(message, ArchzooWarning, stacklevel=2)
        return None


def _compiled(own: ChatFormat) -> ResponseTemplate:
    try:
        return ResponseTemplate(own.response_template)
    except (ValueError, TypeError) as error:
        raise ArchzooError(f"the chat format {own.name} of {own.plugin}: {error}") from error


def _markup_of(spec: Mapping[str, Any]) -> ChatFormat:
    """From a template's literal delimiters. They do not say how a call is written."""

    def literal(field: str, key: str) -> str:
        stated = spec["fields"].get(field, {}).get(key, "")
        return str(stated if isinstance(stated, str) else stated[0])

    pairs = [(literal(name, "open"), literal(name, "close")) for name in REASONING]
    return ChatFormat(
        name="own",
        markers=[""],
        response_template=spec,
        thinking=next(filter(all, pairs), None),
        answer=literal("content", "open"),
    )


def _best_for_calls(
    tokenizer: Any, chat: ChatTemplate, found: Sequence[ChatFormat]
) -> list[ChatFormat]:
    """Those that have calls come first, and before all, those that read the template's own."""
    able = [own for own in found if "tool_calls" in own.response_template.get("fields", ())]
    tools, text = parse_tools([_TOOL], None), ""
    assert tools is not None
    if len(able) > 1:
        function = {"name": _CALL.name, "arguments": _CALL.arguments}
        call = {"id": "abcdef123", "type": "function", "function": function}
        turns = [
            {"role": "user", "content": _QUESTION},
            {"role": "assistant", "tool_calls": [call]},
        ]
        with suppress(ArchzooError):
            text = chat.render(parse_conversation(turns, ""), {"tools": tools.for_template()})
        text = text.rpartition(_QUESTION)[2].rstrip().removesuffix(tokenizer.eos_token or "")

    def reads(own: ChatFormat) -> bool:
        parser = ResponseParser(template := _compiled(own), "", tools)
        parser.feed(template.prefix(text) or text)
        parser.finish(cut=False)
        return parser.whole().tool_calls == [_CALL]

    return [*filter(reads, able), *able, *found]
