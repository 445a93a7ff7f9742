"""Proposals from a request's own text."""

import gc
import json
import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import archzoo
import draft_models
import sampler_cases
import tiny_models
from archzoo import Sampling
from archzoo.cli.main import app
from archzoo.engine.speculative.ngram import NgramIndex
from draft_models import acceptance, insistent, poison, prompts_of, rounds_of
from engine_watch import assert_idle, steps_of, under_way
from tensor_ranks import Threads, everywhere
from tiny_models import assert_greedy


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ngram")
    return folder, draft_models.save_target(folder)


def load(saved, **options):
    return poison(archzoo.load(saved[0], "cpu", **{"cache_tokens": 4096} | options))


def shared_suffix(tokens, end):
    return next((n for n in range(end) if tokens[end - 1 - n] != tokens[-1 - n]), end)


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=12), min_size=1, max_size=12))
def test_the_index_finds_what_a_search_of_the_whole_text_does(pieces):
    index, tokens = NgramIndex(), array("i")
    for number, piece in enumerate(pieces):
        tokens.extend(piece)
        if number % 4 == 1:  # as for two samples of one prompt
            index, other = index.fork(), index.fork()
            other.update(tokens[: -len(piece)] + array("i", piece[::-1]))
        index.update(tokens)
        matches = {end: shared_suffix(tokens, end) for end in range(1, len(tokens))}
        longest = max(matches.values(), default=0)
        assert index.matched >= (4 if longest >= 4 else 2) if longest >= 2 else not index.matched
        if index.matched:
            repeated = [tokens[end:] * 5 for end, n in matches.items() if n >= index.matched]
            assert index.continuation(tokens, 5) in [list(text[:5]) for text in repeated]


def test_the_index_stays_with_a_match_that_goes_on():
    text = [*range(20), 50, 6, 7, 8, 9, 60]
    index, tokens = NgramIndex(), array("i", text)
    for token in range(10):
        tokens.append(token)
        index.update(tokens)
    assert (index.matched, index.continuation(tokens, 3)) == (10, [10, 11, 12])


def test_a_new_token_costs_the_same_in_a_long_text():
    class Counting(list):
        reads = 0

        def __getitem__(self, at):
            found = super().__getitem__(at)
            self.reads += len(found) if isinstance(at, slice) else 1
            return found

    draw, index = random.Random(0), NgramIndex()
    index.update(tokens := Counting(draw.choices(range(8), k=50_000)))
    tokens.reads = 0
    for _ in range(100):
        tokens.append(draw.randrange(8))
        index.update(tokens)
    assert tokens.reads < 100 * 60


def test_the_samples_of_a_prompt_share_its_index_until_they_end(saved):
    with load(saved, draft="ngram") as model:
        proposer = model._engine.loop.proposer
        with under_way(model, prompts_of(200, 100), n=4, temperature=1.0) as (sequences, step):
            for _ in range(3):
                step()
            own = [len(proposer._indices[seq]._ends) for seq in sequences]
            assert len(proposer._prompts) == 2 and len(own) == 8 and max(own) < 20
        del sequences, step
        model.generate([[1]], 1)
        gc.collect()
        assert not proposer._prompts and not proposer._indices


@pytest.mark.parametrize("overlap", [False, True], ids=["sequential", "overlapped"])
@pytest.mark.parametrize(
    "options",
    [{"draft_tokens": 16}, {"cache_tokens": 112, "max_batch_tokens": 14}],
    ids=["roomy", "chunked and preempted"],
)
def test_greedy_output_is_the_targets(saved, options, overlap):
    prompts, counts = prompts_of(1, 15, 16, 17, 33, 5), [60, 40, 2, 1, 47, 29]
    samplings = [Sampling(max_new_tokens=count, logprobs=True) for count in counts]
    with insistent(load(saved, draft="ngram", **options)) as model, rounds_of(model) as rounds:
        model._engine.loop.overlap = overlap
        completions = model.generate(prompts, sampling=samplings)
        assert_idle(model)
    assert [len(c.token_ids) for c in completions] == counts
    for completion in completions:
        assert_greedy(completion, saved[1])
    assert 0.1 < acceptance(completions) < 1
    for tokens, proposed, _ in rounds:
        assert bytes([*tokens[-2:], proposed[0]]) in bytes(tokens)


@pytest.mark.slow
def test_samples_bias_penalties_and_bitmasks_are_the_targets(saved):
    samplings, prompts = sampler_cases.samplings(7, 40), prompts_of(*range(200, 207))
    seeded = {"temperature": 0.3, "seed": 3, "top_logprobs": 2, "n": 2}
    with (
        load(saved, deterministic=True) as alone,
        insistent(load(saved, draft="ngram", deterministic=True)) as model,
    ):
        sampled = model.generate(prompts_of(9), 30, **seeded)
        assert sampled == alone.generate(prompts_of(9), 30, **seeded)
    with insistent(load(saved, draft="ngram")) as model:
        completions = model.generate(prompts, sampling=samplings)
    sampler_cases.assert_best(completions, samplings, saved[1])
    assert acceptance(sampled) > 0 and acceptance(completions) > 0


def test_a_text_that_repeats_gets_ever_more_proposals(saved):
    with load(saved, draft="ngram", draft_tokens=8) as model, steps_of(model) as rows:
        [completion] = model.generate([[1, 2, 3]], 30, logit_bias={7: 100})
    assert completion.token_ids == [7] * 30
    assert rows == [3, 1, 1, 4, 8, 9, 6]


def test_tensor_ranks_propose_alike(saved):
    def work(model):
        return [(c.token_ids, c.accepted_tokens) for c in model.generate(prompts_of(3, 20), 40)]

    with load(saved, draft="ngram") as model:
        alone = work(model)
    assert any(accepted for _, accepted in alone)
    assert everywhere(Threads(), 2, saved[0], work, draft="ngram") == alone
    tiny_models.refused(saved[0], "pipeline_parallel", draft="ngram", pipeline_parallel=2)


def test_the_command_takes_it(tmp_path):
    tiny_models.save(tmp_path, tiny_models.byte_level())
    words = ["generate", str(tmp_path), "abab", "--device=cpu", "--json", "--regex=(ab){12}"]
    plain, drafted = (
        json.loads(CliRunner().invoke(app, words + more).stdout) for more in ([], ["--draft=ngram"])
    )
    assert drafted["text"] == plain["text"] == "ab" * 12
