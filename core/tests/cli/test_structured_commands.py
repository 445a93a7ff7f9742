"""The commands' schemas, system messages and template options, and how they show thinking."""

import json

import pytest

import archzoo
from archzoo.cli.terminal import plain
from archzoo.tokenizer.tokenizer import Tokenizer
from chat_formats import FAMILIES, save_tokenizer
from tiny_models import edit_json

SCHEMA = {"enum": [{"a": "é"}]}
TALK = [{"role": "system", "content": "s"}, {"role": "user", "content": "hi"}]


@pytest.fixture
def thinker(folder):
    """Its prompt opens the thinking, so under a grammar it thinks until it closes that."""
    save_tokenizer(folder, FAMILIES["qwen-xml"])
    edit_json(folder / "config.json", max_position_embeddings=4096)
    return folder


def test_generate_takes_each_kind_of_structure(run, checkpoint, tmp_path):
    (schema := tmp_path / "a.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    (grammar := tmp_path / "a.lark").write_bytes(b'\xef\xbb\xbfstart: a "b"\r\na: "a"\r\n')
    command = "generate", checkpoint, "a", "--cache-tokens", 512
    for given in schema, json.dumps(SCHEMA):
        assert json.loads(run(*command, "--json-schema", given)[1]) == {"a": "é"}
    assert run(*command, "--grammar", grammar) == (0, "ab\n", "")
    assert run(*command, "--regex", "x{70}")[1] == "x" * 70 + "\n"
    assert run(*command, "--choice", "yes", "--choice", "no")[1] in ("yes\n", "no\n")
    for options, message in [
        (["--json-schema", "{a"], "--json-schema is not valid JSON"),
        (["--json-schema", "absent.json"], "cannot read absent.json"),
        (["--system", "s"], "need --chat"),
        (["--chat", "--template-option", "a"], "KEY=VALUE"),
    ]:
        status, _, err = run(*command, *options)
        assert status == 2 and message in err


def test_the_system_message_and_template_options_reach_the_template(
    run, checkpoint, model, tmp_path
):
    [expected] = model.chat(TALK, 4, template_options={"speaker": False})
    options = "--system", "s", "--template-option", "speaker=false", "--max-new-tokens", 4
    command = "generate", checkpoint, "--chat", *options, "--cache-tokens", 512, "--json"
    assert json.loads(run(*command, "hi")[1])["prompt_token_ids"] == expected.prompt_token_ids
    (path := tmp_path / "a.jsonl").write_text(f'"hi"\n{json.dumps({"messages": TALK})}')
    results = json.loads(run(*command, "--prompts", path)[1])
    assert [result["token_ids"] for result in results] == [expected.token_ids] * 2


def test_chat_shows_thinking_apart_and_keeps_it_out_of_the_history(run, thinker, monkeypatch):
    asked, render = [], Tokenizer.render

    def noting(self, messages, *more):
        asked.append([message["content"] for message in messages])
        return render(self, messages, *more)

    monkeypatch.setattr(Tokenizer, "render", noting)
    options = "--choice", "yes", "--temperature", 1, "--seed", 0, "--cache-tokens", 4096
    status, out, err = run("chat", thinker, *options, stdin=b"one\ntwo\n")
    assert (status, out, asked[-1]) == (0, "yes\nyes\n", ["one", "yes", "two"])
    with archzoo.load(thinker, "cpu", cache_tokens=4096) as model:
        [first] = model.chat(
            [{"role": "user", "content": "one"}], choices=["yes"], temperature=1, seed=0
        )
    assert first.reasoning and err.startswith(plain(first.reasoning) + "\n\n")


def test_rows_take_a_response_format_and_a_tool_choice(run, thinker, tmp_path):
    with archzoo.load(thinker, "cpu", cache_tokens=64) as model:
        bias = {"logit_bias": {model.tokenizer.convert_tokens_to_ids("</think>"): 50}}
    rows = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"tools": [{"name": "f"}], "tool_choice": {"type": "function", "function": {"name": "f"}}},
        {},
    ]
    lines = (json.dumps({"messages": TALK} | bias | row) for row in rows)
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    out = run("generate", thinker, "--prompts", path, "--choice", "no", "--json")[1]
    schema, called, chosen = json.loads(out)
    assert json.loads(schema["content"]) == {"a": "é"} and chosen["content"] == "no"
    assert called["tool_calls"] == [{"name": "f", "arguments": {}}]
