"""Generating: a job for each sample, and the one loop that feeds jobs their outputs."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from math import inf, prod
from typing import TypeVar

import numpy as np
import torch

from archzoo.api.processors import Processors
from archzoo.api.requests import Input, RequestBuilder
from archzoo.api.results import Completion, Delta
from archzoo.api.seeds import sequence_seeds
from archzoo.device import check_fits
from archzoo.engine.constraints import Constraint, MinLength
from archzoo.engine.engine import Engine
from archzoo.engine.grammar import GrammarConstraint
from archzoo.engine.kv_cache.routed_experts import ExpertIds
from archzoo.engine.request import FinishReason, Output, Request
from archzoo.engine.sampling import Sampling
from archzoo.engine.sequence import Client
from archzoo.errors import BadRequest
from archzoo.tokenizer.detokenizer import Detokenizer
from archzoo.tokenizer.reply_format import Reply
from archzoo.tokenizer.responses import Parsed, ResponseParser
from archzoo.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")
_SAMPLE_BYTES, _STOP_STRING_BYTES, _NUMBER_BYTES = 3500, 400, 40
"""About what the host holds for a sample, for each of its stop strings, and for a listed number."""


class Job:
    """One sample: its request, and what the engine has put out for it."""

    def __init__(self, request: Request, tokenizer: Tokenizer, reply: Reply | None = None) -> None:
        self.request, self._tokenizer, self._reply = request, tokenizer, reply
        self._parser: ResponseParser | None = None
        self.detokenizer: Detokenizer | None = None
        """For a request whose text is needed as it grows: to stream it, or to find stop strings."""
        if request.streams:
            decoder = tokenizer.decoder(request.sampling.skip_special_tokens)
            self.detokenizer = Detokenizer(decoder, self._prompt(), request.sampling.stop)
        self.token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._routed_experts: list[ExpertIds] = []
        self._drafted = self._accepted = self._streamed = 0
        self.finish_reason: FinishReason | None = None if request.max_new_tokens else "length"

    def take(self, output: Output) -> None:
        """Tokens past a stop string are dropped: the engine may have run on before it was seen."""
        count, self.finish_reason = len(output.token_ids), output.finish_reason
        if (detokenizer := self.detokenizer) is not None:
            for taken, token in enumerate(output.token_ids, 1):
                if token not in self.request.end_tokens and detokenizer.push(token):
                    count, self.finish_reason = taken, "stop"
                    break
        self.token_ids += output.token_ids[:count]
        if detokenizer is not None and self.finish_reason:
            detokenizer.finish(self._end_token())
            if detokenizer.stop_string is not None:
                self.finish_reason = "stop"
        if self.finish_reason and self.request.constraint is not None:
            self.request.constraint.release()
        self._logprobs += output.logprobs[:count]
        self._top_logprobs += output.top_logprobs[:count]
        self._routed_experts += output.routed_experts
        self._drafted += output.drafted_tokens
        self._accepted += min(output.accepted_tokens, count)

    def delta(self) -> Delta:
        """What it has gained since the last delta."""
        assert self.detokenizer is not None
        first, self._streamed = self._streamed, len(self.token_ids)
        sampling, text = self.request.sampling, self.detokenizer.take()
        parsed = Parsed(text, "", []) if self._reply is None else self._parsed(text).take()
        return Delta(
            index=self.request.id,
            text=text,
            token_ids=self.token_ids[first:],
            logprobs=self._logprobs[first:] if sampling.logprobs or sampling.top_logprobs else None,
            top_logprobs=self._top_logprobs[first:] if sampling.top_logprobs else None,
            content=parsed.content,
            reasoning=parsed.reasoning,
            tool_calls=parsed.tool_calls,
            finish_reason=self.finish_reason,
            completion=self.completion() if self.finish_reason else None,
        )

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        sampling, prompt = self.request.sampling, self._prompt()
        stop_string = None if self.detokenizer is None else self.detokenizer.stop_string
        text = self._text(prompt, sampling.skip_special_tokens)
        parsed = Parsed(text, "", []) if self._reply is None else self._parsed(text).whole()
        return Completion(
            text=text,
            content=parsed.content,
            reasoning=parsed.reasoning or None,
            tool_calls=parsed.tool_calls,
            token_ids=self.token_ids,
            prompt_token_ids=prompt,
            finish_reason=self.finish_reason,
            stop_reason=stop_string or self._end_token(),
            logprobs=self._logprobs if sampling.logprobs or sampling.top_logprobs else None,
            top_logprobs=self._top_logprobs if sampling.top_logprobs else None,
            routed_experts=self._routing(),
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )

    def _prompt(self) -> list[int]:
        return self.request.prompt[self.request.placeholders :].tolist()

    def _routing(self) -> torch.Tensor | None:
        if not self._routed_experts:
            return None
        fed = len(self.request.prompt) + len(self.token_ids) - 1
        return torch.from_numpy(np.concatenate(self._routed_experts)[:fed])

    def _end_token(self) -> int | None:
        new = self.token_ids
        return new[-1] if new and new[-1] in self.request.end_tokens else None

    def _parsed(self, text: str) -> ResponseParser:
        """The parser, once it has read all the output so far, special tokens included."""
        assert self._reply is not None
        parser = self._parser = self._parser or self._reply.parser()
        if parser.finished:
            return parser
        if self.detokenizer is not None:
            parser.feed(*self.detokenizer.take_with_skipped())
        elif (marked := self._text(self._prompt(), False)) == text:
            parser.feed(text)
        else:
            skipped = map(self._tokenizer.decoder().skipped, set(self.token_ids))
            parser.feed(marked, filter(None, skipped))
        if self.finish_reason:
            parser.finish(cut=self.finish_reason == "length")
        return parser

    def _text(self, prompt: list[int], skip_special_tokens: bool) -> str:
        if self.detokenizer is not None:
            return self.detokenizer.text
        if not (new := self.token_ids) or self._tokenizer.tokenizer is None:
            return ""
        decoder = self._tokenizer.decoder(skip_special_tokens)
        return decoder.continuation(prompt, new if self._end_token() is None else new[:-1])


def jobs_for(
    builder: RequestBuilder,
    inputs: Sequence[Input],
    samplings: Sequence[Sampling],
    streaming: bool = False,
    builders: Sequence[RequestBuilder] = (),
) -> list[Job]:
    """A job for each sample of each prompt. Its request's id is its index.

    `builders` are each prompt's own, where they have adapters.
    """
    builder.require_head("generating")
    _check_memory(builder, inputs, samplings)
    builders, processors, jobs = (
        builders or [builder] * len(inputs),
        Processors(samplings),
        list[Job](),
    )
    seeds = sequence_seeds(inputs, samplings, builder.coordinator)
    texts = [own.text for own in builders]
    grammars = builder.grammars.compile(texts, [prompt.reply for prompt in inputs], samplings)
    for index, (prompt, sampling, tokenizer) in enumerate(
        zip(inputs, samplings, texts, strict=True)
    ):
        new = max_new_tokens(builder, prompt, sampling)
        if sampling.routed_experts and not new:
            raise BadRequest(
                "routed_experts needs a new token; for a prompt alone, use activations"
            )
        builder.check_room(index, len(prompt.ids), new)
        ends = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else tokenizer.end_tokens)}
        if prompt.reply is not None and not sampling.ignore_eos:
            ends |= prompt.reply.format.end_tokens
        start = len(prompt.ids)
        least = start + sampling.min_new_tokens
        constraint: Constraint | None = MinLength(least, ends) if least > start and ends else None
        if streams := streaming or bool(sampling.stop):
            tokenizer.require("stream" if streaming else "a stop string")
        for seed in seeds[index]:
            if (grammar := grammars[index]) is not None:
                constraint = GrammarConstraint(grammar, start, least, ends)
            request = builders[index].request(
                prompt,
                len(jobs),
                max_new_tokens=new,
                sampling=sampling,
                seed=seed,
                end_tokens=ends,
                processors=processors.for_sequence(sampling),
                constraint=constraint,
                streams=streams,
                routing_shape=builder.routing_shape if sampling.routed_experts else None,
            )
            jobs.append(Job(request, tokenizer, prompt.reply))
    return jobs


def max_new_tokens(builder: RequestBuilder, prompt: Input, sampling: Sampling) -> int:
    """Unless a limit was given, a turn or structured output may take all the room there is."""
    wanted = sampling.max_new_tokens
    if "max_new_tokens" not in sampling.model_fields_set:
        wanted = max(wanted, sampling.min_new_tokens)
        if (prompt.is_conversation or sampling._structure()) and not sampling.ignore_eos:
            wanted = max(builder.engine.capacity + 1 - len(prompt.ids), 1)
    return min(wanted, builder.max_length - len(prompt.ids))


def longest_first(jobs: Sequence[Job]) -> list[Request]:
    """The requests to run, in an order that keeps the call from ending in small batches.

    Those that were given no limit and may pass the default one stay in their order, at the front.
    """

    def limit(request: Request) -> float:
        stated = request.sampling.max_new_tokens
        return inf if request.max_new_tokens > stated else stated

    return sorted((job.request for job in jobs if not job.finish_reason), key=limit, reverse=True)


def as_completed(
    engine: Engine, jobs: Sequence[Job]
) -> Generator[tuple[int, Completion], None, None]:
    """Each job's index and result, as it finishes. Closing the generator aborts the rest."""
    with closing(_updates(engine, jobs, Client())) as updated:
        for job in updated:
            if job.finish_reason:
                yield job.request.id, job.completion()
    engine.coordinator.exchange("the last result")  # or a slow reader's rank is left behind


def text_pieces(engine: Engine, job: Job) -> Generator[str, None, Completion]:
    """A job's text as it grows. The request starts when the first piece is asked for."""
    assert job.detokenizer is not None
    return _pieces(engine, job, job.detokenizer.take)


def deltas(engine: Engine, job: Job) -> Generator[Delta, None, Completion]:
    """As `text_pieces`, with a delta for each step."""
    return _pieces(engine, job, job.delta)


def _pieces(engine: Engine, job: Job, take: Callable[[], T]) -> Generator[T, None, Completion]:
    client = Client()
    with closing(_updates(engine, [job], client)) as updated:
        while not job.finish_reason:
            piece = None
            with engine.coordinator.call(f"the next piece of stream {client.number}"):
                while not (piece or job.finish_reason):
                    next(updated)
                    piece = take()
            if piece:
                yield piece
    return job.completion()


def _updates(engine: Engine, jobs: Sequence[Job], client: Client) -> Generator[Job, None, None]:
    """Run jobs, and yield each whenever it has changed. This detokenizes outside the lock."""
    by_id = {job.request.id: job for job in jobs if not job.finish_reason}
    yield from (job for job in jobs if job.finish_reason)
    with closing(engine.outputs(longest_first(jobs), client)) as outputs:
        for output in outputs:
            job = by_id[output.id]
            job.take(output)
            if job.finish_reason:
                engine.abort(output.id, client)
            yield job


def _check_memory(
    builder: RequestBuilder, inputs: Sequence[Input], samplings: Sequence[Sampling]
) -> None:
    """Of the new tokens, only those that are sure to be generated count."""
    nbytes = 0
    for prompt, sampling in zip(inputs, samplings, strict=True):
        new = max_new_tokens(builder, prompt, sampling)
        if not sampling.ignore_eos or sampling.stop or sampling.stop_token_ids:
            new = min(new, 1 if sampling.stop else sampling.min_new_tokens + 1)
        numbers = len(prompt.ids) + new * (1 + sampling.logprobs + 2 * sampling.top_logprobs)
        own = _STOP_STRING_BYTES * len(sampling.stop) + _NUMBER_BYTES * numbers
        if sampling.routed_experts:
            own += 8 * prod(builder.routing_shape) * (len(prompt.ids) + new)
        nbytes += sampling.n * (_SAMPLE_BYTES + own)
    if nbytes < 1 << 20:  # asking how much is free would show in a first token's latency
        return
    what = f"{sum(sampling.n for sampling in samplings)} samples"
    check_fits(nbytes, torch.device("cpu"), what, "make several calls, or lower n or top_logprobs")
