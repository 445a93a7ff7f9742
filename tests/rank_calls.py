"""What the ranks of test_ranks.py run. Each function gets the options of `load`."""

import asyncio
import os
import signal
import threading
import time
from dataclasses import astuple
from unittest.mock import patch

import torch

import archzoo
from archzoo.distributed import coordinator, world
from archzoo.layers.module import held_bytes
from archzoo.testing import module_of

PROMPTS = [list(range(3 + n, 3 + 2 * n)) for n in (70, 1, 9, 33, 17)]
TALK = [{"role": "user", "content": "hello"}]


def load(options, **more):
    return archzoo.load(**{"device": "cpu", "cache_tokens": 1024} | options | more)


def rank():
    return 0 if (own := world.current()) is None else own.rank


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def whole_interface(options, adapter):
    """The results of every public call. Only the first rank's random numbers may count."""

    def said(completions):
        return [astuple(completion) for completion in completions]

    def noisy(ids, logits):
        calls.append(ids.shape[1])
        return logits + torch.randn(logits.shape).to(logits) * bool(rank()) * 9

    torch.manual_seed(rank())
    found, calls, seen = {}, [], []
    with load(options, max_batch_tokens=48) as model:
        found["logits"] = model.logits(PROMPTS)
        found["greedy"] = said(model.generate(PROMPTS, 9, top_logprobs=2))
        found["sampled"] = said(model.generate(PROMPTS, 5, temperature=1.0, top_k=40, n=2))
        found["edited"] = said(model.generate(PROMPTS, 6, repetition_penalty=1.7, logprobs=True))
        held_back = {"logit_bias": {7: 30.0}, "stop_token_ids": [7], "min_new_tokens": 3}
        found["masked"] = said(model.generate(PROMPTS, 6, frequency_penalty=0.5, **held_back))
        found["held"] = said(model.generate(PROMPTS, regex="[a-z]{2,6}!", temperature=1.0, seed=1))
        found["chat"] = said(model.chat(TALK, 8))
        found["stop"] = said(model.chat(TALK, 8, stop=found["chat"][0][0][2:4]))
        next(model.stream("dropped", 30))
        pieces = model.stream("hello", 12)
        found["stream"] = [next(pieces)]
        states = found["states"] = model.hidden_states(PROMPTS[2:])
        found["early"] = model.hidden_states(PROMPTS[2:], [1])
        found["resumed"] = [model.logits([states[0][i]], from_block=i) for i in (0, 2, 4)]
        model.release_cache()
        found["stream"] += pieces
        found["vectors"] = said(model.generate([states[0][0]], 3))
        scores = model.score(PROMPTS[2:], start=3, top_k=2)
        found["score"] = [(s.logprobs, s.is_greedy, *s.top) for s in scores]
        found["embed"] = model.embed(PROMPTS, "mean"), model.embed(PROMPTS)
        with model.intercept(1, lambda h, _: seen.append(h.clone())), model.intercept(3, _halve):
            found["steered"] = said(model.generate(PROMPTS[2:3], 4)), seen
        if options.get("pipeline_parallel", 1) > 1:  # its stages all see the logits
            found["processed"] = said(model.generate(PROMPTS[2:3], 4, logits_processor=_turn))
        else:
            turned = [noisy, _turn]
            found["processed"] = said(model.generate(PROMPTS[2:3], 4, logits_processor=turned))
            assert calls == [9, 10, 11, 12]
        names = ["model.embed_tokens", "model.layers.3.mlp.down_proj", "model.norm"]
        weights = found["weights"] = {
            n: model.get_weight(n) for n in [f"{n}.weight" for n in names]
        }
        model.update_weights({name: weight.flip(0) for name, weight in weights.items()})
        found["updated"] = model.logits(PROMPTS[2:3])
        ends = found["ends"] = [end.clone() for end in model.get_embed_and_head()]
        model.set_embed_and_head(ends[0] * 2, ends[1] * 3)
        model.set_adapter(adapter)
        found["adapted"] = model.logits(PROMPTS[2:3])
        model.set_adapter(None)
        found["plain again"] = model.logits(PROMPTS[2:3])
    return found


def _halve(h, span):
    return h / 2


def _turn(ids, logits):
    return logits.roll(ids.shape[1], 1)


def busy_stages(options):
    """The most steps in flight, for many decodes and for one long prompt; and what is held."""
    with load(options) as model:
        engine, counts = model._engine, []
        launch = engine.runner.launch

        def counting(plan):
            counts.append((len(engine.loop.in_flight) + 1, bool(plan.prefills)))
            return launch(plan)

        engine.runner.launch = counting
        model.generate([[n] for n in range(5, 11)], 10)
        decoding = [count for count, prefills in counts if not prefills]
        counts.clear()
        model.score([list(range(3, 203))])
        return (
            decoding,
            max(counts)[0],
            held_bytes(engine.module),
            len(engine.runner.kv_cache.layers),
        )


def prompt_logits(options):
    with load(options) as model:
        return model.logits(PROMPTS)


def crowded(options):
    """Two models at once, one of whose caches forces preemption."""
    with load(options, cache_tokens=96 + 64 * rank()) as small, load(options) as large:
        prompts = [prompt[:20] for prompt in PROMPTS]
        return small._engine.capacity, small.generate(prompts, 40), large.generate(prompts, 40)


def slips(options):
    """What each rank is told when only the last one goes wrong; the model must survive it."""

    def fail(*_):
        if odd:
            raise ValueError("mine")

    def from_a_thread(h, span):
        thread = threading.Thread(target=lambda: told.append(outcome(model.logits, [[5]])))
        thread.start()
        thread.join()

    odd = rank() == world.current().size - 1
    told = [outcome(load, options, **{"dtype": "int3"} if odd else {})]
    told.append(outcome(load, options, max_length=100 + odd))
    with load(options) as model:
        before = model.logits(PROMPTS[2:3])
        told.append(outcome(model.generate, [[5, 6 + odd]]))
        told.append(outcome(model.embed if odd else model.logits, [[5]]))
        told.append(outcome(model.generate, [[5, 9999 * odd]]))
        told.append(outcome(model.generate, [[5]], logits_processor=lambda _, x: fail() or x))
        with model.intercept(1, fail):
            told.append(outcome(model.generate, [[5]]))
        zeros = {"model.norm.weight": torch.zeros(32 + odd)}
        told.append(outcome(model.update_weights, zeros))
        with model.intercept(0, from_a_thread):
            model.logits([[5]])
        return told, torch.equal(model.logits(PROMPTS[2:3])[0], before[0])


def disagreements(options, other, adapter):
    """As `slips`, for arguments that leave the steps alike."""
    odd = rank() == world.current().size - 1
    told = [outcome(load, options, **{"source": other} if odd else {})]
    with load(options) as model:
        before, table = model.logits(PROMPTS[2:3]), torch.full((320, 32), float(odd))
        told.append(outcome(model.score, [[5, 6]], top_k=1 + odd))
        told.append(outcome(model.score, [[5, 6 + odd]]))
        told.append(outcome(model.embed, [[5]], normalize=odd))
        told.append(outcome(model.hidden_states, [[5]], [0, 1] if odd else [1, 0]))
        told.append(outcome(model.logits, [table[:2]]))
        told.append(outcome(model.update_weights, {"model.norm.weight": table[0]}))
        told.append(outcome(model.set_embed_and_head, table, table))
        told.append(outcome(model.set_adapter, adapter if odd else None))
        return told, torch.equal(model.logits(PROMPTS[2:3])[0], before[0])


def slow_reader(options):
    """The first rank is still reading results when the last has none left, and closes."""
    with load(options) as model, patch.object(coordinator, "_GRACE", 0.0):
        finished = model.as_completed([[5], [6]], 4)
        indices = [time.sleep(0 if rank() else 0.7) or index for index, _ in finished]
        model.close()
    return sorted(indices)


def led(options):
    """The first rank's async calls, among them a bad one and a cancelled one."""

    async def stopped():
        [whole] = await model.agenerate([PROMPTS[1]], 30)
        return [d.text async for d in model.astream(PROMPTS[1], 200, stop=whole.text[5:7])]

    async def main():
        endless = asyncio.create_task(model.agenerate([[7]], 250))
        sampling = archzoo.Sampling(temperature=1, seed=3, n=2, logit_bias={5: -torch.inf})
        *answers, scores, vectors, pieces, bad, local = await asyncio.gather(
            *(model.agenerate([prompt], 12) for prompt in PROMPTS),
            model.achat(TALK, 12),
            model.agenerate([[4]], sampling=sampling),
            model.ascore(PROMPTS[2:]),
            model.aembed(PROMPTS),
            stopped(),
            model.agenerate([[10**6]]),
            model.agenerate([[4]], logits_processor=lambda _, logits: logits),
            return_exceptions=True,
        )
        endless.cancel()
        await asyncio.wait([endless])
        stats = model.stats()
        return {
            "answers": [[completion.token_ids for completion in answer] for answer in answers],
            "read": [[found.logprobs for found in scores], vectors],
            "stopped": "".join(pieces),
            "bad": repr(bad),
            "left": [endless.cancelled(), stats.running, stats.kv_cache_usage],
        }, [type(local).__name__, outcome(model.generate, [[3]], 1), stats.steps]

    with load(options) as model:
        unled = outcome(asyncio.run, model.agenerate([[3]], 1))
        found = model.lead(lambda: asyncio.run(main()))
        return found, unled, model.generate([[3]], 5)[0].token_ids


def breaks(options):
    """An error in the middle of a step, on the last rank."""
    with load(options) as model:
        if rank() == world.current().size - 1:
            module_of(model).blocks[-1].register_forward_hook(lambda *_: 1 / 0)
        return outcome(model.generate, PROMPTS), outcome(model.logits, PROMPTS)


def dies(options, loading=False):
    """The last rank is killed in its fifth step, or as it reads its first tensor."""
    from archzoo.loader import fill

    def kill(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    doomed, steps = rank() == world.current().size - 1, iter(range(4))
    if doomed and loading:
        fill.load_weights = kill
    with load(options) as model:
        launch = model._engine.runner.launch
        if doomed:
            model._engine.runner.launch = lambda plan: (
                (next(steps, None) is None and kill()) or launch(plan)
            )
        model.generate(PROMPTS, 50)
