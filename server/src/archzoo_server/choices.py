"""The envelope of chat and text completions: an id, choices and usage, whole or as a stream."""

import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing

from archzoo import Completion, Delta
from archzoo_server.fields import WithChoices
from archzoo_server.wire import DONE, Events, Json, dumps, new_id


def head(request: WithChoices, prefix: str, kind: str) -> Json:
    return {
        "id": new_id(prefix),
        "object": kind,
        "created": int(time.time()),
        "model": request.model,
    }


def usage(results: Iterable[tuple[int, Completion]], n: int) -> Json:
    """A prompt counts once, whatever `n` is."""
    prompt = new = 0
    for index, result in results:
        prompt += 0 if index % n else len(result.prompt_token_ids)
        new += len(result.token_ids)
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def token_ids(request: WithChoices, result: Completion | Delta) -> Json:
    """A choice's ids, if they were asked for. A stream has the prompt's in its last chunk."""
    if not request.return_token_ids:
        return {}
    whole = result.completion if isinstance(result, Delta) else result
    prompt = {} if whole is None else {"prompt_token_ids": whole.prompt_token_ids}
    return {"token_ids": result.token_ids} | prompt


async def stream(
    request: WithChoices,
    fields: Json,
    deltas: AsyncGenerator[Delta, None],
    choices_of: Callable[[Delta], list[Json]],
) -> Events:
    """A chunk for each choice that `choices_of` gives. Their common start is encoded once."""
    with_usage, finished = request.stream_options.include_usage, dict[int, Completion]()
    start = f'data: {dumps(fields | {"usage": None} if with_usage else fields)[:-1]},"choices":['
    async with aclosing(deltas):
        async for delta in deltas:
            if delta.completion is not None:
                finished[delta.index] = delta.completion
            if choices := choices_of(delta):
                yield "".join([f"{start}{dumps(choice)}]}}\n\n" for choice in choices])
    if with_usage:
        last = fields | {"choices": [], "usage": usage(finished.items(), request.n)}
        yield f"data: {dumps(last)}\n\n"
    yield DONE
