import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

from archzoo import ArchzooError, Sampling
from tiny_models import VOCAB, logits_of, tokens

PROMPT = tokens(6)


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The probabilities that transformers samples from."""
    from transformers import generation

    logits = generation.TemperatureLogitsWarper(temperature)(None, logits[None])
    logits = generation.TopKLogitsWarper(top_k or VOCAB)(None, logits)
    logits = generation.TopPLogitsWarper(top_p)(None, logits)
    return generation.MinPLogitsWarper(min_p)(None, logits)[0].softmax(-1)


def assert_drawn_from(counts, probabilities):
    """Pearson's test, at about one chance in a million of failing a right sampler."""
    assert not counts[probabilities == 0].any()
    expected = probabilities * counts.sum()
    common = expected >= 5
    observed = torch.cat([counts[common], counts[~common].sum()[None]])
    expected = torch.cat([expected[common], expected[~common].sum()[None]])
    statistic = ((observed - expected).square() / expected.clamp(min=5)).sum()
    freedom = len(expected) - 1
    spread = 2 / (9 * freedom)  # Wilson and Hilferty's approximation
    assert statistic < freedom * (1 - spread + 4.75 * math.sqrt(spread)) ** 3
    assert counts[probabilities * counts.sum() > 15].all()


def counted(ids, size=VOCAB):
    return torch.bincount(torch.tensor(ids), minlength=size)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 2.0, "top_k": 7},
        {"temperature": 0.5, "top_k": 10**12},
        {"temperature": 0.5, "top_p": 0.6},
        {"temperature": 0.7, "min_p": 0.2},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.5},
        {"temperature": 0.6, "top_k": 30, "top_p": 0.9, "min_p": 0.15},
    ],
    ids=str,
)
def test_samples_follow_transformers_distribution(model, reference, options):
    samples = model.generate([PROMPT], 1, n=1500, seed=0, **options)
    probabilities = filtered(logits_of(reference, PROMPT)[-1], **options)
    assert_drawn_from(counted([sample.token_ids[0] for sample in samples]), probabilities)


def test_draws_are_independent_from_step_to_step(model):
    def level(ids, logits):
        return torch.full_like(logits, -torch.inf).index_fill(1, torch.arange(4), 0)

    options = {"temperature": 1.0, "seed": 0, "logits_processor": level, "ignore_eos": True}
    samples = model.generate([PROMPT], 30, n=40, **options)
    pairs = [4 * a + b for sample in samples for a, b in list(pairwise(sample.token_ids))[::2]]
    assert_drawn_from(counted(pairs, 16), torch.full((16,), 1 / 16))


@pytest.mark.parametrize(
    "options",
    [{"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1.0}, {"temperature": 1e-300}],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(model, options):
    expected = model.generate([PROMPT], 10)
    assert model.generate([PROMPT], 10, **{"temperature": 1e300} | options) == expected


def test_bias_and_penalties_come_before_the_processor(model, reference):
    from transformers import RepetitionPenaltyLogitsProcessor

    seen = []
    [completion] = model.generate(
        [PROMPT],
        12,
        logit_bias={7: 9.0, PROMPT[0]: -1.0, 9: -math.inf},
        repetition_penalty=1.3,
        presence_penalty=0.4,
        frequency_penalty=0.7,
        logprobs=True,
        logits_processor=lambda ids, logits: seen.append((ids, logits.clone())) or logits,
    )
    assert len(seen) == 12 and completion.token_ids.count(7) > 2
    for step, (ids, logits) in enumerate(seen):
        assert ids.tolist() == [PROMPT + completion.token_ids[:step]]
        raw = logits_of(reference, ids[0].tolist())[-1]
        bias = torch.zeros(VOCAB)
        bias[[7, PROMPT[0], 9]] = torch.tensor([9.0, -1.0, -math.inf])
        expected = RepetitionPenaltyLogitsProcessor(1.3)(ids, (raw + bias)[None])
        for token, times in Counter(completion.token_ids[:step]).items():
            expected[0, token] -= 0.4 + 0.7 * times
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        token = completion.token_ids[step]
        assert token == expected.argmax()
        assert completion.logprobs[step] == pytest.approx(
            raw.log_softmax(-1)[token].item(), abs=1e-4
        )


def test_transformers_own_processors_work(model, reference):
    from transformers import LogitsProcessorList, NoRepeatNGramLogitsProcessor

    processors = LogitsProcessorList([NoRepeatNGramLogitsProcessor(1)])
    [ours] = model.generate([PROMPT], 30, logits_processor=processors, ignore_eos=True)
    theirs = reference.generate(torch.tensor([PROMPT]), max_new_tokens=30, no_repeat_ngram_size=1)
    assert PROMPT + ours.token_ids == theirs[0].tolist()


def test_a_seed_gives_the_same_sample_in_any_company(model):
    own = Sampling(max_new_tokens=12, temperature=1.0, top_p=0.95, seed=5)
    [alone] = model.generate([PROMPT], sampling=own)
    others = [Sampling(), Sampling(temperature=2.0, top_k=3, n=2, logit_bias={4: 1.0})]
    together = model.generate([tokens(30), tokens(3), PROMPT], sampling=[*others, own])
    assert together[3] == alone
    assert together[0] == model.generate([tokens(30)])[0]
    assert [len(c.prompt_token_ids) for c in together] == [30, 3, 3, 6]


def test_seeds_and_samples_differ(model):
    seeds = 0, 1, -1, 2**32, 2**100, None, None
    samplings = [Sampling(max_new_tokens=8, temperature=1.0, n=2, seed=seed) for seed in seeds]
    samples = model.generate([PROMPT] * len(seeds), sampling=samplings)
    assert len({tuple(sample.token_ids) for sample in samples}) == 2 * len(seeds)


def test_without_a_seed_torchs_own_decides(model):
    def sample():
        return model.generate([PROMPT], 8, temperature=1.0)

    torch.manual_seed(0)
    first, second = sample(), sample()
    torch.manual_seed(0)
    assert first == sample() != second


def test_numpy_values_and_sets_are_taken(model):
    options = {"stop_token_ids": {np.int64(7)}, "logit_bias": {np.int64(7): np.float32(99)}}
    [completion] = model.generate([PROMPT], np.int64(3), seed=np.int64(1), **options)
    assert (completion.token_ids, completion.finish_reason) == ([7], "stop")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", -1),
        ("max_new_tokens", 1.5),
        ("max_new_tokens", True),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", "hot"),
        ("n", 0),
        ("top_k", -1),
        ("top_p", 0),
        ("top_p", 1.5),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", math.nan),
        ("seed", 0.5),
        ("stop", ""),
        ("stop", [3]),
        ("stop_token_ids", 3),
        ("stop_token_ids", "12"),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", [VOCAB]),
        ("logit_bias", {VOCAB: 1.0}),
        ("logit_bias", {3: math.nan}),
        ("logit_bias", {3: math.inf}),
        ("logit_bias", {3: 1e39}),
        ("logit_bias", {3: 10**400}),
        ("logit_bias", {3: None}),
        ("logits_processor", 3),
        ("logits_processor", lambda ids, logits: None),
        ("logits_processor", lambda ids, logits: logits[:, :5]),
        ("logprobs", -5),
        ("sampling", {"temperature": 1.0}),
        ("sampling", [Sampling(), Sampling()]),
        ("do_sample", True),
    ],
    ids=lambda value: "function" if callable(value) else str(value)[:24],
)
def test_a_senseless_option_is_refused_by_name(model, name, value):
    with pytest.raises(ArchzooError, match=name):
        model.generate([PROMPT], **{name: value})


def test_options_and_a_sampling_object_do_not_mix(model):
    with pytest.raises(ArchzooError, match="either sampling= or temperature"):
        model.generate([PROMPT], sampling=Sampling(), temperature=1.0)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 3, "top_p": 0.5}], ids=str)
def test_banning_every_token_is_an_error(model, options):
    with pytest.raises(ArchzooError, match="every token is banned"):
        model.generate([PROMPT], logit_bias=dict.fromkeys(range(VOCAB), -math.inf), **options)
