"""Bias, penalties and the bitmask, under everything that the engine does to a request."""

import pytest

import sampler_cases
from archzoo import ArchzooError
from engine_watch import PAGE, steps_of, under_way
from tiny_models import tokens


@pytest.mark.parametrize(
    "options",
    [{}, {"max_sequences": 2}, {"cache_tokens": 5 * PAGE, "max_batch_tokens": 7}],
    ids=["roomy", "slots reused", "chunked and preempted"],
)
def test_each_request_gets_its_own_options(load, reference, options):
    model, samplings = load(**options), sampler_cases.samplings(9)
    prompts = [tokens(2 + 3 * seed, seed) for seed in range(9)]
    sampler_cases.assert_best(model.generate(prompts, sampling=samplings), samplings, reference)
    assert bool(model.stats().preemptions) == ("cache_tokens" in options)


def test_counts_survive_the_release_of_the_cache(load):
    model, options = load(), {"frequency_penalty": 1.0, "repetition_penalty": 1.5}
    [expected] = model.generate([tokens(5)], 12, **options)
    with under_way(model, [tokens(5)], max_new_tokens=12, **options) as ([seq], step):
        while not seq.done:
            step(), step(), step(), model.release_cache()
    assert seq.tokens[5:].tolist() == expected.token_ids


def test_only_a_logits_processor_keeps_steps_from_overlapping(load):
    def behind(**options):
        """How many tokens were unread as each step began."""
        unread = []
        with (
            under_way(model, [tokens(5)], max_new_tokens=4, **options) as ([seq], step),
            steps_of(model, also=lambda: unread.append(len(seq.unread))),
        ):
            while not seq.done:
                step()
        return unread

    model = load()
    model._engine.loop.overlap = True
    assert behind(repetition_penalty=1.2, logit_bias={5: 1.0}, min_new_tokens=4) == [0, 1, 1, 1]
    assert behind(logits_processor=lambda ids, logits: logits) == [0, 0, 0, 0]


def test_min_new_tokens_holds_back_the_checkpoints_end_token(model):
    end = {model.tokenizer.eos_token_id: 50.0}
    for least in 0, 1, 5, 70:
        [completion] = model.generate([tokens(5)], logit_bias=end, min_new_tokens=least)
        assert len(completion.token_ids) == min(least + 1, 70)
    with pytest.raises(ArchzooError, match="min_new_tokens is more than max_new_tokens"):
        model.generate([tokens(5)], 3, min_new_tokens=4)
