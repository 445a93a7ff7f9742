"""`archzoo generate --prompts`."""

import json

import pytest

import archzoo
import tiny_models
from archzoo import ArchzooError
from archzoo.cli.prompt_files import read_values
from archzoo.cli.rows import parse_rows

TEXTS = ["hello", ' "été", 日本\u2028 ', "42", "{name} is"]
OBJECTS = [{"id": i, "prompt": text} for i, text in enumerate(TEXTS)]


def read_prompts(path, key):
    return parse_rows(read_values(path), key, archzoo.Sampling(), chat=False)


def lines(values, end="\n"):
    return end.join(json.dumps(value, ensure_ascii=False) for value in values)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "name, text",
    [
        ("a.txt", "\n".join(TEXTS)),
        ("a", "\r\n \r\n".join(TEXTS) + "\r\n"),
        ("a.txt", "\r".join(TEXTS)),
        ("a.jsonl", lines(OBJECTS, "\r\n\r\n\ufeff")),
        ("a.jsonl.txt", lines(OBJECTS)),
        ("a.JSONL", lines(TEXTS)),
        ("a.json", json.dumps(OBJECTS, indent=2)),
        ("a.txt", json.dumps(TEXTS, indent=2)),
        ("a.txt", json.dumps(TEXTS)),
        ("a.jsonl", "\n".join(json.dumps({"Text": text}, indent=1) for text in TEXTS)),
    ],
    ids=range(10),
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert [entry.prompt for entry in read_prompts(tmp_path / name, None)] == TEXTS


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.txt", "a\nété\n".encode("cp1252"), r"is not UTF-8 \(in line 2\)"),
        ("a.txt", b" \n", "no prompts"),
        ("a.csv", b"prompt\na\n", "table"),
        ("a.jsonl", b'"a"\n\n{"prompt": "b', "line 3 is not JSON"),
        ("a.jsonl", b'"a"\n{"Question": "b"}', "line 2: it has the keys Question.*--prompt-key"),
        ("a.jsonl", b'{"prompt": "a", "text": "b"}', "--prompt-key"),
        ("a.jsonl", b'{"prompt": 3}', "line 1: a prompt is.*not 3"),
        ("a.txt", b'[\n"a",\n"b",\n', "line 1 is not JSON"),
        ("a.txt", b"['a', 'b']", "line 1 is not JSON"),
        ("a.jsonl", b'{"prompt": null}', "line 1: its prompt is null"),
        ("a.jsonl", b'{"prompt": "a", "top_p": NaN}', "top_p=nan"),
        ("a.txt", b"[]\n", "no prompts"),
        ("a.jsonl", b"[" * 100_000, "not JSON"),
    ],
    ids=range(13),
)
def test_files_that_cannot_be_read(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ArchzooError, match=message):
        read_prompts(tmp_path / name, None)


@pytest.mark.parametrize("text", ["[INST] a [/INST]", "[1] See", '["a", "b"] sorted is', "[x]"])
def test_text_that_starts_with_a_bracket_stays_text(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(f"{text}\nmore")
    assert [row.prompt for row in read_prompts(path, None)] == [text, "more"]


@pytest.mark.parametrize(
    "row, message",
    [
        ({"response_format": {"type": "yaml"}}, "response_format=.* is not supported"),
        ({"tool_choice": "required"}, "tool_choice='required' needs tools"),
        ({"num_beams": 4}, "num_beams=4"),
        ({"guided_json": {"type": "object"}}, "guided_json is not"),
        ({"images": ["a.png"]}, "images is not"),
        ({"sampling_params": {"temprature": 1}}, "temprature is not"),
        ({"url": "/v1/embeddings", "body": {}}, "url='/v1/embeddings'"),
        ({"body": {"model": "other"}}, "a run has one model"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_new_tokens twice"),
        ({"temperature": "hot"}, "temperature='hot'"),
        ({"system": "Be brief."}, "system needs the chat template"),
        ({"tools": [{}]}, "tools needs the chat template"),
    ],
)
def test_what_a_row_asks_for_is_never_dropped(tmp_path, row, message):
    first = {"body": {"model": "one", "prompt": "a"}}
    (path := tmp_path / "a.jsonl").write_text(lines([first, {"prompt": "a"} | row]))
    with pytest.raises(ArchzooError, match=f"line 2: .*{message}"):
        read_prompts(path, None)


@pytest.mark.parametrize(
    "text",
    ['["a"\n, "b"]', '["a", {"prompt": "b"}]', '[[5, 6], "b"]', '["a", {\n"text": "b"}]'],
)
def test_any_json_list_in_a_txt_is_json(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(text)
    assert [row.prompt for row in read_prompts(path, None)][1:] == ["b"]


@pytest.mark.parametrize(
    "row",
    [
        {"maxTokens": 3},
        {"max-tokens": 3, "options": {"A": "yes", "B": "no"}, "tools": ""},
        {"options": {"num_predict": 3}},
        {"generationConfig": {"maxOutputTokens": 3}},
    ],
)
def test_other_spellings_of_a_rows_options(tmp_path, row):
    (path := tmp_path / "a.jsonl").write_text(lines([{"prompt": "a"} | row]))
    assert read_prompts(path, None)[0].sampling.max_new_tokens == 3


def test_the_url_and_the_body_of_a_web_page_are_data(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines([{"url": "otters.html", "body": "Otters"}]))
    assert [row.prompt for row in read_prompts(path, "body")] == ["Otters"]


def test_a_column_of_choices_is_data(tmp_path):
    rows = [{"choices": ["a"]}, {"sampling_params": {"choices": ["a"]}}]
    (path := tmp_path / "a.jsonl").write_text(lines([{"prompt": "a"} | row for row in rows]))
    assert [row.sampling.choices for row in read_prompts(path, None)] == [None, ["a"]]


def test_rows_with_options_of_their_own(run, folder, tmp_path):
    template = "{{ extra }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"
    tiny_models.edit_json(folder / "tokenizer_config.json", chat_template=template)
    talk, system = [{"role": "user", "content": "hi"}], [{"role": "system", "content": "s"}]
    body = {"model": "m", "messages": talk, "max_completion_tokens": 3, "n": 2, "stream": False}
    body |= {"temperature": 1, "seed": 7, "response_format": {"type": "text"}, "stop": None}
    rows = [
        {"prompt": "a", "Max_Tokens": 2, "custom_id": "q1", "label": "x", "url": "a.html"},
        {"custom_id": "q2", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"text": "b", "sampling_params": {"logit_bias": {"9": 99}, "top_k": -1, "logprobs": 2}},
        {"messages": talk, "system": "s", "chat_template_kwargs": {"extra": "x"}},
        {"prompt": "c", "add_special_tokens": False, "temperature": 2, "do_sample": False},
    ]
    (path := tmp_path / "a.jsonl").write_text(lines(rows))
    out = run("generate", folder, "--prompts", path, "--max-new-tokens", 5, "--json")[1]
    model, results = archzoo.load(folder, cache_tokens=512), json.loads(out)
    expected = [
        *model.generate("a", 2),
        *model.chat(talk, 3, n=2, temperature=1, seed=7),
        *model.generate("b", 5, logit_bias={9: 99}, logprobs=True),
        *model.chat(system + talk, 5, template_options={"extra": "x"}),
        *model.generate("c", 5, add_special_tokens=False),
    ]
    assert [result["token_ids"] for result in results] == [c.token_ids for c in expected]
    named = [(result.get("custom_id"), result.get("sample")) for result in results]
    assert named[:4] == [("q1", None), ("q2", 0), ("q2", 1), (None, None)]
    assert results[3]["logprobs"] == pytest.approx(expected[3].logprobs, abs=1e-4)


def test_a_conversation_finishes_its_turn_and_a_cut_answer_is_marked(run, checkpoint, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines(["hi", [{"role": "user", "content": "hi"}]]))
    command = "generate", checkpoint, "--max-length", 110, "--min-new-tokens", 60
    _, out, err = run(*command, "--prompts", path, "--json")
    text, turn = (len(result["token_ids"]) for result in json.loads(out))
    assert text == 64 < turn and "2 of 2 answers were cut" in err
    assert f"after {turn} tokens by the end of the context" in run(*command, "hi", "--chat")[2]
    assert "cut short after 64 tokens by --max-new-tokens" in run(*command, "hi")[2]


def test_texts_ids_and_conversations(run, checkpoint, model, tmp_path):
    talk = [{"role": "user", "content": "hi"}]
    (path := tmp_path / "a.jsonl").write_text(lines([{"id": "x", "q": "hi"}, [5, 6], {"q": talk}]))
    command = "generate", checkpoint, "--prompts", path, "--prompt-key", "q", "--device", "cpu"
    status, out, err = run(*command, "--max-new-tokens", 5, "--json")
    expected = [*model.generate(["hi", [5, 6]], 5), *model.chat(talk, 5)]
    assert status == 0 and "3 of 3" in err
    assert [(r.get("id"), r["text"], r["token_ids"]) for r in json.loads(out)] == [
        (name, c.text, c.token_ids) for name, c in zip(["x", None, None], expected, strict=True)
    ]
    out = run(*command, "--max-new-tokens", 5, "--chat", "--deterministic")[1]
    assert json.loads(out.splitlines()[0])["token_ids"] == expected[2].token_ids
