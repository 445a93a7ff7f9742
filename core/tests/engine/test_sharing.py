"""Calls that share an engine: fairness between them, its counters, threads and forks."""

import logging
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import pytest

import archzoo
import tiny_models
from archzoo import ArchzooError, EngineDead
from archzoo.engine.sequence import Client
from engine_watch import PAGE, assert_idle, sequence_of, steps_of, under_way
from tiny_models import assert_greedy, logits_of, tokens

GREEDY = {"ignore_eos": True, "logprobs": True}


@pytest.mark.parametrize(
    ("options", "prompts"),
    [
        ({"max_sequences": 4}, 4),
        ({"max_batch_tokens": 4}, 8),
        ({"cache_tokens": 6 * PAGE}, 8),
        ({"max_sequences": 1}, 1),
    ],
    ids=["every row", "the whole budget", "every page", "the only row"],
)
def test_a_short_call_overtakes_a_long_one_that_holds(load, reference, options, prompts):
    model, long = load(**options), [tokens(3, seed) for seed in range(prompts)]
    with under_way(model, long, max_new_tokens=60, ignore_eos=True) as (sequences, step):
        for _ in range(6):
            step()
        with steps_of(model) as rows:
            assert_greedy(model.generate([tokens(20)], 3, **GREEDY)[0], reference)
        assert len(rows) < 30 and not any(seq.done for seq in sequences)
        while model._engine.busy:
            step()
    for ids in (seq.tokens.tolist() for seq in sequences):
        assert logits_of(reference, ids)[2:-1].argmax(-1).tolist() == ids[3:] and len(ids) == 63


def test_a_long_prompt_leaves_room_in_its_steps_for_a_short_call(load):
    model = load(max_batch_tokens=8)
    with under_way(model, [tokens(200)], max_new_tokens=1) as ([seq], step):
        step()
        model.generate([[3, 4]], 2)
        assert seq.computed < 40


def test_calls_that_take_turns_are_seldom_preempted(load):
    model = load(max_sequences=1)
    with (
        under_way(model, [[3]], max_new_tokens=120, ignore_eos=True) as (_, step),
        under_way(model, [[4]], max_new_tokens=120, ignore_eos=True),
    ):
        while model._engine.busy:
            step()
    assert 2 <= model.stats().preemptions <= 8


def test_long_prompts_that_take_turns_are_not_computed_again_and_again(load):
    model = load(cache_tokens=66 * PAGE, max_length=2000)
    with (
        under_way(model, [tokens(1000)], max_new_tokens=40, ignore_eos=True) as (_, step),
        under_way(model, [tokens(1000, 1)], max_new_tokens=40, ignore_eos=True),
    ):
        while model._engine.busy:
            step()
    assert model.stats().preemptions == 0


def test_a_short_call_overtakes_two_long_ones_that_take_turns(load):
    model = load(max_sequences=1)
    with (
        under_way(model, [[3]], max_new_tokens=200, ignore_eos=True) as (_, step),
        under_way(model, [[4]], max_new_tokens=200, ignore_eos=True),
    ):
        while model.stats().preemptions < 4:
            step()
        with steps_of(model) as rows:
            model.generate([[5]], 2)
    assert len(rows) < 24


def test_a_stream_of_new_calls_does_not_starve_a_preempted_one(load):
    model, short = load(max_sequences=1), []
    with ExitStack() as calls:
        [long], step = calls.enter_context(
            under_way(model, [[3]], max_new_tokens=40, ignore_eos=True)
        )
        for _ in range(200):
            short = [seq for seq in short if not seq.done]
            if len(short) < 2:
                short += calls.enter_context(under_way(model, [[4]], max_new_tokens=4))[0]
            step()
            if long.done:
                break
        assert long.done and model.stats().preemptions


def test_a_call_that_shares_the_running_prefix_preempts_nothing(load):
    model, document = load(cache_tokens=16 * PAGE), tokens(10 * PAGE)
    prompts = [[*document, question] for question in (3, 4, 5)]
    with under_way(model, prompts, max_new_tokens=12, ignore_eos=True) as (_, step):
        step(), step()
        model.generate([[*document, 6]], 3)
    assert model.stats().preemptions == 0


def test_a_step_does_not_look_at_every_waiting_call(load):
    class Watched(Client):
        def __hash__(self):
            seen.add(id(self))
            return id(self)

    model, clients, seen = load(max_sequences=2), [Watched() for _ in range(100)], set()
    for client in clients:
        model._engine.add([sequence_of(1, 2).request], client)
    seen.clear()
    for _ in range(4):
        model._engine.step(Client())
    assert len(seen) < 10
    for client in reversed(clients):
        model._engine.disconnect(client)


def test_stats_count_tokens_and_show_the_queue(load):
    model = load(max_sequences=2, cache_tokens=8 * PAGE)
    for _ in range(2):
        model.generate([tokens(PAGE + 4)], 3, ignore_eos=True)
    totals = {"prompt_tokens": 2 * PAGE + 8, "cached_prompt_tokens": PAGE, "generated_tokens": 6}
    assert model.stats() == archzoo.Stats(steps=6, **totals)
    with under_way(model, [[3], [4], [5]], max_new_tokens=9) as (_, step):
        step()
        stats = model.stats()
    assert (stats.running, stats.waiting, stats.kv_cache_usage) == (2, 1, 0.25)
    assert (model.stats().running, model.stats().waiting) == (0, 0)


def test_the_logger_tells_of_loading_and_preemption(load, caplog):
    with caplog.at_level(logging.DEBUG, "archzoo"):
        load(cache_tokens=2 * PAGE).generate([[3], [4]], 30, ignore_eos=True)
    for words in "KV cache of 32 tokens", "loaded ", "preempted request 1":
        assert words in caplog.text


@pytest.mark.parametrize(
    "options", [{"max_sequences": 0}, {"max_sequences": 257}, {"cache_fraction": 1}], ids=str
)
def test_senseless_sizes_are_refused(checkpoint, options):
    tiny_models.refused(checkpoint, *options, **options)


def test_calls_that_could_never_fit_are_refused_at_once(load, monkeypatch):
    model = load()
    with pytest.raises(ArchzooError, match=r"\bn\b.*100000"):
        model.generate([[3]], n=10**9)
    monkeypatch.setattr("archzoo.device.free_bytes", lambda device: 10**6)
    with pytest.raises(ArchzooError, match=r"2000 samples need.*lower n"):
        model.generate([[3], [4]], n=1000)
    for prompt, options in (
        (tokens(250), {"n": 100}),
        ([3], {"top_logprobs": 300, "ignore_eos": True}),
        ([3], {"top_logprobs": 300, "min_new_tokens": 60}),
        ([3], {"n": 30, "stop": [f"<{number}>" for number in range(100)]}),
    ):
        with pytest.raises(ArchzooError, match="samples need"):
            model.generate([prompt], **options)
    with pytest.raises(ArchzooError, match=r"the logits need.*fewer or shorter prompts"):
        model.logits([tokens(100)] * 10)
    assert model.stats().steps == 0


@pytest.mark.slow
def test_ctrl_c_at_any_call_or_return_leaves_the_model_to_other_threads(checkpoint):
    """Python delivers a signal as a function starts, or as a call that it made returns."""

    def interrupt(frame, event, argument):
        ours = frame.f_code.co_filename.endswith(("engine/engine.py", "engine/guards.py"))
        if ours and event in ("call", "c_return", "return") and next(events) == moment:
            raise KeyboardInterrupt

    with archzoo.load(checkpoint, "cpu", cache_tokens=64) as model, ThreadPoolExecutor(1) as pool:
        expected = model.generate([[5]], 1)
        for moment in count():
            events = count()
            try:
                sys.setprofile(interrupt)
                model.generate([[3]], 2, ignore_eos=True)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            assert pool.submit(model.generate, [[5]], 1).result(60) == expected, moment
    assert moment > 100


def in_a_child(work):
    """The exit status of a forked child: 0 if `work` is true, 3 for EngineDead."""
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            status = 0 if work() else 2
        except EngineDead as error:
            status = 3 if "forked during a call" in str(error) else 1
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_call_gets_an_error_and_otherwise_the_model(load):
    model, inside, forked = load(), threading.Event(), threading.Event()
    expected = model.generate([[5]], 3)
    with (
        steps_of(model, also=lambda: inside.set() or forked.wait(60)),
        ThreadPoolExecutor(1) as pool,
    ):
        call = pool.submit(model.generate, [[5]], 3)
        assert inside.wait(60)
        statuses = [in_a_child(work) for work in (lambda: model.generate([[5]], 3), model.stats)]
        statuses.append(in_a_child(lambda: model.close() is None))
        forked.set()
        assert (statuses, call.result()) == ([3, 3, 0], expected)
    assert_idle(model)
    assert in_a_child(lambda: model.generate([[5]], 3) == expected) == 0
