"""`archzoo generate --prompts`."""

import json

import pytest

from archzoo import ArchzooError
from archzoo.cli import batch
from archzoo.cli.prompt_files import read_prompts
from archzoo.engine.engine import Engine

TEXTS = ["hello", ' "été", 日本\u2028 ', "42", "{name} is"]
OBJECTS = [{"id": i, "prompt": text} for i, text in enumerate(TEXTS)]
ENDS = ["--stop", "e", "--stop", "\ufffd", "--max-new-tokens", "6"]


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
        ("a.jsonl", "\n".join(json.dumps({"Text": text}, indent=1) for text in TEXTS)),
    ],
    ids=range(8),
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert [entry.prompt for entry in read_prompts(tmp_path / name, None)] == TEXTS


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.txt", "a\nété\n".encode("cp1252"), "line 2 is not utf-8"),
        ("a.txt", b" \n", "no prompts"),
        ("a.csv", b"prompt\na\n", "table"),
        ("a.jsonl", b'"a"\n\n{"prompt": "b', "line 3 is not JSON"),
        ("a.jsonl", b'"a"\n{"question": "b"}', "line 2 has the keys question.*--prompt-key"),
        ("a.jsonl", b'{"prompt": "a", "text": "b"}', "--prompt-key"),
        ("a.jsonl", b'{"prompt": null}', "line 1: a prompt is.*None"),
        ("a.jsonl", b"[" * 100_000, "not JSON"),
    ],
    ids=range(8),
)
def test_files_that_cannot_be_read(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ArchzooError, match=message):
        read_prompts(tmp_path / name, None)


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


def test_an_interrupted_run_resumes_with_nothing_lost_or_repeated(
    run, checkpoint, model, tmp_path, monkeypatch
):
    texts = [f"prompt {i % 20} {'x' * (i % 5)}" for i in range(30)]
    (path := tmp_path / "a.txt").write_text("\n".join(texts))
    output, step, steps = tmp_path / "out.jsonl", Engine.step, iter(range(15))
    command = "generate", checkpoint, "--prompts", path, "--output", output, "--cache-tokens", 96

    def interrupted(engine, client):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return step(engine, client)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", interrupted)
        assert run(*command, *ENDS)[0] == 130
    written = output.read_bytes()
    assert 2 < written.count(b"\n") < 30
    output.write_bytes(written[:-20])  # as a kill would leave it
    for _ in range(2):
        status, out, err = run(*command, *ENDS)
        assert (status, out) == (0, "") and "results already" in err
        records = map(json.loads, output.read_text().splitlines())
        assert sorted((r["index"], r["token_ids"]) for r in records) == [
            (i, c.token_ids) for i, c in enumerate(model.generate(texts, 6, stop=["e", "\ufffd"]))
        ]


def test_an_output_that_is_not_this_runs_is_left_alone(run, checkpoint, tmp_path):
    path, output = tmp_path / "a.txt", tmp_path / "out.jsonl"

    def refused(message, *options, output=output):
        before = output.read_bytes()
        status, _, err = run(
            "generate", checkpoint, "--prompts", path, "--output", output, *options
        )
        assert status == 2 and message in err and output.read_bytes() == before

    output.touch()
    path.write_text("a\n\n" + "b" * 300)
    refused("line 3: the prompt has 301 tokens")
    path.write_text("a")
    refused("not a result", output=path)
    with batch.results_file(output, [], ""):
        refused("another run")
    assert run("generate", checkpoint, "--prompts", path, "--output", output, *ENDS)[0] == 0
    refused("other options")
    refused("either a PROMPT", "hello")
    path.write_text("b\na")
    refused("other prompts", *ENDS)
