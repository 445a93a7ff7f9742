"""Named templates, and OpenAI's message forms, against transformers on the form that it takes."""

import copy
import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

import tiny_models
from archzoo import BadCheckpoint, BadRequest, Unsupported
from archzoo.checkpoint.source import Source
from archzoo.tokenizer.tokenizer import Tokenizer
from tiny_models import edit_json

HI = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
ARGUMENTS, RESULT = {"city": "Zürich", "days": None}, {"celsius": 22, "rain": False}


def template(body):
    return "{% for m in messages %}<{{ m.role }}>" + body + "{% endfor %}"


def with_calls(arguments, content="{{ m.content }}"):
    loop = "{% for c in m.tool_calls %}{{ c.function.name }}" + arguments + "{% endfor %}"
    return template(content + loop)


PRINTS, ADDS = template("{{ m.content }}"), template("{{ '' + m.content }}")
STRINGS_ONLY = template("{{ m.content if m.content is string }}")
PARTS_ONLY = template("{% for part in m.content %}[{{ part.text }}]{% endfor %}")
TO_JSON = template("{{ m.content if m.content is string else m.content | tojson }}")
NAMED = {"default": PRINTS, "tool_use": "{{ tools | tojson }}" + PRINTS, "rag": "rag" + PRINTS}


def open_tokenizer(folder):
    return Tokenizer(Source(folder), {}, False)


@pytest.fixture
def folder(tmp_path):
    tiny_models.save_tokenizer(tmp_path, tiny_models.byte_level())
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return tmp_path


@pytest.fixture(scope="module")
def render(checkpoint):
    tokenizer = open_tokenizer(checkpoint)

    def render(text, messages, **options):
        before = copy.deepcopy(messages)
        rendered = tokenizer.render(messages, {"chat_template": text, **options})
        assert messages == before
        return rendered

    return render


@pytest.fixture(scope="module")
def theirs(checkpoint):
    apply = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template
    return lambda text, messages: apply(messages, chat_template=text, tokenize=False)


def call(arguments, **fields):
    function = {"name": "weather", "arguments": arguments}
    calls = [{"id": "1", "type": "function", "function": function}]
    return {"role": "assistant", "tool_calls": calls, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("form", ["files", "list", "list in chat_template.json"])
def test_named_templates(folder, form):
    reference = AutoTokenizer.from_pretrained(folder)
    reference.chat_template = NAMED
    reference.save_pretrained(folder, save_jinja_files=form == "files")
    assert (folder / "additional_chat_templates").exists() == (form == "files")
    if form.endswith(".json"):
        settings = folder / "tokenizer_config.json"
        listed = json.loads(settings.read_text())["chat_template"]
        edit_json(folder / "chat_template.json", chat_template=listed)
        edit_json(settings, drop=["chat_template"])
    ours = open_tokenizer(folder)
    assert ours.tokenizer.chat_template == NAMED
    for options in {}, {"tools": TOOLS}, {"chat_template": "rag"}:
        expected = reference.apply_chat_template(HI, tokenize=False, **options)
        assert ours.render(HI, options) == expected
    with pytest.raises(BadRequest, match="no chat template named 'tools'"):
        ours.render(HI, {"chat_template": "tools"})


def test_a_named_template_as_an_editor_saves_it(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/rag.jinja").write_bytes("é\r\n{{ 1 }}".encode("utf-16"))
    tokenizer = open_tokenizer(folder)
    assert tokenizer.render(HI, {"chat_template": "rag"}) == "é\n1"
    assert tokenizer.render(HI, {}) == "<s>user: hi<end>assistant:"


def test_a_template_of_the_wrong_type(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=[3])
    with pytest.raises(BadCheckpoint, match="chat_template must be"):
        open_tokenizer(folder).render(HI, {})


def test_tools_that_the_template_ignores_are_refused(render):
    assert render(PRINTS, HI, tools=[]) == "<user>hi"
    with pytest.raises(Unsupported, match="ignores tools"):
        render(PRINTS, HI, tools=TOOLS)
    with pytest.raises(Unsupported, match="ignores documents"):
        render(PRINTS, HI, documents=[{"text": "a"}])
    for options in {"tools": TOOLS}, {}:
        with pytest.raises(Unsupported, match="ignores tool_calls"):
            render(NAMED["tool_use"], [*HI, call({})], **options)


@pytest.mark.parametrize("role", ["system", "tool", "function", "User"])
def test_a_message_that_the_template_passes_over_is_refused(render, role):
    text = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}"
    with pytest.raises(BadRequest, match=f"ignores the role '{role}'"):
        render(text, [*HI, {"role": role, "content": "a"}])
    assert render(text, [*HI, {"role": role, "content": ""}]) == "hi"


def test_an_instruction_that_the_template_takes_only_at_the_start(render):
    text = "{{ messages[0].content if messages[0].role == 'system' }}"
    text += "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    first, later = ({"role": "system", "content": content} for content in ("first", "later"))
    assert render(text, [first, *HI]) == render(text, [first, *HI, first]) == "firsthi"
    for messages in [*HI, later], [first, later, *HI], [first, *HI, later | {"role": "developer"}]:
        with pytest.raises(BadRequest, match=r"ignores the system message at index [12]"):
            render(text, messages)
    assert render(PRINTS, [first, *HI, later]) == "<system>first<user>hi<system>later"


def test_openais_older_form_of_a_call_and_its_result(render):
    text = with_calls("{{ c['function'].arguments }}", "{{ m.content if m.role == 'tool' }}")
    messages = [
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "22"},
    ]
    assert render(text, [*HI, *messages]) == "<user><assistant>f{}<tool>22"


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize(
    ("text", "given", "taken"),
    [
        *((text, parts("a", "b"), "a\nb") for text in (PRINTS, ADDS, STRINGS_ONLY, TO_JSON)),
        (PRINTS, [{"type": "input_text", "text": "a"}], "a"),
        (PARTS_ONLY, parts("a", "b"), parts("a", "b")),
        (PARTS_ONLY, "a", parts("a")),
    ],
    ids=range(7),
)
def test_content_takes_the_templates_form(render, theirs, role, text, given, taken):
    expected = theirs(text, [{"role": role, "content": taken}])
    assert render(text, [{"role": role, "content": given}]) == expected


@pytest.mark.parametrize("result", [RESULT, [RESULT], [{"type": "sun"}], [], 22, 0.5, True, None])
@pytest.mark.parametrize("text", [PRINTS, ADDS, STRINGS_ONLY, TO_JSON], ids=range(4))
def test_a_tools_result_becomes_json(render, text, result):
    messages = [*HI, {"role": "tool", "content": result}]
    assert render(text, messages) == f"<user>hi<tool>{json.dumps(result)}"


def test_a_template_that_reads_a_result_gets_the_object(render):
    text = template("{% if m.content is mapping %}{{ m.content | dictsort | first | join('=') }}")
    text = text.replace("{% endfor %}", "{% endif %}{% endfor %}")
    assert render(text, [*HI, {"role": "tool", "content": RESULT}]) == "<user><tool>celsius=22"


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}], ids=str)
@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS)], ids=["object", "JSON"])
@pytest.mark.parametrize(
    ("text", "as_text", "no_content"),
    [
        (with_calls("{{ c.function.arguments | tojson }}"), False, ""),
        (with_calls("{{ c.function.arguments | items | map('join', '=') | join }}"), False, ""),
        (with_calls("{{ c.function.arguments }}"), True, ""),
        (with_calls("{{ '' + c.function.arguments }}", "{{ '' + m.content }}"), True, ""),
        (
            template(
                "{% if m.content is undefined %}{{ '' + m.tool_calls[0].function.arguments }}"
                "{% else %}{{ '' + m.content }}{% endif %}"
            ),
            True,
            None,
        ),
    ],
    ids=["tojson", "items", "printed", "added", "only without content"],
)
def test_a_call_takes_the_templates_form(
    render, theirs, text, as_text, no_content, arguments, content
):
    taken = json.dumps(ARGUMENTS, ensure_ascii=False) if as_text else ARGUMENTS
    expected = theirs(text, [*HI, call(taken, content=no_content)])
    assert "Zürich" in expected
    assert render(text, [*HI, call(arguments, **content)]) == expected


def test_a_template_that_prints_calls_only_beside_a_content_of_none(render):
    call_or_content = "m.tool_calls[0].function.arguments if m.content is none else m.content"
    text = "\n " + template(f"{{{{ {call_or_content} }}}}")
    messages = [*HI, call({"a": 1}, content=None), {"role": "tool", "content": {"b": 2}}]
    assert render(text, messages) == '\n<user>hi<assistant>{"a": 1}<tool>{"b": 2}'


def test_arguments_that_are_not_json(render):
    messages = [*HI, call('{"city": ')]
    assert render(with_calls("{{ c.function.arguments }}"), messages).endswith('{"city": ')
    with pytest.raises(BadRequest, match="weather must be a JSON object"):
        render(with_calls("{{ c.function.arguments | tojson }}"), messages)


def test_message_objects(render):
    types = pytest.importorskip("openai.types.chat")

    @dataclass
    class Turn:
        role: str
        content: str

    text = with_calls("{{ c.function.arguments | tojson }}", "{{ m.content }}{{ m | length }}")
    messages = [
        Turn("system", "a"),
        SimpleNamespace(role="user", content="b"),
        types.ChatCompletionMessage(**call('{"a": 1}')),
        types.ChatCompletionMessage(role="assistant", content="c"),
        types.ChatCompletionMessage(role="assistant", refusal="no"),
    ]
    expected = '<system>a2<user>b2<assistant>3weather{"a": 1}<assistant>c2<assistant>no3'
    assert render(text, messages) == expected


def test_a_developer_message_is_a_system_message_unless_the_template_knows_it(render):
    messages = [{"role": "developer", "content": "a"}]
    assert render(PRINTS, messages) == "<system>a"
    assert render(template("{{ m.role == 'developer' }}"), messages) == "<developer>True"


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"content": [*parts("a"), {"type": "image", "path": "a.png"}]}, "image"),
        ({"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, "image_url"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "input_audio"),
        ({"content": [{"video": "a.mp4"}]}, "video"),
        ({"content": [{"type": "otter"}]}, "otter"),
        ({"content": "a", "images": ["a.png"]}, "images"),
        ({"role": "tool", "content": [{"type": "image", "data": ""}]}, "image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("text", [PRINTS, PARTS_ONLY], ids=["strings", "parts"])
def test_what_is_not_text_is_refused_by_name(render, text, fields, name):
    with pytest.raises(Unsupported, match=f"'{name}'"):
        render(text, [{"role": "user"} | fields])


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"content": "a"}, "needs a role"),
        ({"role": "user", "content": {"a": 1}}, "a string or a list of parts"),
        ({"role": "user", "content": [{"type": "text", "text": 3}]}, "must hold a string"),
        ({"role": "tool", "content": {1j}}, "not JSON"),
        ({"role": "assistant", "tool_calls": "f"}, "must be a list"),
        ({"role": "assistant", "tool_calls": [{}]}, "must name a function"),
    ],
    ids=range(6),
)
def test_a_bad_message_is_named(render, message, words):
    with pytest.raises(BadRequest, match=f"message 1 of the conversation.* {words}"):
        render(PRINTS, [*HI, message])


@pytest.mark.parametrize(
    "content", ["Wait.", [{"type": "text", "text": "Wait."}]], ids=["text", "parts"]
)
def test_thinking_joins_the_content_of_a_call_if_the_template_refuses_both(render, content):
    shows = "({{ m.thinking }}){{ m.content }}"
    refuses = "{{ raise_exception('not both') if m.content and m.thinking }}" + shows
    said = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    said |= {"thinking": "Hm.", "reasoning": "Hm."}
    both = [said | {"content": content}]
    assert render(with_calls("", shows), both) == "<assistant>(Hm.)Wait.f"
    assert render(with_calls("", refuses), both) == "<assistant>()Hm.\nWait.f"
    assert render(with_calls("", refuses), [said]) == "<assistant>(Hm.)f"
