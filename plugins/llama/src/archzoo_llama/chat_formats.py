"""How the chat templates of Llama 3 and Mistral mark up thinking and tool calls."""

from typing import Any

from archzoo import CallSyntax, ChatFormat

_CALL_START = r'\{\s*"(?:name|type)"'

LLAMA3 = ChatFormat(
    name="llama3",
    markers=["<|start_header_id|>", "parameters"],
    response_template={
        "start_anchor": "<|start_header_id|>assistant<|end_header_id|>",
        "fields": {
            "thinking": {"open_pattern": r"\A\s*<think>", "close": "</think>"},
            # A call has no tag: it is an answer that is a JSON object. Semicolons part several.
            "tool_calls": {
                "open_pattern": rf"(?:\A|<\|python_tag\|>|;)\s*(?={_CALL_START})",
                "close_pattern": rf"(?=;\s*{_CALL_START})|<\|eo[mt]_id\|>",
                "repeats": True,
                "content": "json",
                "transform": {
                    "type": "function",
                    "function": {"name": "{content.name}", "arguments": "{content.parameters}"},
                },
            },
            "content": {},
        },
    },
    thinking=("<think>", "</think>"),
    calls=CallSyntax(call='{"name": "$name", "parameters": $arguments}', between=None),
    end_tokens=["<|eom_id|>"],
)


def _mistral(name: str, markers: list[str], calls: CallSyntax | None, **field: Any) -> ChatFormat:
    fields: dict[str, Any] = {
        "thinking": {"open_pattern": r"\A\s*\[THINK\]", "close": "[/THINK]"},
        "content": {},
    }
    if field:
        closing = r"(?=\[TOOL_CALLS\])|</s>"
        fields["tool_calls"] = {
            "close_pattern": closing,
            "repeats": True,
            "content": "json",
        } | field
    return ChatFormat(
        name=name,
        markers=markers,
        response_template={"start_anchor": ["[/INST]", "[/TOOL_RESULTS]"], "fields": fields},
        thinking=("[THINK]", "[/THINK]"),
        calls=calls,
    )


MISTRAL_THINKING = _mistral("mistral-think", ["[THINK]"], None)

MISTRAL_LIST = _mistral(
    "mistral-v3",
    ["[TOOL_CALLS]"],
    CallSyntax(
        before="[TOOL_CALLS][",
        call='{"name": "$name", "arguments": $arguments}',
        between=", ",
        after="]",
    ),
    open="[TOOL_CALLS]",
    transform_each=True,
    transform={"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
)

MISTRAL = _mistral(
    "mistral",
    ["[TOOL_CALLS]", "[ARGS]"],
    CallSyntax(call="[TOOL_CALLS]$name[ARGS]$arguments"),
    open_pattern=r"\[TOOL_CALLS\]\s*(?P<name>[^\[\]\s]+)\s*(?:\[CALL_ID\]\s*\w+)?\[ARGS\]",
    transform={"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
)

FORMATS = [LLAMA3, MISTRAL_THINKING, MISTRAL_LIST, MISTRAL]
