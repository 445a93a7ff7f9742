"""Under one seed all samples are independent, and none depends on the rest of the batch."""

import pytest
import torch

from archzoo import Sampling

FLAT = {"temperature": 1e6, "ignore_eos": True}
"""The logits no longer count, so equal noise would give equal tokens."""


def distinct(completions):
    return len({tuple(completion.token_ids) for completion in completions})


@pytest.mark.parametrize("seed", [0, None])
def test_prompts_repeats_and_samples_all_differ(model, seed):
    prompts = [[3 + i % 10] for i in range(30)]
    assert distinct(model.generate(prompts, 5, seed=seed, n=2, **FLAT)) == 60
    own = [Sampling(max_new_tokens=5, seed=seed, **FLAT) for _ in prompts]
    assert distinct(model.generate(prompts, sampling=own)) == 30
    vectors = list(torch.randn(4, 2, 32, generator=torch.Generator().manual_seed(0)))
    assert distinct(model.generate(vectors * 2, 5, seed=seed, **FLAT)) == 8


def test_neither_the_order_nor_other_prompts_change_a_prompts_samples(model):
    def samples(prompts, **options):
        found = model.generate(prompts, 6, seed=7, **FLAT, **options)
        return [c.token_ids for c in found if c.prompt_token_ids == [3]]

    expected = samples([[3], [3], [3]])
    assert samples([[4], [3], [5], [3], [4], [3]]) == expected
    assert samples([[3]], n=3) == expected
    assert samples([[3]]) == expected[:1]


def test_repeats_with_options_of_their_own_can_change_places(model):
    short, long = (Sampling(max_new_tokens=count, seed=1, **FLAT) for count in (4, 6))
    first, second = model.generate([[3], [3]], sampling=[short, long])
    assert model.generate([[3], [3]], sampling=[long, short]) == [second, first]
    assert first.token_ids != second.token_ids[:4]
