import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import archzoo
import tiny_models
from archzoo import ArchzooError
from archzoo.bench import workloads
from archzoo.bench.bandwidth import step_bytes
from archzoo.layers import looped


@pytest.fixture
def timed(monkeypatch):
    """A system that takes 10 us a prompt token and 2 ms a step, on a clock of its own."""
    clock, seen = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(workloads, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def generate(prompts, counts, options):
        seen.extend(map(tuple, prompts))
        clock.now += 1e-5 * sum(map(len, prompts)) + 2e-3 * (max(counts) - 1)

    def measure(name):
        figure = workloads.measure(workloads.workload(name), generate, 50000)
        assert len(set(seen)) == len(seen), "a repeated prompt would hit the prefix cache"
        return figure

    return measure


@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("first-token", 1.28),
        ("decode-1", 500),
        ("decode-32", 16000),
        ("prefill", 100000),
        ("rollouts", 32 * 8 * 256 / (0.096 + 0.51)),
        ("shared-prefix", 128 * 128 / (5.20192 + 0.254)),
    ],
)
def test_each_figure_follows_its_definition(timed, name, figure):
    assert timed(name) == pytest.approx(figure)


def test_the_offline_lengths_are_fixed():
    offline = workloads.workload("offline")
    assert len(offline.lengths) == 256 and offline.lengths[:2] == ((964, 494), (876, 1011))


def test_a_prompt_of_any_length_is_a_workload():
    load = workloads.workload("prefill-256")
    assert (load.lengths, load.figure) == (((256, 1),), "prompt")


@pytest.mark.parametrize("name", ["decode", "prefill-0", "decode-0", "decode-x", ""])
def test_an_unknown_workload_is_refused(name):
    with pytest.raises(ArchzooError, match="first-token"):
        workloads.workload(name)


def test_a_step_reads_active_experts_the_head_and_the_cache_but_not_the_embedding(tmp_path):
    tiny_models.save(tmp_path, model_type="olmoe", num_experts=4, num_experts_per_tok=1)
    block = 2 * 32 * 32 + 2 * 32 * 16 + 32 + 16 + 2 * 32 + 4 * 32 + 3 * 32 * 48
    cache = 2 * (128 + 257 / 2) * 2 * 16
    with archzoo.load(tmp_path, "cpu") as model:
        counted = step_bytes(model._engine.runner.model, workloads.workload("decode-1"))
    assert counted == 4 * (2 * block + 32 + 320 * 32 + cache)


@pytest.mark.parametrize("model_type", ["llama", "olmoe"])
def test_a_looped_block_is_read_as_often_as_it_runs(tmp_path, model_type):
    def counted(blocks, loops):
        tiny_models.save(folder := tmp_path / str(blocks), **config, num_hidden_layers=blocks)
        with archzoo.load(folder, "cpu") as model:
            module = model._engine.runner.model
            module.blocks.extend([looped(module.blocks[0]) for _ in range(loops)])
            return step_bytes(module, workloads.workload("decode-1"))

    config = {"model_type": model_type, "num_experts": 4, "num_experts_per_tok": 1}
    assert counted(1, loops=2) == counted(3, loops=0)


def test_zambas_shared_transformer_counts_as_much_as_a_copy_for_each_use(tmp_path):
    def counted(tied):
        config = {"model_type": "zamba2", "layers_block_type": ["hybrid"] * 3, "hidden_size": 32}
        config |= {"num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 64}
        (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": tied}))
        with archzoo.load(tmp_path, "cpu", random_weights=True, cache_tokens=64) as model:
            module = model._engine.runner.model
            assert (module.blocks[0].shared is module.blocks[2].shared) == tied
            return step_bytes(module, workloads.workload("decode-1"))

    assert counted(tied=True) == counted(tied=False)


def test_a_step_reads_each_requests_recurrent_state_once(tmp_path):
    config = {"model_type": "mamba", "hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"state_size": 8}))
    with archzoo.load(tmp_path, "cpu", random_weights=True, cache_tokens=64) as model:
        one, five = (
            step_bytes(model._engine.runner.model, workloads.workload(f"decode-{n}"))
            for n in (1, 5)
        )
    assert five - one == 4 * 2 * 64 * (8 + 3) * 4  # requests, blocks, channels, state and taps


def test_the_command_reports_both_systems_and_says_what_it_skipped(tmp_path):
    tiny_models.build().config.save_pretrained(tmp_path)
    options = "--random-weights --against transformers --json --device cpu"
    options += " --workload first-token --workload prefill"
    command = [sys.executable, "-c", "from archzoo.cli.main import main; main()", "bench"]
    result = subprocess.run(
        [*command, str(tmp_path), *options.split(), "--plot", str(tmp_path / "plot.png")],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    first, prefill = json.loads(result.stdout)["results"]
    assert first["speedup"] == pytest.approx(first["transformers"] / first["archzoo"])
    assert prefill["archzoo"] is None and "2001 tokens" in prefill["skipped"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
