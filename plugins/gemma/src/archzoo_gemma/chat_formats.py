"""How Gemma 4's chat template marks up thinking and tool calls."""

from archzoo import CallSyntax, ChatFormat

_QUOTE = '<|"|>'

GEMMA4 = ChatFormat(
    name="gemma4",
    markers=["<|tool_call>"],
    response_template={
        # After a tool's result, the model goes on in the same turn.
        "start_anchor": ["<|turn>model", "<tool_response|>"],
        "fields": {
            "thinking": {"open_pattern": r"\A\s*<\|channel>thought", "close": "<channel|>"},
            "tool_calls": {
                "open_pattern": r"<\|tool_call>call:(?P<name>[^<{\s]+)",
                "close": "<tool_call|>",
                "repeats": True,
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [[_QUOTE, _QUOTE]]},
                "transform": {
                    "type": "function",
                    "function": {"name": "{name}", "arguments": "{content}"},
                },
            },
            "content": {},
        },
    },
    thinking=("<|channel>thought\n", "<channel|>"),
    calls=CallSyntax(call="<|tool_call>call:$name$arguments<tool_call|>", quote=_QUOTE),
    end_tokens=["<|tool_response>"],
)

FORMATS = [GEMMA4]
