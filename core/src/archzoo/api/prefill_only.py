"""Calls that only read prompts: logits, scores, hidden states, embeddings and classes.

Results are allocated before the work starts, and filled chunk by chunk on the device.
"""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod

import numpy as np
import torch
from torch import Tensor

from archzoo.api.pooling import Pooler
from archzoo.api.requests import Input, RequestBuilder
from archzoo.api.results import Scores, Top
from archzoo.api.work import Work
from archzoo.device import check_fits
from archzoo.engine.loop import not_finite
from archzoo.engine.request import HiddenHook, RowConsumer, Site
from archzoo.engine.runner.sampler import log_softmax
from archzoo.errors import ArchzooError, Unsupported
from archzoo.layers.stream import Stream


def logits(builder: RequestBuilder, inputs: Sequence[Input]) -> list[Tensor]:
    builder.require_head("logits")
    check_room(builder, inputs)
    shapes = [(len(prompt.ids), builder.module.head.outputs) for prompt in inputs]
    results = empty(builder, "the logits", shapes)

    def take(result: Tensor, at: int, rows: Tensor) -> None:
        result[at : at + len(rows)] = rows

    consumers = [RowConsumer("logits", partial(take, result)) for result in results]
    builder.engine.run([builder.request(p, i, consumer=consumers[i]) for i, p in enumerate(inputs)])
    builder.coordinator.from_last_stage(*results)
    if not all(result.amax(-1).isfinite().all() for result in results):
        raise not_finite(builder.module._dtype)
    return results


def score(
    builder: RequestBuilder, sequences: Sequence["array[int]"], starts: Sequence[int], top_k: int
) -> Work[list[Scores]]:
    """A sequence's last token is never fed in, so it may lie one past `max_length`."""
    builder.require_head("score")
    scored = [ids[start:] for ids, start in zip(sequences, starts, strict=True)]
    bounds = list(pairwise(accumulate(map(len, scored), initial=0)))
    joined = b"".join(scored)
    builder.coordinator.agree("score", prompts=joined, start=bounds, top_k=top_k)
    ids = np.frombuffer(joined, np.int32).astype(np.int64)
    targets = torch.from_numpy(ids).to(builder.module._device)
    total = len(targets)
    shapes = [(total,), (total, top_k)]
    best, top_ids = empty(builder, "the top tokens", shapes, torch.int64)
    logprobs, top_logprobs = empty(builder, "the scores", shapes)
    top = Top(top_logprobs, top_ids)

    def take(offset: int, at: int, logits: Tensor) -> None:
        rows, every = slice(offset + at, offset + at + len(logits)), log_softmax(logits)
        logprobs[rows] = every.gather(1, targets[rows, None])[:, 0]
        best[rows] = logits.argmax(-1)
        if top_k:
            top.logprobs[rows], top.token_ids[rows] = every.topk(top_k)

    requests = []
    for index, (tokens, start, (low, high)) in enumerate(
        zip(sequences, starts, bounds, strict=True)
    ):
        builder.check_room(index, len(tokens) - 1)
        if high > low:
            consumer = RowConsumer("fp32 logits", partial(take, low - (start - 1)), start - 1)
            prompt, length = Input(tokens[:-1]), min(len(tokens), builder.max_length)
            requests.append(builder.request(prompt, index, consumer=consumer, rope_length=length))

    def finish() -> list[Scores]:
        builder.coordinator.from_last_stage(logprobs, best, *top)
        if logprobs.isnan().any():
            raise not_finite(builder.module._dtype)
        greedy = (best == targets).tolist()
        return [
            Scores(
                logprobs=logprobs[low:high],
                is_greedy=all(greedy[low:high]),
                top=Top(top.logprobs[low:high], top.token_ids[low:high]) if top_k else None,
            )
            for low, high in bounds
        ]

    return Work(requests, finish)


def hidden_states(
    builder: RequestBuilder, inputs: Sequence[Input], layers: Sequence[int]
) -> list[Tensor]:
    check_room(builder, inputs)
    builder.coordinator.agree("hidden_states", layers=list(layers))
    shapes = [(len(layers), len(prompt.ids), builder.module._width) for prompt in inputs]
    results = empty(builder, "the hidden states", shapes, builder.module._dtype)
    places = {layer: [i for i, other in enumerate(layers) if other == layer] for layer in layers}

    def keep(result: Tensor, layer: int, start: int, h: Stream) -> Tensor:
        for place in places[layer]:
            result[place, start : start + h.shape[0]] = h.tensor()
        return h.tensor()

    requests = []
    for index, (prompt, result) in enumerate(zip(inputs, results, strict=True)):
        hooks: dict[Site, HiddenHook] = {layer: partial(keep, result, layer) for layer in places}
        requests.append(builder.request(prompt, index, last_hooks=hooks, to_block=max(layers)))
    builder.engine.run(requests)
    return results


def embed(builder: RequestBuilder, inputs: Sequence[Input], pooler: Pooler) -> Work[Tensor]:
    check_room(builder, inputs)
    builder.coordinator.agree("embed", pooling=[*pooler.modes, len(pooler.layers), pooler.skip])
    [result] = empty(builder, "the embeddings", [(len(inputs), pooler.width)])
    chunks: dict[int, list[Tensor]] = {}

    def take(index: int, first: int, at: int, rows: Tensor) -> None:
        if at == first:
            chunks[index] = []
        chunks[index].append(rows)
        # One sum at the end, so that where the chunks were cut makes no difference.
        if at + len(rows) == len(inputs[index].ids):
            result[index] = pooler(torch.cat(chunks.pop(index)), first)

    requests = []
    for index, prompt in enumerate(inputs):
        first = pooler.first_row(len(prompt.ids))
        consumer = RowConsumer("normed", partial(take, index, first), first)
        requests.append(builder.request(prompt, index, consumer=consumer))

    def finish() -> Tensor:
        builder.coordinator.from_last_stage(result)
        if not result.isfinite().all():
            raise ArchzooError(f"the embeddings are not finite in {builder.module._dtype}")
        return result

    return Work(requests, finish)


def classify(builder: RequestBuilder, inputs: Sequence[Input]) -> Tensor:
    """As transformers, at each prompt's last token that is not the config's `pad_token_id`."""
    head = builder.module._classifier
    if head is None or head.weight is head.placeholder:
        raise Unsupported(
            "classify needs a ...ForSequenceClassification checkpoint, or an adapter that was "
            "trained on one; score gives log-probabilities"
        )
    check_room(builder, inputs)
    [result] = empty(builder, "the logits", [(len(inputs), len(head.weight))])

    def take(index: int, last: int, at: int, rows: Tensor) -> None:
        if at == last:
            result[index] = head.logits(rows[0])

    requests = []
    for index, (ids, vectors, *_) in enumerate(inputs):
        pad = head.pad_token if vectors is None else None
        last = next((at for at in reversed(range(len(ids))) if ids[at] != pad), 0)
        consumer = RowConsumer("normed", partial(take, index, last), last)
        requests.append(builder.request(inputs[index], index, consumer=consumer))
    builder.engine.run(requests)
    builder.coordinator.from_last_stage(result)
    if not result.isfinite().all():
        raise not_finite(builder.module._dtype)
    return result


def check_room(builder: RequestBuilder, inputs: Sequence[Input]) -> None:
    for index, prompt in enumerate(inputs):
        builder.check_room(index, len(prompt.ids))


def empty(
    builder: RequestBuilder,
    what: str,
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype = torch.float32,
) -> list[Tensor]:
    device, remedy = builder.module._device, "pass fewer or shorter prompts in a call"
    check_fits(sum(map(prod, shapes)) * dtype.itemsize, device, what, remedy)
    with torch.inference_mode(False):
        return [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
