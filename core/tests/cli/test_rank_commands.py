"""The commands on several ranks, and ranks that torchrun starts."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest

import tiny_models
from archzoo.cli import ranks

STAGES = ["--device", "cpu", "--pipeline-parallel", "2"]


@pytest.fixture
def run_on_two(run, local_ranks, monkeypatch):
    """As `run`, on two of the processes that are there already."""

    class Borrowed:
        def run(self, *job):
            return local_ranks.run(*job, count=2)

    monkeypatch.setattr(ranks, "LocalRanks", lambda size: nullcontext(Borrowed()))
    return run


def test_one_rank_reads_and_prints(run_on_two, checkpoint):
    for command, stdin in (["generate", "-"], b"hello"), (["chat"], b"hi\n/clear\nho\nhum\n"):
        name, *rest = *command, "--max-new-tokens", 6, "--temperature", 1, "--seed", 3
        alone = run_on_two(name, checkpoint, *rest, "--device", "cpu", stdin=stdin)
        assert alone[0] == 0
        assert run_on_two(name, checkpoint, *rest, *STAGES, stdin=stdin) == alone


def test_a_file_of_prompts_is_resumed_on_ranks(run_on_two, checkpoint, tmp_path):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "results.jsonl"
    prompts.write_text("one\ntwo\nthree\n")
    command = "generate", checkpoint, "--prompts", prompts, "--output", output, "--json"
    _, alone, _ = run_on_two(*command, "--max-new-tokens", 5, "--device", "cpu")
    output.write_text(output.read_text().splitlines(keepends=True)[1])
    status, out, err = run_on_two(*command, "--max-new-tokens", 5, *STAGES)
    assert (status, out) == (0, alone)
    assert "has 1 of the 3" in err
    assert len(output.read_text().splitlines()) == 3


def test_bench_runs_on_ranks(run_on_two, checkpoint):
    options = "--workload", "first-token", "--random-weights", "--json", "--tensor-parallel", 2
    status, out, _ = run_on_two("bench", checkpoint, "--device", "cpu", *options)
    assert status == 0
    assert json.loads(out)["results"][0]["archzoo"] > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hi", "--pipeline-parallel", 999], "use 1 to 2"),
        (["hi", "--tensor-parallel", 0], "positive integer"),
        (["hi" * 300, *STAGES], "256"),
        (["--prompts", "absent.txt", *STAGES], "cannot read absent.txt"),
    ],
)
def test_bad_input_gives_one_message(run_on_two, checkpoint, arguments, words):
    status, out, err = run_on_two("generate", checkpoint, *arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert words in err


def test_ctrl_c_ends_a_turn_and_a_killed_command_leaves_no_process(folder):
    def read_until(ending):
        seen = b""
        while not seen.endswith(ending):
            seen += (byte := process.stdout.read(1))
            assert byte, "the command has ended"

    tiny_models.edit_json(folder / "config.json", max_position_embeddings=10**6)
    endless = "--max-new-tokens", "100000", "--cache-tokens", "200000"
    command = sys.executable, "-m", "archzoo", "chat", folder, *STAGES, *endless
    keys, terminal = pty.openpty()
    with subprocess.Popen(
        command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            read_until(b"> ")
            for _ in range(2):
                os.write(keys, b"hello\n")
                assert process.stdout.read(1)
                process.send_signal(signal.SIGINT)
                read_until(b"\n> ")
            [other] = psutil.Process(process.pid).children()
        finally:
            process.kill()
            os.close(keys)
            os.close(terminal)
    with suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if other.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        other.kill()
        pytest.fail("the second rank has outlived the command")


def test_under_torchrun(model, folder):
    """Before, while and after the script has a process group of its own."""
    for file in folder.glob("tokenizer*"):  # it is slow to import
        file.unlink()
    script = Path(tiny_models.__file__).with_name("torchrun_script.py")
    ended = subprocess.run([sys.executable, script, folder, folder], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    expected = [[model.generate([[5, 6, 7]], 6)[0].token_ids] * 3, 2]
    for rank in range(2):
        assert json.loads((folder / f"{rank}.json").read_text()) == expected
