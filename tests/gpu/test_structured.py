"""Grammars under CUDA graphs: masks are made on threads while the next step runs."""

import pytest

import archzoo
import draft_models
import tiny_models
from archzoo import Sampling
from engine_watch import assert_idle
from grammar_cases import PATTERN, assert_best_allowed, assert_follows, samplings
from tiny_models import assert_greedy, tokens

pytestmark = pytest.mark.gpu
CONFIG = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, draft = tmp_path_factory.mktemp("llama"), tmp_path_factory.mktemp("draft")
    reference = tiny_models.save(folder, tiny_models.byte_level(), **CONFIG)
    draft_models.save_near(draft, reference, tiny_models.byte_level())
    return folder, reference, draft


@pytest.mark.parametrize("drafted", [False, True], ids=["overlapped", "drafted"])
@pytest.mark.parametrize("cache_tokens", [32768, 512], ids=["roomy", "preempted"])
def test_64_constrained_requests_beside_free_ones(saved, drafted, cache_tokens):
    folder, reference, draft = saved
    sampled = samplings(temperature=1.0, top_k=50, seed=0) * 8
    options = [*sampled, *[Sampling(regex=PATTERN)] * 32, *[Sampling(max_new_tokens=40)] * 4]
    prompts = [tokens(56 + seed % 8, seed) for seed in range(len(options))]  # near a page's end
    loading = {
        "dtype": "float32",
        "cache_tokens": cache_tokens,
        "draft": draft if drafted else None,
    }
    with archzoo.load(folder, "cuda", **loading) as model:
        for _ in range(2):  # the second round replays the first one's graphs
            completions = model.generate(prompts, sampling=options)
            for pair in zip(completions, sampled, strict=False):
                assert_follows(*pair)
            for completion in completions[32:64]:
                assert_best_allowed(completion, model.tokenizer, reference)
            for completion in completions[64:]:
                assert_greedy(completion, reference)
        assert_idle(model)
        assert any(key[0] == "sample" for key, _ in model._engine.runner.graphs.captured)
        assert bool(model.stats().preemptions) == (cache_tokens == 512)
