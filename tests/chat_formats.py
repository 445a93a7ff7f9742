"""Small chat templates in each family's format, and tokenizers that have their tokens."""

import json
from typing import NamedTuple

from tokenizers import AddedToken

import tiny_models

_TOOLS = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
_CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
_BARE = "{{ v if v is string else v | tojson }}"


def _template(user, opening, assistant, closing, prompt="", macros=""):
    """`{{ '' }}` keeps a newline that follows a block."""
    text = (
        f"{macros}{_TOOLS}{{% for m in messages %}}{{% if m.role == 'assistant' %}}"
        f"{opening}{assistant}{closing}{{% else %}}{user.replace('TEXT', '{{ m.content }}')}"
        f"{{% endif %}}{{% endfor %}}{{% if add_generation_prompt %}}{opening}{prompt}{{% endif %}}"
    )
    return text.replace("%}\n", "%}{{ '' }}\n")


def _thought(opening, closing):
    return f"{{% if m.reasoning %}}{opening}{{{{ m.reasoning }}}}{closing}{{% endif %}}"


def _each(call, between=""):
    return f"{_CALLS}{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}"


def _if_calls(text):
    return f"{{% if m.tool_calls %}}{text}{{% endif %}}"


def _deepseek(words):
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


class Family(NamedTuple):
    template: str
    end: str
    special: list[str]
    added: tuple[str, ...] = ()
    """Tokens that decoding does not skip."""
    thinks: bool = True
    parallel: bool = True


def _qwen(call, prompt=""):
    said = _thought("<think>\n", "\n</think>\n\n") + "{{ m.content }}"
    said += _if_calls("{% if m.content %}\n{% endif %}") + _each(call, "\n")
    user, opening = "<|im_start|>{{ m.role }}\nTEXT<|im_end|>\n", "<|im_start|>assistant\n"
    template = _template(user, opening, said, "<|im_end|>", prompt)
    added = "<think>", "</think>", "<tool_call>", "</tool_call>"
    return Family(template, "<|im_end|>", ["<|im_start|>"], added)


def _mistral(calls, thinks):
    said = (_thought("[THINK]", "[/THINK]") if thinks else "") + "{{ m.content }}" + calls
    special = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
    return Family(_template("[INST]TEXT[/INST]", "", said, "</s>"), "</s>", special, (), thinks)


def _glm(gap, prompt):
    arguments = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{_BARE}</arg_value>{gap}"
    call = f"{gap}<tool_call>{{{{ f.name }}}}{gap}{{% for k, v in f.arguments.items() %}}"
    call += f"{arguments}{{% endfor %}}</tool_call>"
    said = _thought(f"{gap}<think>", f"</think>{gap}") + "{{ m.content }}" + _each(call)
    template = _template("<|user|>TEXT", "<|assistant|>", said, "<|observation|>", prompt)
    names = "think", "tool_call", "arg_key", "arg_value"
    added = tuple(f"<{slash}{name}>" for name in names for slash in ("", "/"))
    return Family(template, "<|observation|>", ["<|user|>", "<|assistant|>"], added)


def _deepseek_v3(call, between, prompt):
    names = "tool calls begin", "tool calls end", "tool call begin", "tool call end", "tool sep"
    first, last, begin, end, sep = added = tuple(map(_deepseek, names))
    calls = _each(begin + call.replace("SEP", sep) + end, between)
    said = _thought("<think>", "</think>") + "{{ m.content }}" + _if_calls(first + calls + last)
    user, assistant, over = map(_deepseek, ["User", "Assistant", "end of sentence"])
    template = _template(f"{user}TEXT", assistant, said, over, prompt)
    return Family(template, over, [], (user, assistant, *added, "<think>", "</think>"))


_NAMED = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
FAMILIES = {
    "qwen": _qwen(f"<tool_call>\n{_NAMED}}}\n</tool_call>"),
    "qwen-xml": _qwen(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
        "<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>",
        prompt="<think>\n",
    ),
    "llama3": Family(
        _template(
            "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\nTEXT<|eot_id|>",
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
            "{{ '' if m.tool_calls else m.content }}"
            + _each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', "; "),
            "<|eot_id|>",
        ),
        "<|eot_id|>",
        ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|eom_id|>"],
        thinks=False,
    ),
    "mistral-v3": _mistral(
        _if_calls("[TOOL_CALLS] [" + _each(_NAMED + ', "id": "abcdef123"}', ", ") + "]"), False
    ),
    "mistral-v11": _mistral(
        _each("[TOOL_CALLS]{{ f.name }}[CALL_ID]abcdef123[ARGS]{{ f.arguments | tojson }}"), False
    ),
    "mistral": _mistral(_each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), True),
    "gpt-oss": Family(
        _template(
            "<|start|>{{ m.role }}<|message|>TEXT<|end|>",
            "<|start|>assistant",
            _thought("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
            + "{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}"
            "{% elif m.content %}<|channel|>commentary<|message|>{{ m.content }}<|end|>"
            "<|start|>assistant{% endif %}"
            + _each(
                "{{ ' ' }}to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
                "{{ f.arguments | tojson }}<|call|>"
            ),
            "<|return|>",
        ),
        "<|return|>",
        ["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|call|>"],
        parallel=False,
    ),
    "glm-4.5": _glm("\n", ""),
    "glm-4.7": _glm("", "<think>"),
    "deepseek-v3": _deepseek_v3(
        "functionSEP{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```", "\n", ""
    ),
    "deepseek-v3.1": _deepseek_v3("{{ f.name }}SEP{{ f.arguments | tojson }}", "", "<think>"),
    "gemma4": Family(
        _template(
            "<|turn>{{ m.role }}\nTEXT<turn|>\n",
            "<|turn>model\n",
            _thought("<|channel>thought\n", "\n<channel|>")
            + "{{ m.content }}"
            + _each("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>")
            + _if_calls("<|tool_response>"),
            "<turn|>",
            macros=_GEMMA_VALUE,
        ),
        "<turn|>",
        [
            *("<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
            *('<|"|>', "<|tool_response>"),
        ],
    ),
}


def save_tokenizer(folder, family, spelled=False, **settings):
    """If `spelled`, only the end of a turn is a token, and other markup is ordinary text."""
    tokenizer = tiny_models.byte_level()
    tokenizer.add_special_tokens([family.end, *([] if spelled else family.special)])
    if not spelled:
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in family.added])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"eos_token": family.end, "chat_template": family.template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
