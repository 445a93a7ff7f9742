"""Harmony, in which an answer is several messages, each on a channel."""

from archzoo import CallSyntax, ChatFormat

HARMONY = ChatFormat(
    name="harmony",
    markers=["<|channel|>", "<|message|>"],
    response_template={
        "start_anchor": "<|start|>assistant",
        "fields": {
            "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
            # Commentary without a recipient is meant for the user too.
            "content": {
                "open_pattern": (
                    r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?\s*<\|message\|>"
                ),
                "close": ["<|end|>", "<|return|>"],
                "repeats": True,
                "join": "\n",
            },
            # The recipient may stand before the channel or after it.
            "tool_calls": {
                "open_pattern": r"to=functions\.(?P<name>[^<\s]+)[^{]{0,80}?<\|message\|>",
                "close": ["<|call|>", "<|end|>"],
                "repeats": True,
                "content": "json",
                "transform": {
                    "type": "function",
                    "function": {"name": "{name}", "arguments": "{content}"},
                },
            },
        },
    },
    thinking=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answer="<|channel|>final<|message|>",
    calls=CallSyntax(
        call="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        between=None,
    ),
    end_tokens=["<|call|>"],
)

FORMATS = [HARMONY]
