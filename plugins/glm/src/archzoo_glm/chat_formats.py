"""How GLM's chat templates mark up thinking and tool calls, from GLM-4.5 on."""

from archzoo import CallSyntax, ChatFormat

_TEMPLATE = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": {"open_pattern": r"\A\s*<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<tool_call>\s*(?P<name>[^<\s]+)",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": (
                    r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
                    r"(?=\s*(?:<arg_key>|\Z))"  # or it is part of the value
                )
            },
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
        "content": {"close_pattern": r"\A</think>"},  # a prompt turns thinking off with it
    },
}


def _glm(name: str, marker: str, gap: str) -> ChatFormat:
    """The releases differ only in the `gap` between tags."""
    return ChatFormat(
        name=name,
        markers=["<tool_call>", marker],
        response_template=_TEMPLATE,
        thinking=(f"{gap}<think>", "</think>"),
        calls=CallSyntax(
            call=f"<tool_call>$name{gap}$arguments</tool_call>",
            between=gap,
            argument=f"<arg_key>$key</arg_key>{gap}<arg_value>$value</arg_value>{gap}",
        ),
        end_tokens=["<|observation|>"],
    )


FORMATS = [_glm("glm-4.5", "</arg_key>\n<arg_value>", "\n"), _glm("glm-4.7", "<arg_key>", "")]
