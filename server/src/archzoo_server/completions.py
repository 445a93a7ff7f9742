"""/v1/completions."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

from pydantic import model_validator

from archzoo import Completion, Delta, Scores
from archzoo_server import choices
from archzoo_server.fields import Count, Prompts, TopLogprobs, WithChoices
from archzoo_server.logprobs import TextLogprobs
from archzoo_server.served import Served
from archzoo_server.settings import MAX_SEQUENCES
from archzoo_server.wire import Events, Json


class CompletionRequest(WithChoices):
    prompt: Prompts
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _samples(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        if len(self.prompt) * self.n > MAX_SEQUENCES:
            raise ValueError(f"the number of prompts times n must be at most {MAX_SEQUENCES}")
        return self

    def sampling(self) -> Json:
        logprobs = {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs}
        return super().sampling() | logprobs | {"max_new_tokens": self.max_tokens}


class _Echo(NamedTuple):
    text: str
    token_ids: list[int]
    scores: Scores | None


async def handle(served: Served, body: Json) -> Json | Events:
    request, model = CompletionRequest.parse(body), served.model
    served.check_name(request.model)
    for prompt in request.prompt:
        served.check_length([prompt], "prompt")
    options = served.sampling(request) | {"add_special_tokens": request.add_special_tokens}
    writer = _Writer(served, request, await _echoes(served, request) if request.echo else [])
    fields = choices.head(request, "cmpl-", "text_completion")
    if request.stream:
        deltas = model.astream(request.prompt, **options)
        return choices.stream(request, fields, deltas, writer.chunks)
    results = list(enumerate(await model.agenerate(request.prompt, **options)))

    def whole() -> Json:
        written = [writer.choice(index, result) for index, result in results]
        return fields | {"choices": written, "usage": choices.usage(results, request.n)}

    return whole() if request.logprobs is None else await asyncio.to_thread(whole)


async def _echoes(served: Served, request: CompletionRequest) -> list[_Echo]:
    """Scoring comes before generating, which then finds the prompts in the prefix cache."""
    model, special = served.model, request.add_special_tokens
    adapter = served.adapters[request.model]
    tokenized = await model.agenerate(
        request.prompt, 0, add_special_tokens=special, adapter=adapter
    )
    ids = [result.prompt_token_ids for result in tokenized]
    texts = (p if isinstance(p, str) else served.vocabulary.decode(p) for p in request.prompt)
    scores: Sequence[Scores | None] = [None] * len(ids)
    if request.logprobs is not None:
        scores = await model.ascore(ids, 1, request.logprobs, adapter=adapter)
    return await asyncio.to_thread(list, map(_Echo, texts, ids, scores))


class _Writer:
    def __init__(self, served: Served, request: CompletionRequest, echoes: list[_Echo]) -> None:
        self._request, self._echoes = request, echoes
        self._begun: set[int] = set()
        self._logprobs = defaultdict[int, TextLogprobs](lambda: TextLogprobs(served.vocabulary))

    def chunks(self, delta: Delta) -> list[Json]:
        request = self._request
        counts_tokens = request.logprobs is not None or request.return_token_ids
        is_news = delta.text or delta.finish_reason or counts_tokens
        return [self.choice(delta.index, delta)] if is_news else []

    def choice(self, index: int, result: Completion | Delta) -> Json:
        echo = None
        if self._echoes and index not in self._begun:
            self._begun.add(index)
            echo = self._echoes[index // self._request.n]
        return {
            "index": index,
            "text": result.text if echo is None else echo.text + result.text,
            "logprobs": self._logprobs_of(index, result, echo),
            "finish_reason": result.finish_reason,
            **choices.token_ids(self._request, result),
        }

    def _logprobs_of(
        self, index: int, result: Completion | Delta, echo: _Echo | None
    ) -> Json | None:
        if result.logprobs is None:
            return None
        writer, before = self._logprobs[index], None
        if echo is not None and (scores := echo.scores) is not None:
            tops = None
            if scores.top is not None:
                rows = zip(scores.top.token_ids.tolist(), scores.top.logprobs.tolist(), strict=True)
                tops = [{}, *(dict(zip(*row, strict=True)) for row in rows)]
            before = writer.of(echo.token_ids, [None, *scores.logprobs.tolist()], tops, echo.text)
        text = result.text if isinstance(result, Completion) else None
        new = writer.of(result.token_ids, result.logprobs, result.top_logprobs, text)
        return new if before is None else {key: before[key] + new[key] for key in new}
