"""Drafts under CUDA graphs, on the Triton kernels, against transformers on the CPU."""

import pytest

import draft_models
import sampler_cases
from archzoo import Sampling
from draft_models import acceptance, prompts_of, rounds_of
from engine_watch import assert_idle
from tiny_models import assert_greedy

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kind", ["model", "eagle"])]
ON_GPU = {"device": "cuda", "dtype": "float32", "backend": "triton"}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return draft_models.save_pair(tmp_path_factory.mktemp("speculation"))


def test_greedy_output_is_the_targets_and_every_pass_is_a_graph(pair, kind):
    lengths, counts = (1, 15, 31, 32, 33, 70, 5), [60, 20, 2, 1, 17, 40, 29]
    for options in {}, {"cache_tokens": 256, "max_batch_tokens": 24}:
        with pair.load(kind, **ON_GPU, **options) as model, rounds_of(model) as rounds:
            completions = model.generate(prompts_of(12, seed=1), 50)
            for logprobs in False, True:
                samplings = [Sampling(max_new_tokens=n, logprobs=logprobs) for n in counts]
                completions += model.generate(prompts_of(*lengths), sampling=samplings)
            assert_idle(model)
            graphs = model._engine.runner.graphs.captured
            assert {key[1] for key, _ in graphs if key[0] == "draft"} >= {0, 1, 2}
            assert any(shape.chained for key, shape in graphs if key[0] == "forward")
        for completion in completions:
            assert_greedy(completion, pair.target)
        pair.assert_proposes(kind, rounds)
        assert 0.1 < acceptance(completions) < 1


def test_requests_with_a_bias_penalties_or_a_bitmask_are_drafted_for(pair, kind):
    samplings = sampler_cases.samplings(14, 40)
    with pair.load(kind, **ON_GPU) as model:
        completions = model.generate(prompts_of(*range(3, 17)), sampling=samplings)
    sampler_cases.assert_best(completions, samplings, pair.target)
    assert all(c.drafted_tokens for c in completions) and acceptance(completions) > 0.1


def test_deterministic_samples_in_16_bits_equal_the_targets_to_the_bit(pair, kind):
    options = ON_GPU | {"dtype": "bfloat16", "deterministic": True}
    common = {"max_new_tokens": 40, "seed": 3, "top_logprobs": 2}
    samplings = [Sampling(**common), Sampling(**common, temperature=0.6, top_k=5, n=2)]
    with pair.load(**options) as alone, pair.load(kind, **options) as model:
        completions = model.generate(prompts_of(3, 40), sampling=samplings)
        assert completions == alone.generate(prompts_of(3, 40), sampling=samplings)
    assert acceptance(completions) > 0.1
