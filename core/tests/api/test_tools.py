"""Thinking and tool calls: what a format's chat template renders must parse back."""

import asyncio
import json
import re
import shutil

import jsonschema
import pytest

import archzoo
from archzoo import ArchzooWarning, BadRequest, CallSyntax, ChatFormat, ToolCall, Unsupported
from archzoo.api.calls import jobs_of
from archzoo.tokenizer.tools import parse_tools
from chat_formats import FAMILIES, Family, save_tokenizer
from tiny_models import edit_json, saying

ASK = [{"role": "user", "content": "Is <think> a <tool_call>?"}]
PLACE = {"type": "object", "properties": {"lat": {"type": "number"}}, "required": ["lat"]}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "zip": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["C", "F"]},
        "now": {"type": "boolean"},
        "near": {"$ref": "#/$defs/Place"},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 3}},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["city", "days"],
    "$defs": {"Place": PLACE},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get"}},
]
ARGUMENTS = {"city": ' 日 "a",b:\n<i> ', "zip": "123", "days": 2, "now": True, "code": "12"}
WEATHER = ToolCall("get_weather", ARGUMENTS | {"near": {"lat": 1.5}, "tags": ["x"]})
EVERY = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def open_model(checkpoint, tmp_path_factory):
    models = {}

    def open_model(family, spelled=False, **settings):
        family = FAMILIES.get(family) if isinstance(family, str) else family
        if (key := json.dumps([family, spelled, settings])) not in models:
            folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("format") / "model")
            save_tokenizer(folder, family, spelled, **settings)
            edit_json(folder / "config.json", max_position_embeddings=1024)
            models[key] = archzoo.load(folder, "cpu", cache_tokens=8192)
        return models[key]

    yield open_model
    for model in models.values():
        model.close()


def ids_of(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def rendered(model, **message):
    """What the chat template puts after the prompt for this answer."""
    text, options = model._text, {"tools": TOOLS}
    turns = [*ASK, {"role": "assistant", **message}]
    prompt = text.render(ASK, options)
    whole = text.render(turns, options | {"add_generation_prompt": False})
    assert whole.startswith(prompt)
    return whole[len(prompt) :]


def answer(model, said, messages=ASK, **options):
    """The completion of a model that says this. Streaming it must give the same."""
    script = ids_of(model, said) if isinstance(said, str) else said
    options = {"max_new_tokens": len(script)} | options

    async def streamed():
        return [
            d async for d in model.astream(messages, logits_processor=saying(script), **options)
        ]

    [completion] = model.chat(messages, logits_processor=saying(script), **options)
    deltas = asyncio.run(streamed())
    assert deltas[-1].completion == completion
    assert "".join(delta.content for delta in deltas) == completion.content
    assert "".join(delta.reasoning for delta in deltas) == (completion.reasoning or "")
    assert [call for delta in deltas for call in delta.tool_calls] == completion.tool_calls
    return completion


def parts(completion):
    return completion.reasoning, completion.content, completion.tool_calls


@pytest.mark.sample("qwen-xml", "gpt-oss")
@EVERY
def test_a_rendered_answer_goes_through_a_model_and_parses_back(open_model, name):
    model, family = open_model(name), FAMILIES[name]
    thought = "Hm.\n\nSo." if family.thinks else None
    said = rendered(model, reasoning=thought, content="Hi  there")
    assert parts(answer(model, said)) == (thought, "Hi  there", [])
    said = rendered(model, reasoning=thought, tool_calls=[WEATHER])
    assert parts(answer(model, said, tools=TOOLS)) == (thought, "", [WEATHER])


@EVERY
def test_rendered_calls_parse_back_in_pieces_of_any_size(open_model, name):
    model, family = open_model(name), FAMILIES[name]
    thought, content = "Hm." if family.thinks else None, "" if name == "llama3" else "Let me see."
    calls = [WEATHER, ToolCall("get", {})][: 1 + family.parallel]
    said = rendered(model, reasoning=thought, content=content, tool_calls=calls)
    said = said.removesuffix(family.end).removesuffix("<|tool_response>")
    [prompt] = model._builder.read_conversations(ASK, None, parse_tools(TOOLS, None))
    for size in 1, 2, 7, len(said):
        parser = prompt.reply.parser()
        for start in range(0, len(said), size):
            parser.feed(said[start : start + size])
        parser.finish(cut=False)
        assert parser.whole() == (content, thought or "", calls)


@EVERY
def test_markup_inside_an_argument_is_part_of_it(open_model, name):
    model, family = open_model(name), FAMILIES[name]
    tags = [tag for tag in (family.end, *family.special, *family.added) if tag != '<|"|>']
    text = "\n".join(f'```{tag} "a' for tag in [*tags, "</parameter>", "</function>"])
    call = ToolCall("get_weather", {"city": text, "tags": ["</tool_call>"], "days": 1})
    calls = [call, call][: 1 + family.parallel]
    said = rendered(model, reasoning="Hm." if family.thinks else None, tool_calls=calls)
    said = said.removesuffix(family.end).removesuffix("<|tool_response>")
    [prompt] = model._builder.read_conversations(ASK, None, parse_tools(TOOLS, None))
    for size in 1, 7, len(said):
        parser = prompt.reply.parser()
        for start in range(0, len(said), size):
            parser.feed(said[start : start + size])
        parser.finish(cut=False)
        assert parser.whole() == ("", "Hm." if family.thinks else "", calls)


def hurrying(model):
    """Biases under which a random model soon closes whatever it has opened."""
    special = model.tokenizer.get_added_vocab().values()
    return dict.fromkeys([*special, *ids_of(model, '"}]\n')], 4.0)


@pytest.mark.sample("gemma4")
@EVERY
def test_a_required_call_fits_its_schema(open_model, name):
    model = open_model(name)
    options = {"temperature": 1.0, "seed": 0, "n": 12, "logit_bias": hurrying(model)}
    choice = {"type": "function", "function": {"name": "get_weather"}}
    for tool_choice in choice, "required":
        completions = model.chat(ASK, 500, tools=TOOLS, tool_choice=tool_choice, **options)
        ended = [completion for completion in completions if completion.finish_reason == "stop"]
        assert len(ended) >= 6
        for completion in ended:
            assert completion.tool_calls and not completion.content, completion
            assert tool_choice == "required" or len(completion.tool_calls) == 1
            for call in completion.tool_calls:
                if call != ToolCall("get", {}) or tool_choice == choice:
                    assert call.name == "get_weather"
                    jsonschema.validate(call.arguments, PARAMETERS)


def allows(model, said, **options):
    """Whether the grammar of a call with these options takes this text as a whole answer."""
    [job] = jobs_of(model._builder, ASK, "conversations", **options)
    matcher, ids = job.request.constraint._grammar.starts[0].deep_copy(), ids_of(model, said)
    ids = ids[: next((i for i, token in enumerate(ids) if token in job.request.end_tokens), None)]
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.parametrize("spelled", [False, True], ids=["tokens", "spelled"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammars_take_what_the_template_renders_and_nothing_wrong(open_model, name, spelled):
    model, family = open_model(name, spelled), FAMILIES[name]

    def said(*calls, content=""):
        thought = "a < b" if family.thinks else None
        text = rendered(model, reasoning=thought, content=content, tool_calls=calls)
        for old, new in AS_GENERATED:
            text = re.sub(old, new, text)
        return text

    good = ToolCall("get_weather", {"city": "日 <i>", "days": 2, "now": True, "near": {"lat": 1}})
    wrong = [{"city": "a"}, {"city": "a", "days": 10}, {"city": "a" * 21, "days": 1}]
    wrong += [{"city": "a", "days": 1, "unit": "K"}, {"city": "a", "days": 1, "other": 1}]
    strict = [{"name": "get_weather", "parameters": PARAMETERS, "strict": True}, TOOLS[1]]
    for options in {"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}:
        assert allows(model, said(good), **options)
        assert allows(model, said(content="Hi"), **options) == ("tool_choice" not in options)
        assert not allows(model, said(ToolCall("set", {})), **options)
        for arguments in wrong:
            assert not allows(model, said(ToolCall("get_weather", arguments)), **options)
        if family.parallel and name != "llama3":
            assert allows(model, said(good, ToolCall("get", {})), **options)
    assert not allows(model, said(good), tools=TOOLS, tool_choice="get")
    for options in {}, {"tools": TOOLS}:
        assert allows(model, said(content='{"lat": 1}'), json_schema=PLACE, **options)
        assert not allows(model, said(content='{"lat": "1"}'), json_schema=PLACE, **options)
        assert allows(model, said(good), json_schema=PLACE, **options) == bool(options)


AS_GENERATED = [
    (r', "id": "\w+"|\[CALL_ID\]\w+|(?<=\[TOOL_CALLS\]) |<\|call\|>|<\|tool_response>', ""),
    (r" (to=[\w.]+)<\|channel\|>commentary ", r"<|channel|>commentary \1 <|constrain|>"),
]
"""Where a template writes a past call otherwise than its model does."""


@pytest.mark.sample("qwen")
@EVERY
def test_structured_output_comes_after_the_thinking(open_model, name):
    model, choices = open_model(name), ["yes", "no <tool_call>"]
    bias = hurrying(model)
    completions = model.chat(
        ASK, 200, choices=choices, temperature=1, seed=1, n=12, logit_bias=bias
    )
    assert {completion.content for completion in completions} == set(choices)
    assert any(completion.reasoning for completion in completions) == FAMILIES[name].thinks


CALL = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
GET = ToolCall("get", {})


@pytest.mark.parametrize(
    ("said", "options", "expected"),
    [
        (" a <think>b</think> ", {}, (None, " a <think>b</think> ", [])),
        ("<think>\nunfinished", {}, ("unfinished", "", [])),
        ("<think>\n\n</think>\n\na", {}, (None, "a", [])),
        ("<think>a</think>b<s>c STOP d", {"stop": " STOP"}, ("a", "bc", [])),
        ("<think>a</think>b<s>c", {"skip_special_tokens": False}, ("a", "b<s>c", [])),
        (CALL, {"tools": None}, (None, CALL, [])),
        (CALL, {"tool_choice": "none"}, (None, CALL, [])),
        (CALL[:-12], {}, (None, CALL[:-12], [])),
        (CALL[:-12] + "<|im_end|>", {}, (None, "", [GET])),
        (f"a\n{CALL}\nb", {}, (None, "a\nb", [GET])),
        (f"<tool_call>[1</tool_call>{CALL}", {}, (None, "<tool_call>[1</tool_call>", [GET])),
        (f'<tool_call>"a\n</tool_call>{CALL}', {}, (None, '<tool_call>"a\n</tool_call>', [GET])),
        ('<tool_call>"a</tool_call>b', {}, (None, '<tool_call>"a</tool_call>b', [])),
    ],
)
def test_nothing_that_is_not_markup_is_lost(open_model, said, options, expected):
    completion = answer(open_model("qwen"), said, **{"tools": TOOLS} | options)
    assert parts(completion) == expected


def test_a_json_answer_is_no_call_and_a_cut_call_has_no_arguments_missing(open_model):
    said = '{"name": "Ada"}'
    assert parts(answer(open_model("llama3"), said, tools=TOOLS)) == (None, said, [])
    said = '<|python_tag|>{"name": "get", "parameters": {}}<|eom_id|>more'
    assert parts(answer(open_model("llama3"), said, tools=TOOLS)) == (None, "", [GET])
    cut = "<tool_call>get_weather<arg_key>days</arg_key><arg_value>1</arg_value>"
    assert parts(answer(open_model("glm-4.7"), f"</think>{cut}", tools=TOOLS)) == (None, cut, [])
    cut += "<arg_key>city</arg_key><arg_value>New"
    for rest, options in (" York", {"stop": " "}), ("<|observation|>", {}):
        stopped = answer(open_model("glm-4.7"), f"</think>{cut}{rest}", tools=TOOLS, **options)
        assert parts(stopped) == (None, cut, [])


def test_a_forgotten_tag_does_not_join_two_calls(open_model):
    for name, first, arguments in [
        ("qwen-xml", "<function=f>\n<parameter=a>\nb\n</function>\n", {"a": "b"}),
        ("glm-4.7", "f<arg_key>a</arg_key>", {}),
    ]:
        model = open_model(name)
        second = rendered(model, reasoning="Hm.", tool_calls=[WEATHER]).partition("</think>")[2]
        said = f"</think><tool_call>{first}</tool_call>{second}"
        assert answer(model, said, tools=TOOLS).tool_calls == [ToolCall("f", arguments), WEATHER]


def test_a_prompt_can_turn_thinking_off_or_begin_the_answer(open_model):
    template = FAMILIES["glm-4.7"].template.replace("<think>{% endif %}", "</think>{% endif %}")
    model, off = open_model("glm-4.7"), {"template_options": {"chat_template": template}}
    assert parts(answer(model, "a", **off)) == (None, "a", [])
    assert allows(model, "a", regex="a", **off)
    assert not allows(model, "<think>b</think>a", regex="a", **off)
    begun = [*ASK, {"role": "assistant", "reasoning": "Hm.", "content": "It"}]
    options = {"template_options": {"continue_final_message": True}}
    assert parts(answer(open_model("qwen"), " is", begun, **options)) == (None, " is", [])


def test_python_functions_are_tools_and_calls_go_back_into_the_history(open_model):
    def add(a: int, b: str):
        """Add.

        Args:
            a: One.
            b: Another.
        """

    model = open_model("glm-4.5")
    call = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n"
    call += "<arg_key>b</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
    first = answer(model, call, tools=[add], tool_choice=add)
    assert first.tool_calls == [ToolCall("add", {"a": 1, "b": "2"})]
    said = {"role": "assistant", "content": first.content, "tool_calls": first.tool_calls}
    [second] = model.chat([*ASK, said, {"role": "tool", "content": 3}], 1, tools=[add])
    prompt = model.tokenizer.decode(second.prompt_token_ids)
    assert prompt.startswith("add;") and call in prompt


ODD = Family(
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{% endfor %}ME:",
    "<end>",
    [],
)
OWN = {
    "start_anchor": "ME:",
    "fields": {
        "reasoning_content": {"open": "((", "close": "))"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)",
            "close": "!",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


def test_a_checkpoints_own_response_template_comes_first(open_model):
    for family in ODD, FAMILIES["qwen"]:
        model = open_model(family, response_template=OWN)
        assert parts(answer(model, "((a)) b @get{}!", tools=TOOLS)) == ("a", "b", [GET])
    model = open_model(ODD, response_template=OWN)
    assert allows(model, "((a))b", regex="b")
    with pytest.raises(Unsupported, match="cannot be required"):
        model.chat(ASK, tools=TOOLS, tool_choice="required")
    with pytest.warns(ArchzooWarning, match="version"):
        model = open_model("qwen", response_template={"version": 99})
        assert answer(model, "<think>a</think>b").content == "b"


def test_a_script_can_register_a_format(open_model):
    syntax = CallSyntax(call="@$name$arguments!")
    archzoo.register(ChatFormat(name="odd", markers=["ME:"], response_template=OWN, calls=syntax))
    try:
        [completion] = open_model(ODD, spelled=True).chat(ASK, tools=TOOLS, tool_choice="get")
    finally:
        archzoo.unregister()
    assert completion.tool_calls == [GET]
    with pytest.raises(BadRequest, match=r"\$name and then \$arguments"):
        CallSyntax(call="$arguments")


def test_where_markers_mislead_the_format_that_reads_the_templates_calls_wins(open_model):
    template = FAMILIES["qwen"].template + "{# <|start_header_id|> parameters #}"
    model = open_model(FAMILIES["qwen"]._replace(template=template))
    assert answer(model, CALL, tools=TOOLS).tool_calls == [GET]


def test_tools_that_cannot_work_are_refused(open_model, model):
    def untyped(a):
        pass

    qwen = open_model("qwen-xml")
    for options, message in [
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [{"function": {}}]}, "tool 0 must be"),
        ({"tools": [untyped]}, "docstring"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tools": [{"name": "a b"}]}, "spaces"),
        ({"tools": [{"name": "a", "parameters": {"type": "array"}}]}, "schema of an object"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "set"}, "get_weather, get"),
        ({"tools": TOOLS, "template_options": {"tools": TOOLS}}, "not both"),
        ({"tools": [{"name": "a", "parameters": {"allOf": []}}], "tool_choice": "a"}, "in tags"),
    ]:
        with pytest.raises(archzoo.ArchzooError, match=message):
            qwen.chat(ASK, 1, **options)
    with pytest.raises(BadRequest, match="tools need a conversation"):
        qwen.generate("a", tools=TOOLS)
    with pytest.raises(Unsupported, match="ignores tools"):
        model.chat(ASK, 1, tools=TOOLS)
    with pytest.raises(Unsupported, match="response template"):
        open_model(ODD).chat(ASK, 1, tools=TOOLS)


@pytest.mark.parametrize("name", ["qwen-xml", "llama3", "gemma4"])
def test_a_malformed_schema_of_a_required_tool_is_a_bad_request(open_model, name):
    strings = {"enum": 5}, {"minLength": "1"}, {"minLength": -1}, {"minLength": 3, "maxLength": 2}
    others = 5, {"type": 5}, {"anyOf": 5}, {"$ref": "#/a"}, {"type": "object", "required": [[]]}
    for schema in *({"type": "string"} | string for string in strings), *others:
        tool = {"name": "f", "parameters": {"properties": {"a": schema}, "required": ["a"]}}
        with pytest.raises(BadRequest, match="schema"):
            open_model(name).chat(ASK, 1, tools=[tool], tool_choice="f")


def test_without_markup_the_content_is_the_text(model):
    for completion in *model.chat(ASK, 8), *model.generate("<think>", 8):
        assert parts(completion) == (None, completion.text, [])
