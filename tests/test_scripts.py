"""The example scripts and the load test, run on a tiny model."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tiny_models

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    tiny_models.save(tmp_path, tiny_models.byte_level())

    def run(script, options=""):
        monkeypatch.setattr("sys.argv", [script, str(tmp_path), *options.split()])
        try:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        except SystemExit as stopped:
            assert not stopped.code, capsys.readouterr().out
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_grpo_learns_and_its_rollouts_agree_with_its_trainer(run):
    out = run("examples/grpo.py", "--steps 20 --samples 32 --learning-rate 0.05")
    steps = [tuple(map(float, found)) for found in re.findall(r"reward (\S+), gap (\S+)", out)]
    assert len(steps) == 20 and max(gap for _, gap in steps) < 1e-4
    assert steps[-1][0] > 5 * steps[0][0] > 0


def test_steering_changes_the_text_and_leaves_no_trace(run):
    out = run("examples/steering.py", "--strength 4")
    texts = dict(line.split(": ", 1) for line in out.splitlines())
    assert texts["before"] == texts["after"] != texts["steered"]


@pytest.mark.slow
def test_post_training_speed(run, tmp_path):
    tiny_models.build(max_position_embeddings=1024).config.save_pretrained(tmp_path)
    out = run("scripts/post_training_speed.py", "--device cpu --batch 2 --adapters 2")
    assert re.fullmatch(r"decode-1, steered: .*%.*\ndecode-2, 2 adapters of rank 16: .*%.*\n", out)


def test_under_load(run):
    sizes = "--runs 4 --requests 100 --tokens 200"
    out = run("scripts/under_load.py", f"--device cpu --only repeat,crowd,score,queue {sizes}")
    for finding in "1 distinct from 4", "0 lost, 0 pages leaked", "200 tokens in", "each of 100":
        assert finding in out


@pytest.mark.slow
def test_server_load(tmp_path):
    def run(*arguments):
        script = sys.executable, ROOT / "scripts/server_load.py", "--device=cpu", "--clients=4"
        return subprocess.check_output([*script, *arguments], text=True)

    tiny_models.save(tmp_path / "whole", tiny_models.byte_level())
    assert "'refused': 10, 'right': 80}" in run("soak", tmp_path / "whole", "--requests=100")
    tiny_models.build().config.save_pretrained(tmp_path / "shape")
    sizes = "--prompt-tokens=8", "--new-tokens=8", "--rounds=1"
    assert "% of streamed" in run("speed", tmp_path / "shape", "--random-weights", *sizes)
