"""Whatever the engine does to a request, the result is transformers' for that request alone."""

import asyncio
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest
import torch

import tiny_models
from archzoo import ArchzooError, Sampling
from engine_watch import PAGE, assert_idle, steps_of, under_way
from tiny_models import assert_greedy, assert_logits_match, editing_weights, logits_of, tokens

GREEDY = {"ignore_eos": True, "logprobs": True}


@pytest.mark.parametrize("budget", [1, 3, 8, PAGE, 23, None])
def test_ragged_batches_in_chunks(load, reference, budget):
    model = load(max_batch_tokens=budget)
    prompts = [tokens(length, seed=length) for length in (1, 37, 2, 16, 17, 15)]
    lengths = [9, 3, 20, 1, 5, 2]
    with steps_of(model) as rows:
        for prompt, logits in zip(prompts, model.logits(prompts), strict=True):
            torch.testing.assert_close(logits, logits_of(reference, prompt), atol=1e-4, rtol=0)
        samplings = [Sampling(max_new_tokens=length, **GREEDY) for length in lengths]
        completions = load(max_batch_tokens=budget).generate(prompts, sampling=samplings)
    assert max(rows) == (budget or sum(map(len, prompts)))
    assert [c.prompt_token_ids for c in completions] == prompts
    assert [len(c.token_ids) for c in completions] == lengths
    for completion in completions:
        assert_greedy(completion, reference)


@pytest.mark.parametrize("budget", [1, 3, 5, 8])
def test_chunks_that_cross_a_window_with_seven_heads_to_a_key(load, tmp_path, budget):
    heads = {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 56}
    reference = tiny_models.save(tmp_path, model_type="mistral", sliding_window=4, **heads)
    model, prompts = load(tmp_path, max_batch_tokens=budget), [tokens(13), tokens(13, 1)]
    for prompt, logits in zip(prompts, model.logits(prompts), strict=True):
        tiny_models.close(logits, logits_of(reference, prompt))


def test_a_request_inherits_nothing_from_the_last_holder_of_its_page(load):
    used, fresh = load(cache_tokens=PAGE), load(cache_tokens=PAGE)
    used.generate([tokens(10)], 6, **GREEDY)
    assert used.generate([[5]], 4, **GREEDY) == fresh.generate([[5]], 4, **GREEDY)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_requests_that_may_run_longest_start_first(load, asynchronous):
    model, lengths = load(max_sequences=2), [3, 3, 3, 12]
    samplings = [Sampling(max_new_tokens=length, ignore_eos=True) for length in lengths]
    with steps_of(model) as rows:
        generate = model.agenerate if asynchronous else model.generate
        done = generate([[5], [6], [7], [8]], sampling=samplings)
        completions = asyncio.run(done) if asynchronous else done
    assert len(rows) == 12
    assert [len(completion.token_ids) for completion in completions] == lengths


def test_more_requests_than_one_step_holds(load, reference):
    model = load(cache_tokens=8192)
    completions = model.generate([tokens(2, seed) for seed in range(300)], 3, ignore_eos=True)
    for completion in completions[::10]:
        assert_greedy(completion, reference)


def test_a_prompt_longer_than_a_tile_of_queries(load, reference):
    assert_logits_match(load(max_length=600), reference, tokens(600))


@pytest.mark.parametrize("length", [PAGE - 1, PAGE, PAGE + 1, PAGE + 5, 2 * PAGE, 2 * PAGE + 1])
def test_a_repeated_prompt_computes_only_its_last_page(load, reference, length):
    model, prompt = load(), tokens(length)
    model.generate([prompt], 4, **GREEDY)
    with steps_of(model) as rows:
        [again] = model.generate([prompt], 4, **GREEDY)
    assert rows == [(length - 1) % PAGE + 1, 1, 1, 1]
    assert_greedy(again, reference)
    assert_logits_match(model, reference, prompt)


def test_an_answer_is_a_prefix_for_the_next_turn(load, reference):
    model = load()
    [first] = model.generate([tokens(10)], 30, ignore_eos=True)
    with steps_of(model) as rows:
        [second] = model.generate([tokens(10) + first.token_ids + [7]], 4, **GREEDY)
    assert rows[0] == 41 - 2 * PAGE
    assert_greedy(second, reference)


@pytest.mark.parametrize("budget", [7, None])
def test_prefixes_within_a_batch_and_equal_pages_after_unequal_ones(load, reference, budget):
    model = load(max_batch_tokens=budget)
    a, b, c = (tokens(PAGE, seed) for seed in range(3))
    prompts = [[*a, *c, 5], [*a, *c, 6], [*b, *c, 5], [*c, *c, 5], a + c, [*a, 5]]
    with steps_of(model) as rows:
        for completion in model.generate(prompts, 3, **GREEDY):
            assert_greedy(completion, reference)
    assert sum(rows) == (33 + 1 + 33 + 33 + 16 + 1) + 2 * len(prompts)


@pytest.mark.parametrize("budget", [5, None])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 1, "presence_penalty": 1.0}])
def test_preemption_changes_nothing(load, reference, budget, options):
    prompts = [tokens(length, seed=length) for length in (5, 14, 9, 3)]
    model = load(cache_tokens=5 * PAGE, max_batch_tokens=budget)
    with steps_of(model) as rows:
        completions = model.generate(prompts, 50, **GREEDY, **options)
    assert sum(rows) > sum(len(prompt) + 49 for prompt in prompts), "nothing was computed twice"
    for completion, roomy in zip(
        completions, load().generate(prompts, 50, **GREEDY, **options), strict=True
    ):
        assert completion.token_ids == roomy.token_ids
        if not options:
            assert_greedy(completion, reference)


def test_a_request_may_fill_the_cache_but_not_overflow_it(load, reference):
    model = load(cache_tokens=2 * PAGE)
    for completion in model.generate([tokens(20), tokens(20, 1)], 13, **GREEDY):
        assert_greedy(completion, reference)
    assert_logits_match(model, reference, tokens(32))
    with pytest.raises(ArchzooError, match=r"20 tokens and up to 14 new ones.*holds 32"):
        model.generate([tokens(20)], 14)
    with pytest.raises(ArchzooError, match=r"prompt 1 has 33 tokens.*cache_tokens"):
        model.logits([[3], tokens(33)])


def test_requests_that_stop_early_leave_the_others_right(load, reference):
    model = load(cache_tokens=6 * PAGE)
    prompts = [tokens(4 + seed, seed) for seed in range(12)]
    ends = list(range(0, tiny_models.VOCAB, 8))
    completions = model.generate(prompts, 30, stop_token_ids=ends, **GREEDY)
    assert len({len(c.token_ids) for c in completions}) > 3
    for completion in completions:
        assert_greedy(completion, reference)
        assert not set(completion.token_ids[:-1]) & set(ends)
        assert (completion.finish_reason == "stop") == (completion.token_ids[-1] in ends)


@pytest.mark.parametrize(
    "options", [{}, {"max_batch_tokens": 5}, {"cache_tokens": 4 * PAGE}], ids=str
)
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_length_dependent_rotary(load, tmp_path, kind, options):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
        rope |= {"original_max_position_embeddings": 24}
    config = {"rope_parameters": rope, "max_position_embeddings": 24 if kind == "dynamic" else 96}
    tiny_models.save(tmp_path, **config)
    model = load(tmp_path, max_length=96, **options)
    prompts = [tokens(length) for length in (20, 40, 24, 25, 8)]  # each begins as the others do
    completions = model.generate(prompts, 14, **GREEDY)
    for prompt, logits, completion in zip(prompts, model.logits(prompts), completions, strict=True):
        fresh = tiny_models.build(**config)  # transformers' rotary remembers earlier lengths
        theirs = fresh.generate(
            torch.tensor([prompt]),
            max_new_tokens=14,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert completion.token_ids == theirs.sequences[0, len(prompt) :].tolist()
        best = torch.cat(theirs.logits).log_softmax(-1).amax(-1)
        torch.testing.assert_close(torch.tensor(completion.logprobs), best, atol=1e-4, rtol=0)
        whole = logits_of(tiny_models.build(**config), prompt)
        torch.testing.assert_close(logits, whole, atol=1e-4, rtol=0)


def test_abandoned_streams_give_their_pages_back(load, reference):
    model = load()
    model.stream("never started", 50)
    for leave in (lambda stream: stream.close(), lambda stream: None):
        stream = model.stream(tokens(20), 50, ignore_eos=True)
        next(stream)
        leave(stream)
        del stream
        assert_idle(model)
        assert_greedy(model.generate([tokens(21)], 5, **GREEDY)[0], reference)


def test_a_stream_collected_in_the_middle_of_a_step(load, reference):
    model = load()
    streams = [model.stream(tokens(20, 1), 200, ignore_eos=True)]
    next(streams[0])
    with steps_of(model, also=streams.clear):
        assert_greedy(model.generate([tokens(21)], 5, **GREEDY)[0], reference)
    assert not streams


def test_streams_and_calls_interleave(load, reference):
    model, prompts = load(cache_tokens=4 * PAGE), [tokens(9, seed) for seed in range(3)]
    expected = [c.text for c in model.generate(prompts, 30, ignore_eos=True)]
    streams = [model.stream(prompt, 30, ignore_eos=True) for prompt in prompts]
    firsts = [next(stream) for stream in streams]
    assert_logits_match(model, reference, tokens(40))
    assert [first + "".join(rest) for first, rest in zip(firsts, streams, strict=True)] == expected


@contextmanager
def interrupting(moment):
    """Ctrl-C, as the `moment`-th function called from a step or a reaping begins."""
    calls, inside = count(), []

    def trace(frame, event, argument):
        name, file = frame.f_code.co_name, frame.f_code.co_filename
        if name in ("_step", "reap"):
            inside.append(frame)
        ours = "archzoo/engine" in file or "archzoo/api" in file or name == "attend"
        caller = frame
        while ours and caller is not None and caller not in inside:
            caller = caller.f_back
        if ours and caller is not None and name != "<genexpr>" and next(calls) == moment:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def test_an_interrupt_anywhere_in_a_step_harms_no_other_request(load, reference):
    model = load(cache_tokens=4 * PAGE)
    prompt, letters = tokens(18), {"logit_bias": dict.fromkeys(range(67, 93), 30.0)}
    [expected] = model.generate([tokens(5, 1)], 3, **letters)
    for moment in count():
        bystander = model.stream(tokens(5, 1), 3, **letters)
        text = next(bystander)
        try:
            with interrupting(moment):
                model.generate([prompt], 2, ignore_eos=True)
        except KeyboardInterrupt:
            assert text + "".join(bystander) == expected.text, moment
            assert_idle(model)
        else:
            bystander.close()
            break
    assert moment > 50
    assert_greedy(model.generate([prompt], 5, **GREEDY)[0], reference)


def test_pages_of_an_interrupted_step_are_never_reused(load, reference):
    def fail():
        raise torch.OutOfMemoryError

    model = load()
    with steps_of(model, also=fail), pytest.raises(torch.OutOfMemoryError):
        model.generate([tokens(40)], 3)
    assert_greedy(model.generate([tokens(40)], 3, **GREEDY)[0], reference)


def test_threads_each_get_their_own_answers(load, reference):
    model = load(cache_tokens=8 * PAGE, max_batch_tokens=20)

    def work(seed):
        prompt = tokens(PAGE) + tokens(1 + seed, seed)
        [completion] = model.generate([prompt], 12, **GREEDY)
        assert "".join(model.stream(prompt, 12, ignore_eos=True)) == completion.text
        assert_logits_match(model, reference, prompt)
        assert_greedy(completion, reference)

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(12)))) == 12


def test_a_short_call_does_not_wait_for_another_threads_long_one(load):
    model, started = load(max_length=10_000, cache_tokens=11_000), threading.Event()
    with steps_of(model, also=started.set) as rows, ThreadPoolExecutor(1) as pool:
        long = pool.submit(model.generate, [[3]], 9_999, ignore_eos=True)
        assert started.wait(60)
        model.generate([[4]], 3, ignore_eos=True)
        model.close()
        with pytest.raises(ArchzooError, match="closed"):
            long.result()
    assert rows.count(2) == 3


def test_a_short_call_does_not_wait_for_a_long_queue(load, reference):
    model = load(cache_tokens=2 * PAGE)
    with under_way(model, [tokens(3)] * 50, max_new_tokens=2) as (queued, _):
        for _ in range(3):
            assert_greedy(model.generate([tokens(4)], 2, **GREEDY)[0], reference)
        assert 3 <= sum(seq.done for seq in queued) < 10


def test_a_cache_that_cannot_be_taken_again_is_an_error_until_it_can(load, reference, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    model = load()
    model.release_cache()
    with monkeypatch.context() as patch, pytest.raises(ArchzooError, match="more than is free"):
        patch.setattr(torch, "empty", full)
        model.generate([tokens(20)], 3)
    assert_idle(model)
    assert_greedy(model.generate([tokens(20)], 3, **GREEDY)[0], reference)


@pytest.mark.parametrize("method", ["score", "hidden_states", "embed"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_fault_between_the_chunks_of_a_readout_leaks_nothing(load, reference, method, error):
    def fail():
        if len(rows) == 3:
            raise error

    model = load(max_batch_tokens=PAGE)
    with steps_of(model, also=fail) as rows, pytest.raises(error):
        getattr(model, method)([tokens(60), tokens(5, 1)])
    assert_idle(model)
    assert_greedy(model.generate([tokens(60)], 3, **GREEDY)[0], reference)


def test_updates_from_another_thread_are_never_seen_by_halves(load, reference):
    model, other, ids = load(max_batch_tokens=7), tiny_models.build(seed=1), tokens(30)
    either = [logits_of(one, ids) for one in (reference, other)]
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(lambda: [model.logits([ids])[0] for _ in range(12)])
        for one in [other, reference] * 6:
            model.update_weights(one.state_dict())
        for logits in results.result():
            assert min((logits - expected).abs().max() for expected in either) < 1e-4


def test_a_processors_error_fails_its_own_call_alone(load):
    model = load()
    [expected] = model.generate([tokens(5)], 20, ignore_eos=True)
    stream = model.stream(tokens(5), 20, ignore_eos=True)
    first = next(stream)
    with pytest.raises(ZeroDivisionError):
        model.generate([[3]], logits_processor=lambda ids, logits: 1 / 0)
    with pytest.raises(ArchzooError, match="inside its own logits_processor"):
        model.generate([[3]], logits_processor=lambda ids, logits: model.logits([[3]]))
    assert first + "".join(stream) == expected.text


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_overflow_is_an_error_and_never_a_token(load, folder, temperature):
    with editing_weights(folder) as tensors:
        tensors["model.layers.0.mlp.down_proj.weight"] *= 1e6
    model = load(folder, dtype="float16")
    for call in (
        lambda: model.logits([[3, 4]]),
        lambda: model.generate([[3, 4]], temperature=temperature, top_k=5, top_p=0.5),
        lambda: list(model.stream([3, 4], temperature=temperature)),
    ):
        with pytest.raises(ArchzooError, match=r"not finite.*bfloat16"):
            call()


def test_close_frees_the_weights_and_ends_streams(load):
    with load() as model:
        stream, unstarted = model.stream([3], 50, ignore_eos=True), model.stream([3], 50)
        next(stream)
        weight = weakref.ref(model._engine.runner.model.embed.weight)
    model.close()
    gc.collect()
    assert weight() is None
    assert "closed" in repr(model)
    for call in (
        lambda: list(stream),
        lambda: list(unstarted),
        lambda: model.generate("a"),
        lambda: model.logits("a"),
        lambda: model.chat([{"role": "user", "content": "a"}]),
    ):
        with pytest.raises(ArchzooError, match="closed"):
            call()


def test_two_models_share_nothing(load, reference, tmp_path):
    other = tiny_models.save(tmp_path, seed=1, rope_theta=500.0, head_dim=12)
    first, second = load(), load(tmp_path)
    for model, expected in [(first, reference), (second, other)] * 2:
        assert_greedy(model.generate([tokens(40)], 5, **GREEDY)[0], expected)
    first.close()
    assert_logits_match(second, other)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: default_dtype(torch.bfloat16),
        lambda: default_dtype(torch.float64),
    ],
    ids=["inference", "autocast", "bfloat16", "float64"],
)
def test_the_callers_torch_modes_change_nothing(load, reference, mode):
    with mode():
        model = load()
        [inside] = model.generate([tokens(20)], 5, **GREEDY)
    assert_greedy(inside, reference)
    assert_greedy(model.generate([tokens(20)], 5, **GREEDY)[0], reference)
    assert not model.logits([[3]])[0].requires_grad
