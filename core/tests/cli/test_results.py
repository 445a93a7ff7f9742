"""`archzoo generate --output`: resuming, and leaving other files alone."""

import json
import os
import shutil
from pathlib import Path

import pytest

import tiny_models
from archzoo import Sampling
from archzoo.cli import fingerprint, results
from archzoo.cli.loading import Loading
from archzoo.cli.rows import parse_rows
from archzoo.engine.engine import Engine

ENDS = ["--stop", "e", "--stop", "\ufffd", "--max-new-tokens", "6"]
SEEDED = ["--temperature", "2", "--seed", "1"]
FORMAT_1 = {
    "greedy": "",
    "sampled": (
        "--temperature 0.5 --top-k 9 --top-p 0.9 --min-p 0.01 --repetition-penalty 1.1 --seed 3 "
        "--stop ~~ --ignore-eos --chat --dtype float32 --max-length 99"
    ),
}
"""The options with which 0.1.0 wrote the files in format_1/, from the model /models/tiny."""


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(run, output, tmp_path):
    """Runs rows; gives the exit status, the results in the rows' order, and stderr."""

    def batch(model, rows, *options):
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files = "--prompts", path, "--output", output, "--cache-tokens", 512, "--device", "cpu"
        before = output.read_bytes() if output.exists() else b""
        status, _, err = run("generate", model, *files, "--max-new-tokens", 6, *options)
        if status:
            assert output.read_bytes() == before
            return status, None, err
        found = map(json.loads, output.read_bytes().splitlines())
        return status, sorted(found, key=lambda result: result["index"]), err

    return batch


def retrain(folder, name="model.norm.weight"):
    with tiny_models.editing_weights(folder) as tensors:
        tensors[name][-1] += 1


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
    refused("is the file of prompts", output=path)
    with results._locked(output):
        refused("another run")
    assert run("generate", checkpoint, "--prompts", path, "--output", output, *ENDS)[0] == 0
    refused("other options")
    refused("either a PROMPT", "hello")
    path.write_text("b\na")
    refused("other prompts", *ENDS)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_prompts_file_is_refused_through_a_link(run, checkpoint, tmp_path, output, link):
    (path := tmp_path / "a.jsonl").write_text(before := '{"index": 0, "prompt": "a"}')
    link(path, output)
    status, _, err = run("generate", checkpoint, "--prompts", path, "--output", output)
    assert (status, path.read_text()) == (2, before) and "is the file of prompts" in err


@pytest.mark.parametrize(
    "data",
    [b'{"index": 0, "prompt": "a"}', b'{"index": 0, "label": "cut', b"notes", b"\0\0", b"[]\n"],
)
def test_a_file_without_a_line_end_is_not_taken_for_a_cut_result(batch, checkpoint, output, data):
    output.write_bytes(data)
    assert "is not a result" in batch(checkpoint, ["a"])[2]


@pytest.mark.parametrize("kept", [3, 30, 50, -1])
def test_a_first_result_that_was_cut_is_made_again(batch, checkpoint, output, kept):
    whole = batch(checkpoint, ["a"])[1]
    output.write_bytes(output.read_bytes()[:kept])
    assert batch(checkpoint, ["a", "b"])[1][:1] == whole
    assert sorted(os.listdir(output.parent)) == ["out.jsonl", "rows.jsonl"]


@pytest.mark.parametrize(
    "change",
    [
        retrain,
        lambda folder: tiny_models.edit_json(folder / "config.json", rms_norm_eps=0.1),
        lambda folder: (folder / "chat_template.jinja").write_text("a"),
    ],
    ids=["weights", "config", "template"],
)
def test_a_moved_model_resumes_and_a_changed_one_does_not(batch, folder, tmp_path, change):
    first = batch(folder, ["a"])[1]
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copyfile)
    (moved / "README.md").write_text("Notes")
    assert batch(moved, ["a", "b"])[1][:1] == first
    change(moved)
    assert "another model" in batch(moved, ["a", "b", "c"])[2]


def test_a_changed_adapter_or_base_is_noticed(folder, tmp_path):
    import torch
    from safetensors.torch import save_file

    def digests(seed):
        name, generator = "model.layers.0.self_attn.q_proj", torch.Generator().manual_seed(seed)
        shapes = {f"{name}.lora_A.weight": (2, 32), f"{name}.lora_B.weight": (32, 2)}
        tensors = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
        save_file(tensors, adapter / "adapter_model.safetensors")
        loadings = Loading(str(adapter)), Loading(str(folder), adapter=str(adapter))
        return set(map(fingerprint.fingerprint, loadings))

    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(folder)}
    tiny_models.edit_json(adapter / "adapter_config.json", **config)
    found = digests(0) | digests(0) | digests(1)
    retrain(folder)
    assert len(found | digests(1)) == 3


def test_one_changed_byte_anywhere_in_large_weights_is_noticed(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    size, found = (257 << 20) + 5, set()
    with (tmp_path / "pytorch_model.bin").open("wb", buffering=0) as file:
        for at in size - 1, 0, (130 << 20) + 54321:
            file.seek(at)
            file.write(b"1")
            found.add(fingerprint.fingerprint(Loading(str(tmp_path))))
    assert len(found) == 3


def test_the_digests_that_files_hold_stay_the_same(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").write_bytes(bytes(range(251)) * 40_000)
    sampling = Sampling(temperature=0.5, stop="a", seed=1)
    [row] = parse_rows([("", {"prompt": "a", "top_k": 3})], None, sampling, True)
    settings = results.Batch([row], Loading("m"), sampling, True).settings(row)
    checkpoint = fingerprint.fingerprint(Loading(str(tmp_path)))
    assert (checkpoint, settings) == ("d0a047bb4c7c", "d2818916139e")


def test_a_rows_changed_options_are_refused(batch, checkpoint):
    batch(checkpoint, [{"prompt": "a", "max_tokens": 2}])
    assert "other options" in batch(checkpoint, [{"prompt": "a", "max_tokens": 3}, "b"])[2]


def test_results_take_the_ids_that_their_rows_have_now(batch, checkpoint):
    old = batch(checkpoint, [{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "b"}])[1]
    new = batch(checkpoint, [{"id": 2, "prompt": "a"}, {"custom_id": "x", "prompt": "b"}, "c"])[1]
    assert [(r.get("id"), r.get("custom_id")) for r in new] == [
        (2, None),
        (None, "x"),
        (None, None),
    ]
    assert [r["token_ids"] for r in new[:2]] == [r["token_ids"] for r in old]


def test_seeded_repeats_depend_neither_on_order_nor_on_a_resume(batch, checkpoint, output):
    def by_id(rows):
        return {r["id"]: tuple(r["token_ids"]) for r in batch(checkpoint, rows, *SEEDED)[1]}

    rows = [{"id": f"q{number}", "prompt": "ab"[number % 2]} for number in range(7, 13)]
    whole = by_id(rows)
    assert len(set(whole.values())) == 6
    output.write_bytes(b"".join(output.read_bytes().splitlines(True)[1::3]))
    assert by_id(rows) == whole
    assert "has moved" in batch(checkpoint, rows[2:] + rows[:2], *SEEDED)[2]
    more = by_id([*rows, {"id": "q0", "prompt": "a"}])
    assert len(set(more.values())) == 7
    output.unlink()
    assert by_id(rows[::-1]) == whole
    output.unlink()
    by_id(rows[:3])
    assert by_id(rows) == whole


@pytest.mark.parametrize("name", FORMAT_1)
def test_a_file_of_format_1_resumes(batch, folder, output, monkeypatch, name):
    old = (Path(__file__).parent / "format_1" / f"{name}.jsonl").read_bytes()
    rows = [{"id": "a", "prompt": "hello"}, [5, 6], [{"role": "user", "content": "été"}], "new"]
    options, realpath = FORMAT_1[name].split(), os.path.realpath
    monkeypatch.setattr(
        results, "realpath", lambda path: "/models/tiny" if path == str(folder) else realpath(path)
    )
    output.write_bytes(old)
    os.utime(output, (0, 0))  # as if the weights had been copied since
    for count in 4, 5:
        assert len(batch(folder, [*rows, "more"][:count], *options)[1]) == count
        assert output.read_bytes().startswith(old)
    output.write_bytes(old)
    assert "other options" in batch(folder, rows, *options, "--top-k", 2)[2]
    if name == "greedy":
        tiny_models.save(folder, seed=1)
        os.utime(output, (0, 0))
        assert "other weights" in batch(folder, rows)[2]
        assert "other weights" in batch(folder, rows[:3])[2]


def test_a_run_that_fills_the_disk_resumes(run, batch, checkpoint, output, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    rows, limits = [str(number) for number in range(9)], resource.getrlimit(resource.RLIMIT_FSIZE)
    whole, record = batch(checkpoint, rows)[1], results.Batch.record
    output.unlink()

    def with_little_room(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
        return record(*arguments)

    command = "generate", checkpoint, "--prompts", tmp_path / "rows.jsonl", "--output", output
    with monkeypatch.context() as patch:
        patch.setattr(results.Batch, "record", with_little_room)
        try:
            status, _, err = run(*command, "--max-new-tokens", 6, "--device", "cpu")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and err.endswith(f"cannot write to {output}: File too large\n")
    assert output.stat().st_size == 500 and batch(checkpoint, rows)[1] == whole
