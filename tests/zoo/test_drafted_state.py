"""Speculation for models with recurrent state, whose rejected proposals must leave no trace."""

import os
import random
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

import archzoo
from archzoo import testing
from archzoo.engine.kv_cache.state_slots import StateSlots
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint
from draft_models import acceptance, insistent, poison
from engine_watch import PAGE, assert_idle, steps_of, under_way
from tensor_ranks import Threads, everywhere
from zoo import kit

STATEFUL = [
    name
    for name, family in kit.shipped().items()
    if family.examples and testing.keeps_state(testing.blueprint(family, family.examples[0]).module)
]
HOT = {"temperature": 3.0, "seed": 0, "logprobs": True, "ignore_eos": True}
"""The noise that draft and target share decides most tokens, so any draft is often right."""


@pytest.fixture
def saved(request, tmp_path):
    family = archzoo.architectures()[request.param]
    with TinyCheckpoint(family, family.examples[0], 0) as tiny:
        kit.build("llama", **kit.SIZES | {"vocab_size": tiny.raw["vocab_size"]}).save_pretrained(
            tmp_path
        )
        yield tiny.folder, tmp_path


def load(folder, draft=None, **options):
    options = {"device": "cpu", "max_length": 128, "cache_tokens": 512} | options
    model = poison(archzoo.load(folder, draft=draft, **options))
    return insistent(model) if draft else model


def prompts_of(*lengths):
    return [[token % 32 for token in kit.ids(length, length)] for length in lengths]


def assert_same(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert own.token_ids == other.token_ids
        kit.assert_close(torch.tensor(own.logprobs), torch.tensor(other.logprobs))


@pytest.mark.sample("qwen3_next")
@pytest.mark.parametrize("saved", STATEFUL, indirect=True)
def test_the_output_is_the_targets(saved):
    assert_drafts_change_nothing(saved)


@pytest.mark.gpu
@pytest.mark.parametrize("saved", STATEFUL, indirect=True)
def test_the_output_is_the_targets_under_graphs(saved):
    assert_drafts_change_nothing(saved, device="cuda", dtype="float32")


def assert_drafts_change_nothing(saved, **where):
    prompts, few = prompts_of(1, 15, 16, 33), HOT | {"logit_bias": {1: 50, 2: 50}}
    with load(saved[0], **where) as alone:
        expected = [alone.generate(prompts, 20, **options) for options in (HOT, few)]
    for draft, options, wanted in zip((saved[1], "ngram"), (HOT, few), expected, strict=True):
        with load(saved[0], draft, **where) as model:
            model._engine.loop.overlap = True
            assert_same(found := model.generate(prompts, 20, **options), wanted)
            assert_idle(model)
        assert 0.1 < acceptance(found) < 0.9


@pytest.mark.sample("5-lfm2")
@pytest.mark.parametrize("saved", ["lfm2"], indirect=True)
@pytest.mark.parametrize("slots", [2, 5, 9])
def test_few_slots_and_pages_leave_fewer_proposals(saved, slots):
    prompts = prompts_of(3, 15, 16, 33)
    with load(saved[0]) as alone, load(*saved, cache_tokens=128, max_batch_tokens=12) as model:
        scheduler = model._engine.scheduler
        scheduler.states = StateSlots(slots, scheduler.hasher)
        assert_same(model.generate(prompts, 40, **HOT), alone.generate(prompts, 40, **HOT))
        assert model.stats().accepted_tokens and model.stats().preemptions + (slots == 2)
        assert_idle(model)


@pytest.mark.parametrize("saved", ["lfm2"], indirect=True)
def test_a_state_inside_a_round_is_saved_for_the_prefix_cache(saved):
    with load(saved[0]) as alone, load(*saved, draft_tokens=5) as model:
        for prompt in prompts_of(*range(PAGE - 3, PAGE + 3)):
            [first] = model.generate([prompt], 30, **HOT | {"temperature": 30.0})
            assert acceptance([first]) > 0.5
            longer = [(prompt + first.token_ids)[: 2 * PAGE + 3]]
            with steps_of(model) as rows:
                assert_same(model.generate(longer, 4, **HOT), alone.generate(longer, 4, **HOT))
            assert rows[0] == 3


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["lfm2"], indirect=True)
@pytest.mark.parametrize("kind", ["model", "ngram"])
def test_requests_come_stop_and_are_aborted_while_rounds_and_plain_steps_take_turns(saved, kind):
    """Later prompts go on from the states that earlier answers have saved."""
    draw, started = random.Random(0), []
    options = HOT | {"logit_bias": dict.fromkeys((1, 2, 3), 50), "frequency_penalty": 0.1}
    draft = saved[1] if kind == "model" else kind
    with load(saved[0], draft, cache_tokens=160, max_batch_tokens=14) as model:
        loop = model._engine.loop
        loop.overlap = loop.backoff.enabled = True
        with ExitStack() as calls:
            for turn in range(16):
                prompts = prompts_of(14 + turn % 5)
                prompts += [seq.tokens.tolist() for seq in started[-3:-2] if len(seq.tokens) < 60]
                own = options | {"max_new_tokens": 24, "seed": turn}
                if turn % 3 == 2:
                    own |= {"stop_token_ids": [3], "min_new_tokens": 12}
                sequences, step = calls.enter_context(under_way(model, prompts, **own))
                started += sequences
                for credit, steps in (-9, draw.choice([2, 5, 9])), (9, draw.randint(2, 5)):
                    loop.backoff._credit = credit
                    for _ in range(steps):
                        step()
                    if turn % 4 == 3:
                        draw.choice(started[-3:]).done = True
        assert_idle(model)
        stats = model.stats()
    assert stats.preemptions and stats.cached_prompt_tokens
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    with load(saved[0]) as alone:
        for seq in (seq for seq in started if seq.generated):
            [scores] = alone.score([seq.tokens.tolist()], seq.prompt_length)
            kit.assert_close(torch.tensor(seq.logprobs), scores.logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["qwen3_next"], indirect=True)
def test_under_tensor_parallelism(saved):
    def work(model):
        return model.generate(prompts_of(3, 20), 20, **HOT)

    with load(saved[0]) as alone:
        found = everywhere(
            Threads(), 2, saved[0], lambda m: [c.token_ids for c in work(m)], draft=saved[1]
        )
        assert found == [c.token_ids for c in work(alone)]


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["nemotron_h"], indirect=True)
def test_a_plugins_kernel_needs_to_know_nothing_of_drafts(saved):
    """Triton chooses its interpreter when it is imported, so this takes a process of its own."""
    script = f"""
import archzoo
from archzoo import testing
def run(**draft):
    with archzoo.load({str(saved[0])!r}, "cpu", cache_tokens=128, max_length=64, **draft) as model:
        with testing.plugin_kernels(model):
            [found] = model.generate([[1, 2, 3]], 10, **{HOT!r})
    return found
plain, drafted = run(), run(draft={str(saved[1])!r})
assert 0 < drafted.accepted_tokens < drafted.drafted_tokens and drafted.token_ids == plain.token_ids
assert max(abs(a - b) for a, b in zip(drafted.logprobs, plain.logprobs)) < 1e-4
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


def assert_deterministic(saved, **where):
    def results(model, prompts):
        new = model.generate(prompts, 12, **HOT | {"temperature": 1.0})[-1]
        [scores] = model.score([prompts[-1] + new.token_ids], len(prompts[-1]))
        assert scores.logprobs.tolist() == new.logprobs, "decode and prefill differ"
        return new

    *others, prompt = prompts_of(1, 21, 70)
    with load(saved[0], deterministic=True, **where) as model:
        alone = results(model, [prompt])
        assert results(model, [*others, prompt[:66], prompt]) == alone
    with load(*saved, deterministic=True, max_batch_tokens=11, **where) as model:
        assert results(model, [*others, prompt]) == alone
        assert model.stats().accepted_tokens
    with load(saved[0], **where) as model:
        [scores] = model.score([prompt + alone.token_ids], len(prompt))
    gap = (scores.logprobs.cpu() - torch.tensor(alone.logprobs)).abs()
    assert gap.max() < 1e-4 if "dtype" not in where else gap.median() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("saved", STATEFUL, indirect=True)
def test_batches_chunks_saved_states_and_drafts_change_no_bit_if_deterministic(saved):
    assert_deterministic(saved)


@pytest.mark.gpu
@pytest.mark.parametrize("saved", STATEFUL, indirect=True)
def test_nor_on_a_gpu_in_16_bits(saved):
    assert_deterministic(saved, device="cuda", dtype="bfloat16")
