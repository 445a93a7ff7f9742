"""The engine under CUDA graphs, with steps queued ahead, against transformers on the CPU."""

import random
import threading
from dataclasses import replace

import pytest
import torch

import archzoo
import sampler_cases
import tiny_models
from archzoo import ArchzooError, ArchzooWarning, Sampling
from archzoo.testing import poison_cache
from engine_watch import assert_all_free

pytestmark = pytest.mark.gpu
CONFIG = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIG |= {"max_position_embeddings": 2048}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny_models.save(folder, tiny_models.byte_level(), **CONFIG)


def load(saved, **options):
    return archzoo.load(saved[0], "cuda", **{"dtype": "float32", "cache_tokens": 32768} | options)


def requests(count, longest, seed=0):
    """Ragged prompts, many with a common start, and ragged numbers of new tokens."""
    draw = random.Random(seed)
    common = [draw.randrange(3, 259) for _ in range(longest)]
    prompts = [
        common[: draw.randrange(longest)] * (i % 2) + common[-draw.randint(1, 20) :][::-1]
        for i in range(count)
    ]
    samplings = [Sampling(max_new_tokens=draw.randint(1, 80), ignore_eos=True) for _ in prompts]
    return prompts, samplings


def regret(reference, completion):
    """For each new token, how far below the reference's best logit it lies."""
    ids = torch.tensor([completion.prompt_token_ids + completion.token_ids])
    logits = reference(ids).logits[0, len(completion.prompt_token_ids) - 1 : -1]
    return logits.amax(-1) - logits.gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]


def assert_greedy(reference, completions):
    assert max(regret(reference, completion).max() for completion in completions) < 2e-4


@pytest.mark.parametrize(
    ("count", "longest", "options"),
    [
        (1, 1500, {}),
        (300, 150, {}),
        (40, 300, {"cache_tokens": 1024, "max_batch_tokens": 100}),
    ],
    ids=["alone", "more than a batch", "preempted and chunked"],
)
def test_graphs_give_the_reference_tokens_with_nan_in_the_unused_cache(
    saved, count, longest, options
):
    with load(saved, **options) as model:
        engine = model._engine
        poison_cache(model)
        for seed in range(2):  # the second round replays the first one's graphs
            prompts, samplings = requests(count, longest, seed)
            completions = model.generate(prompts, sampling=samplings)
            assert [len(c.token_ids) for c in completions] == [s.max_new_tokens for s in samplings]
            assert_greedy(saved[1], completions)
        assert engine.runner.graphs.captured
        assert_all_free(engine.scheduler)


@pytest.mark.parametrize(("budget", "graphed"), [(8192, [3072]), (3000, [])])
def test_a_narrow_models_large_prefill_is_a_graph_if_its_padding_fits(saved, budget, graphed):
    with load(saved, max_batch_tokens=budget) as model:
        poison_cache(model)
        for seed, lengths in enumerate([(1500, 1400), (900, 1000, 1050)]):
            prompts = [tiny_models.tokens(length, length + seed) for length in lengths]
            assert_greedy(saved[1], model.generate(prompts, 4))
        shapes = [shape for _, shape in model._engine.runner.graphs.captured]
    assert [shape.rows for shape in shapes if shape.prefills] == graphed


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5_text",
        "lfm2",
        "nemotron_h",
        "granitemoehybrid",
        "kimi_linear",
        "deepseek_v3",
        "gpt_oss",
    ],
)
def test_states_latents_and_windows_in_a_crowd_under_graphs(tmp_path, name):
    example = archzoo.architectures()[name].examples[0]
    config = {**example, "vocab_size": 320, "max_position_embeddings": 2048, "model_type": name}
    saved = tmp_path, tiny_models.save(tmp_path, **config)
    with load(saved, cache_tokens=2048, max_batch_tokens=100) as model:
        poison_cache(model)
        prompts, samplings = requests(40, 150)
        for _ in range(2):  # the second round finds prefixes
            assert_greedy(saved[1], model.generate(prompts, sampling=samplings))
        assert model._engine.runner.graphs.captured
        assert_all_free(model._engine.scheduler)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8},
        {"temperature": 1.0, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
        {"temperature": 0.7, "repetition_penalty": 1.3, "logprobs": True},
        {"temperature": 1.0, "logprobs": True, "stop_token_ids": list(range(40))},
    ],
    ids=str,
)
def test_a_seed_gives_the_tokens_that_it_gives_on_the_cpu(saved, options):
    prompts, _ = requests(3, 30)
    with load(saved) as model, archzoo.load(saved[0], "cpu") as cpu:
        ours, expected = (m.generate(prompts, 20, seed=3, n=2, **options) for m in (model, cpu))
    assert [c.token_ids for c in ours] == [c.token_ids for c in expected]
    for one, other in zip(ours, expected, strict=True):
        assert (one.logprobs or []) == pytest.approx(other.logprobs or [], abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"cache_tokens": 1024, "max_batch_tokens": 100}], ids=str)
def test_bias_penalties_and_bitmasks_run_in_graphs(saved, options):
    samplings = sampler_cases.samplings(30, 70)
    with load(saved, **options) as model:
        for seed in range(2):
            completions = model.generate(requests(30, 100, seed)[0], sampling=samplings)
            sampler_cases.assert_best(completions, samplings, saved[1])
        modes = [key[1] for key, _ in model._engine.runner.graphs.captured]
    assert any(mode.masks for mode in modes)
    assert any(mode.edits and not mode.waits_for_host for mode in modes)


@pytest.mark.parametrize("config", [{}, {"model_type": "gemma2", "sliding_window": 70}], ids=str)
def test_sequences_that_share_prefixes_decode_with_cascade_attention(tmp_path, config):
    saved = tmp_path, tiny_models.save(tmp_path, **CONFIG, head_dim=64, **config)
    stems = [tiny_models.tokens(length, length) for length in (1500, 700, 3)]
    prompts = [stems[i % 3] + tiny_models.tokens(1 + i, i) for i in range(45)]
    samplings = [Sampling(max_new_tokens=2 + i, ignore_eos=True) for i in range(45)]
    with load(saved, max_batch_tokens=1024) as model:
        poison_cache(model)
        assert_greedy(saved[1], model.generate(prompts, sampling=samplings)[::4])
        assert any(shape.cascade for _, shape in model._engine.runner.graphs.captured)


def test_two_models_and_several_threads_share_the_gpu(saved):
    results = []

    def work(model, seed):
        prompts, samplings = requests(7, 100, seed)
        results.extend(model.generate(prompts, sampling=samplings))

    with load(saved) as first, load(saved) as second:
        threads = [
            threading.Thread(target=work, args=((first, second)[i % 2], i)) for i in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert first._engine.runner.graphs.captured and second._engine.runner.graphs.captured
    assert len(results) == 28
    assert_greedy(saved[1], results)


def test_a_stream_equals_generate_and_can_be_abandoned(saved):
    with load(saved) as model:
        next(model.stream("hello", 50, ignore_eos=True))
        [whole] = model.generate("hello", 50, ignore_eos=True)
        assert "".join(model.stream("hello", 50, ignore_eos=True)) == whole.text


def test_logits_that_overflow_are_an_error_and_the_model_recovers(saved):
    with load(saved) as model:
        row = model._engine.runner.model.embed.weight[7]
        row.fill_(torch.inf)
        with pytest.raises(ArchzooError, match="not finite"):
            model.generate([[5, 7]], 5)
        assert_greedy(saved[1], model.generate([[5, 6]], 20, logit_bias={7: -1e9}, ignore_eos=True))


def test_a_plugin_that_reads_the_host_runs_without_graphs(saved):
    llama = archzoo.architectures()["llama"]

    class Nosy(llama.entry_class):
        def logits(self, h):
            return super().logits(h) * (h.positions.min().item() >= 0)

    with load(saved, plugin=replace(llama, entry_class=Nosy)) as model:
        with pytest.warns(ArchzooWarning, match="CUDA graph"):
            completions = model.generate([[5, 6, 7]], 20, ignore_eos=True)
        assert_greedy(saved[1], completions)
    assert torch.randn(3, device="cuda").isfinite().all()
    with load(saved) as model:
        assert_greedy(saved[1], model.generate([[5, 6, 7]], 20, ignore_eos=True))
        assert model._engine.runner.graphs.captured


def test_close_gives_the_memory_back(saved):
    def cycle():
        with load(saved, cache_tokens=1 << 20) as model:
            prompts, samplings = requests(5, 400)
            model.generate(prompts, sampling=samplings)
        return model, torch.cuda.memory_reserved()

    (_, first), (_, second) = cycle(), cycle()
    assert second - first < 100 << 20  # the cache alone is 1 GiB


WINDOWED = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 70}
WINDOWED |= {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize("config", [{}, WINDOWED], ids=["plain", "windows and a draft"])
def test_flashinfer_under_graphs_is_as_accurate_as_triton(tmp_path, config):
    pytest.importorskip("flashinfer", reason="needs the flashinfer extra")
    saved = tmp_path, tiny_models.save(tmp_path, **CONFIG | config)
    options = {"dtype": "bfloat16", "max_batch_tokens": 500, "draft": tmp_path if config else None}
    prompts, samplings = requests(21, 300)
    regrets = {}
    for backend in "triton", "flashinfer":
        with load(saved, backend=backend, **options) as model:
            completions = model.generate(prompts, sampling=samplings)
            assert model._engine.runner.graphs.captured
        regrets[backend] = torch.cat([regret(saved[1], c) for c in completions])
    # A wrong token costs about 3; bfloat16 moves a logit by at most about 0.1.
    assert regrets["flashinfer"].max() < 0.2 and regrets["triton"].max() < 0.2
