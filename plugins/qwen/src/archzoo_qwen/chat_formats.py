"""How Qwen's chat templates, and the many that follow them, mark up thinking and tool calls."""

from typing import Any

from archzoo import CallSyntax, ChatFormat


def _template(**fields: Any) -> dict[str, Any]:
    thinking = {"open_pattern": r"\A\s*<think>", "close": "</think>"}
    return {
        "start_anchor": "<|im_start|>assistant",
        "fields": {"thinking": thinking, "content": {}, **fields},
    }


THINKING = ChatFormat(
    name="think",
    markers=["think>"],
    response_template=_template(),
    thinking=("<think>", "</think>"),
)

JSON_CALLS = ChatFormat(
    name="hermes",
    markers=["<tool_call>"],
    response_template=_template(
        tool_calls={
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        }
    ),
    thinking=("<think>", "</think>"),
    calls=CallSyntax(
        call='<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>', between="\n"
    ),
)

XML_CALLS = ChatFormat(
    name="qwen3-coder",
    markers=["<tool_call>", "<function="],
    response_template=_template(
        tool_calls={
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\s]+)>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            # A value may hold the closing tag, and a model may forget the last one.
            "content_args": {
                "tag_pattern": (
                    r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?"
                    r"(?:</parameter>(?=\s*(?:<parameter=|</function>|\Z))|</function>\s*\Z)"
                )
            },
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        }
    ),
    thinking=("<think>", "</think>"),
    calls=CallSyntax(
        call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        between="\n",
        argument="<parameter=$key>\n$value\n</parameter>\n",
    ),
)

FORMATS = [THINKING, JSON_CALLS, XML_CALLS]
