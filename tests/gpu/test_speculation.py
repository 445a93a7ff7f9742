"""Drafts under CUDA graphs, on the Triton kernels, against transformers on the CPU."""

from itertools import cycle
from types import SimpleNamespace

import pytest

import draft_models
import sampler_cases
from archzoo import Sampling
from draft_models import acceptance, prompts_of, rounds_of
from engine_watch import assert_idle, under_way
from tiny_models import assert_greedy

pytestmark = pytest.mark.gpu
KINDS = pytest.mark.parametrize("kind", ["model", "eagle"])
ON_GPU = {"device": "cuda", "dtype": "float32", "backend": "triton"}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return draft_models.save_pair(tmp_path_factory.mktemp("speculation"))


@KINDS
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


@KINDS
def test_requests_with_a_bias_penalties_or_a_bitmask_are_drafted_for(pair, kind):
    samplings = sampler_cases.samplings(14, 40)
    with pair.load(kind, **ON_GPU) as model:
        completions = model.generate(prompts_of(*range(3, 17)), sampling=samplings)
    sampler_cases.assert_best(completions, samplings, pair.target)
    assert all(c.drafted_tokens for c in completions) and acceptance(completions) > 0.1


@KINDS
def test_rounds_and_overlapped_steps_take_turns(pair, kind):
    with pair.load(kind, backs_off=True, **ON_GPU) as model, rounds_of(model) as rounds:
        backoff = model._engine.loop.backoff
        with under_way(model, prompts_of(3, 70, 20), max_new_tokens=150) as (sequences, step):
            for plain in cycle([70, 1, 5, 2]):
                for credit in [-9] * plain + [9, 9]:
                    backoff._credit = credit
                    step()
                if all(seq.done for seq in sequences):
                    break
    for seq in sequences:
        prompt, new = list(seq.request.prompt), seq.take_output().token_ids
        assert_greedy(
            SimpleNamespace(prompt_token_ids=prompt, token_ids=new, logprobs=None), pair.target
        )
    pair.assert_proposes(kind, rounds)


@KINDS
def test_deterministic_samples_in_16_bits_equal_the_targets_to_the_bit(pair, kind):
    options = ON_GPU | {"dtype": "bfloat16", "deterministic": True}
    common = {"max_new_tokens": 40, "seed": 3, "top_logprobs": 2}
    samplings = [Sampling(**common), Sampling(**common, temperature=0.6, top_k=5, n=2)]
    with pair.load(**options) as alone, pair.load(kind, **options) as model:
        completions = model.generate(prompts_of(3, 40), sampling=samplings)
        assert completions == alone.generate(prompts_of(3, 40), sampling=samplings)
    assert acceptance(completions) > 0.1


def test_ngram_proposals_are_verified_by_graphs(pair):
    samplings = sampler_cases.samplings(14, 40)
    with pair.load("ngram", draft_tokens=8, **ON_GPU) as model:
        greedy = model.generate(prompts_of(1, 15, 70), 100, logprobs=True)
        edited = model.generate(prompts_of(*range(200, 214)), sampling=samplings)
        assert any(shape.chained for _, shape in model._engine.runner.graphs.captured)
    for completion in greedy:
        assert_greedy(completion, pair.target)
    sampler_cases.assert_best(edited, samplings, pair.target)
    assert 0.1 < acceptance(greedy) < 1
