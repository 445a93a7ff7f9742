"""The async calls, `as_completed` and the progress bar."""

import asyncio
import gc
import sys
import threading
import time
import weakref

import pytest
import torch

import archzoo
from archzoo.api import engine_thread, progress
from engine_watch import assert_idle, steps_of
from tiny_models import assert_greedy, close, saying, tokens

TALK = [{"role": "user", "content": "hello"}]


async def deltas_of(*arguments, model, **options):
    return [delta async for delta in model.astream(*arguments, **options)]


async def until_running(model):
    while not model.stats().running:
        await asyncio.sleep(0.001)


def test_calls_share_steps_and_give_what_plain_calls_give(load, reference):
    model, prompts = load(), [tokens(5 + 3 * i, i) for i in range(8)]
    sampled = {"temperature": 1.0, "seed": 1, "n": 2}

    async def main():
        calls = [model.agenerate([prompt], 30, logprobs=True) for prompt in prompts]
        reads = model.ascore(prompts, 2, 3), model.aembed(prompts, "mean")
        return await asyncio.gather(model.achat(TALK, 9, **sampled), *reads, *calls)

    chat, scores, vectors, *answers = asyncio.run(main())
    assert model.stats().steps < 8 * 30 / 2
    for prompt, [completion] in zip(prompts, answers, strict=True):
        assert (completion.prompt_token_ids, len(completion.token_ids)) == (prompt, 30)
        assert_greedy(completion, reference)
    assert chat == model.chat(TALK, 9, **sampled)
    close(vectors, model.embed(prompts, "mean"))
    for ours, plain in zip(scores, model.score(prompts, 2, 3), strict=True):
        close(ours.top.logprobs, plain.top.logprobs)


@pytest.mark.parametrize("prompt", ["hello", [5, 6], TALK, ["a", "b"]], ids=str)
def test_deltas_join_to_the_completions(model, prompt):
    options = {"n": 2, "temperature": 1.0, "seed": 0, "top_logprobs": 2}
    deltas = asyncio.run(deltas_of(prompt, 20, model=model, **options))
    expected = dict(model.as_completed(prompt, 20, **options))
    assert {delta.index for delta in deltas} == set(expected)
    for index, whole in expected.items():
        *first, last = own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.text for delta in own) == whole.text == last.completion.text
        assert [token for delta in own for token in delta.token_ids] == whole.token_ids
        assert [p for d in own for p in d.logprobs] == pytest.approx(whole.logprobs, abs=1e-4)
        assert [list(top) for d in own for top in d.top_logprobs] == [
            *map(list, whole.top_logprobs)
        ]
        assert last.finish_reason == whole.finish_reason
        assert not any(delta.finish_reason or delta.completion for delta in first)


def test_a_streams_first_token_and_its_end_are_never_held_back(load, monkeypatch):
    monkeypatch.setattr(engine_thread, "_PAUSE_PER_STREAM", 600)
    monkeypatch.setattr(engine_thread, "_LONGEST_PAUSE", 600)
    model, seen = load(), threading.Event()

    async def main():
        return [seen.set() or delta async for delta in model.astream("a", 40)]

    with steps_of(model, lambda: len(rows) > 2 and seen.wait(60)) as rows:
        deltas = asyncio.run(main())
    assert 2 <= len(deltas) <= 3 and sum(len(delta.token_ids) for delta in deltas) == 40


def test_calls_with_nothing_to_generate_end_at_once(model):
    assert asyncio.run(model.agenerate([])) == []
    assert asyncio.run(model.agenerate("a", 0)) == model.generate("a", 0)
    [delta] = asyncio.run(deltas_of("a", 0, model=model))
    assert (delta.text, delta.finish_reason) == ("", "length")


def test_a_stop_string_ends_the_request(load):
    model = load()
    script = model.tokenizer.encode("one, two", add_special_tokens=False)
    for tail in [5] * 240, []:  # without one, the processor fails if the engine runs on
        options = {"stop": ", t", "logits_processor": saying(script + tail)}
        [completion] = asyncio.run(model.agenerate("a", 240, **options))
        assert (completion.text, completion.stop_reason) == ("one", ", t")
    assert model.stats().generated_tokens < 200


@pytest.mark.parametrize("how", ["task", "stream", "closed stream", "score"])
def test_cancelling_frees_the_request_at_once(load, how):
    model = load(max_batch_tokens=16)

    async def main():
        if how == "closed stream":
            await anext(stream := model.astream("a", 250))
            await stream.aclose()
        else:
            call = {
                "task": lambda: model.agenerate(["a", "b"], 250),
                "stream": lambda: deltas_of("a", 250, model=model),
                "score": lambda: model.ascore([tokens(250, seed) for seed in range(16)]),
            }[how]
            task = asyncio.create_task(call())
            await until_running(model)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert_idle(model)

    asyncio.run(main())
    assert model.stats().steps < 200


def test_a_bad_call_fails_alone(load, reference):
    def broken(ids, logits):
        raise ZeroDivisionError

    async def main():
        return await asyncio.gather(
            model.agenerate("a", 40),
            model.agenerate([[10**6]]),
            model.agenerate(["a", "b"], logits_processor=broken),
            deltas_of("a", model=model, colour=1),
            return_exceptions=True,
        )

    model = load()
    [good], *errors = asyncio.run(main())
    assert [*map(type, errors)] == [archzoo.BadRequest, ZeroDivisionError, archzoo.BadRequest]
    assert len(good.token_ids) == 40
    assert_greedy(good, reference)


def test_a_step_that_fails_ends_only_the_newest_call(load, reference):
    def refuse_long_steps():
        if rows[-1] > 100:
            raise torch.OutOfMemoryError

    async def main():
        older = asyncio.create_task(model.agenerate("a", 60))
        await until_running(model)
        with pytest.raises(torch.OutOfMemoryError):
            await model.agenerate([tokens(150)])
        return await older

    model = load()
    with steps_of(model, refuse_long_steps) as rows:
        [older] = asyncio.run(main())
    assert len(older.token_ids) == 60
    assert_greedy(older, reference)


def test_closing_the_model_ends_its_calls(load):
    async def main():
        task = asyncio.create_task(model.agenerate("a", 250))
        await until_running(model)
        model.close()
        with pytest.raises(archzoo.EngineDead):
            await task

    model = load()
    asyncio.run(main())


def test_an_intercept_holds_in_its_own_task_alone(model):
    def negate(h, span):
        return -h

    async def inside():
        with model.intercept(1, negate):
            return await model.agenerate("hello", 8)

    async def main():
        return await asyncio.gather(inside(), model.agenerate("hello", 8))

    with model.intercept(1, negate):
        edited = model.generate("hello", 8)
    assert asyncio.run(main()) == [edited, plain := model.generate("hello", 8)] and edited != plain


def test_an_idle_model_keeps_no_thread_and_can_be_dropped(checkpoint):
    model = archzoo.load(checkpoint, "cpu", cache_tokens=64)
    engine = weakref.ref(model._engine)
    asyncio.run(model.agenerate("a", 3))
    for thread in threading.enumerate():
        if thread.name == "archzoo engine":
            thread.join(10)
    del model
    gc.collect()
    assert engine() is None


def test_as_completed_gives_the_shortest_first_and_cancels_what_is_left(load):
    model = load()
    samplings = [archzoo.Sampling(max_new_tokens=count) for count in (200, 2, 5)]
    finished = model.as_completed(["a", "b", "c"], sampling=samplings)
    first = [next(finished), next(finished)]
    finished.close()
    assert_idle(model)
    assert first == [(1, *model.generate("b", 2)), (2, *model.generate("c", 5))]
    assert dict(model.as_completed([TALK, TALK], 4)) == dict(enumerate(model.chat([TALK] * 2, 4)))
    with pytest.raises(archzoo.BadRequest, match="prompt 1 is empty"):
        model.as_completed([[3], []])


@pytest.mark.parametrize(
    ("asked", "terminal", "long", "shown"),
    [
        (True, False, False, True),
        (None, True, True, True),
        (None, True, False, False),
        (None, False, True, False),
        (False, True, True, False),
    ],
)
def test_the_progress_bar(model, capsys, monkeypatch, asked, terminal, long, shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "_LONG_CALL", 0.05 if long else 600)
    with steps_of(model, lambda: time.sleep(0.15 * long)):
        model.generate(["a", "b", "c"], 1, progress=asked)
    out, err = capsys.readouterr()
    assert not out and ("3/3" in err and "tok/s" in err if shown else not err)
