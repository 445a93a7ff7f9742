"""How DeepSeek's chat templates mark up thinking and tool calls."""

from archzoo import CallSyntax, ChatFormat


def _tag(words: str) -> str:
    """Its tags have full-width bars, and SentencePiece's sign for a space."""
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


_CALLS, _CALLS_END = _tag("tool calls begin"), _tag("tool calls end")
_CALL, _CALL_END, _SEPARATOR = _tag("tool call begin"), _tag("tool call end"), _tag("tool sep")


def _deepseek(name: str, markers: list[str], call: str, between: str) -> ChatFormat:
    opening, _, closing = call.partition("$arguments")
    named = opening.rstrip().replace("$name", r"(?P<name>[^<\s]+)")
    return ChatFormat(
        name=name,
        markers=markers,
        response_template={
            "start_anchor": [_tag("Assistant"), _tag("tool output end"), _tag("tool outputs end")],
            "fields": {
                "thinking": {"open_pattern": r"\A\s*<think>", "close": "</think>"},
                "tool_calls": {
                    "open_pattern": rf"(?:{_CALLS}\s*)?{named}",
                    "close": closing.lstrip(),
                    "repeats": True,
                    "content": "json",
                    "transform": {
                        "type": "function",
                        "function": {"name": "{name}", "arguments": "{content}"},
                    },
                },
                # A prompt turns thinking off with a lone closing tag.
                "content": {"close_pattern": rf"\A</think>|{_CALLS_END}"},
            },
        },
        thinking=("<think>", "</think>"),
        calls=CallSyntax(before=_CALLS, call=call, between=between, after=_CALLS_END),
    )


V3 = _deepseek(
    "deepseek-v3",
    [_CALL, "```json"],
    f"{_CALL}function{_SEPARATOR}$name\n```json\n$arguments\n```{_CALL_END}",
    between="\n",
)
V3_1 = _deepseek(
    "deepseek-v3.1", [_CALL], f"{_CALL}$name{_SEPARATOR}$arguments{_CALL_END}", between=""
)

FORMATS = [V3, V3_1]
