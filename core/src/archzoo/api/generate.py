"""Generating: a job for each sample, and its result as a whole or in pieces."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

import torch

from archzoo.api.requests import Input, RequestBuilder
from archzoo.api.results import Completion
from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.engine import Engine
from archzoo.engine.request import Request
from archzoo.engine.sampling import Sampling
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.tokenizer.detokenizer import Detokenizer, continuation
from archzoo.tokenizer.tokenizer import Tokenizer


class Job(NamedTuple):
    request: Request
    detokenizer: Detokenizer | None


def jobs_for(
    builder: RequestBuilder,
    inputs: Sequence[Input],
    samplings: Sequence[Sampling],
    streaming: bool = False,
) -> list[Job]:
    builder.require_head("generating")
    text, jobs = builder.text, list[Job]()
    seeds = [_seed(own) for own in samplings]
    if any(own.seed is None and own.temperature for own in samplings):
        seeds = builder.ranks.share("drawing seeds", seeds)
    for index, (prompt, own, seed) in enumerate(zip(inputs, samplings, seeds, strict=True)):
        new = min(own.max_new_tokens, builder.max_length - len(prompt.ids))
        builder.check_room(index, len(prompt.ids), new)
        ends = {*own.stop_token_ids, *(() if own.ignore_eos else text.end_tokens)}
        for sample in range(own.n):
            request = builder.request(
                prompt, len(jobs), own, new=new, end_tokens=ends, seed=(seed, sample)
            )
            detokenizer = None
            if streaming or own.stop:
                text.require("stream" if streaming else "a stop string")
                detokenizer = Detokenizer(text.decode, prompt.ids[request.placeholders :], own.stop)
                request.watcher = detokenizer.push
            if not request.generates:
                request.finish("length")
            jobs.append(Job(request, detokenizer))
    return jobs


def _seed(sampling: Sampling) -> int:
    if sampling.seed is None and sampling.temperature:
        return int(torch.randint(2**62, (), device="cpu"))
    return sampling.seed or 0


def completion(text: Tokenizer, job: Job) -> Completion:
    request, detokenizer = job
    prompt = request.tokens[request.placeholders : request.prompt_length].tolist()
    new = request.tokens[request.prompt_length :].tolist()
    added = ""
    if detokenizer is not None:
        detokenizer.finish()
        added = detokenizer.text
    elif new and text.tokenizer is not None:
        shown = new[:-1] if new[-1] in request.end_tokens else new
        added = continuation(text.decode, prompt, shown)
    assert request.finish_reason is not None
    return Completion(
        text=added,
        token_ids=new,
        prompt_token_ids=prompt,
        finish_reason=request.finish_reason,
        logprobs=request.logprobs if request.wants_logprobs else None,
        top_logprobs=request.top_logprobs if request.sampling.top_logprobs else None,
        drafted_tokens=request.drafted,
        accepted_tokens=request.accepted,
    )


def as_finished(
    builder: RequestBuilder, jobs: Sequence[Job]
) -> Generator[tuple[int, Completion], None, None]:
    """Each job's index and result. Jobs start in order, so only the earliest need watching."""
    later, watched = enumerate(jobs), dict[int, Job]()
    with builder.engine.running([job.request for job in jobs if not job.request.done]):
        while True:
            watched.update(islice(later, 2 * MAX_SEQUENCES - len(watched)))
            if not watched:
                builder.ranks.exchange("the last result")  # or a slow reader's rank is left behind
                return
            if not (done := [index for index, job in watched.items() if job.request.done]):
                builder.engine.step()
            for index in done:
                job = watched.pop(index)
                if job.request.error is not None:
                    raise job.request.error
                yield index, completion(builder.text, job)


def pieces(engine: Engine, ranks: Coordinator, job: Job) -> Generator[str, None, None]:
    request, detokenizer = job
    assert detokenizer is not None
    sent = 0
    with ExitStack() as stack:
        with ranks.call("stream"):
            stack.enter_context(engine.running([request]))
        while not request.done:
            with ranks.call(f"the next piece of stream {request.queue_order}"):
                while not request.done and len(detokenizer.text) <= sent:
                    engine.step()
            if piece := detokenizer.text[sent:]:
                sent += len(piece)
                yield piece
    if request.error is not None:
        raise request.error
    detokenizer.finish()
    if piece := detokenizer.text[sent:]:
        yield piece
