"""Validating a call's prompts and sampling options, before any work starts."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor

from archzoo.engine.sampling import Sampling
from archzoo.errors import BadRequest
from archzoo.tokenizer.messages import is_message
from archzoo.tokenizer.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Tensor
"""A text, token ids, or input embeddings [tokens, hidden]."""
Prompts = str | Sequence[Prompt] | Tensor
Conversation = Sequence[Any]
"""Messages: dicts in transformers' or OpenAI's form, or the `openai` client's objects."""
Texts = Prompts | Conversation | Sequence[Conversation]
"""What a call takes that only reads."""


def listed(prompts: Prompts) -> list[Any]:
    """One item for each prompt."""
    if is_vectors(prompts):
        return list(prompts) if prompts.ndim == 3 else [prompts]
    return [prompts] if isinstance(prompts, str) else _as_list(prompts, "prompts")


def items_of(prompts: Prompts, text: Tokenizer, add_special_tokens: bool) -> list[Any]:
    """One item for each prompt, with texts turned into token ids."""
    items = listed(prompts)
    if strings := {i: item for i, item in enumerate(items) if isinstance(item, str)}:
        encoded = text.encode(list(strings.values()), add_special_tokens)
        for index, ids in zip(strings, encoded, strict=True):
            items[index] = ids
    return items


def is_vectors(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point()


def vectors_of(prompt: Tensor, name: str, hidden: int, max_length: int) -> Tensor:
    if prompt.ndim != 2 or prompt.shape[1] != hidden:
        raise BadRequest(
            f"{name} is a float tensor {list(prompt.shape)}; token ids are integers, "
            f"and input embeddings are [tokens, {hidden}]"
        )
    _check_length(len(prompt), name, max_length)
    return prompt


def check_integer(value: object, name: str, low: int, high: int) -> None:
    if not _is_integer(value) or not low <= value <= high:
        raise BadRequest(f"{name} is {value!r:.40}; it must be an integer from {low} to {high}")


def integers_of(value: Any, name: str, repeat: int = 1) -> list[Any]:
    """A list as it is, and one number `repeat` times."""
    return [value] * repeat if isinstance(value, int | np.integer) else _as_list(value, name)


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


def has_conversation(items: list[Any]) -> bool:
    return is_conversation(items) or any(map(is_conversation, items))


def conversations_of(given: Conversation | Sequence[Conversation]) -> list[Conversation]:
    """One bare conversation counts as a list of one."""
    items = _as_list(given, "conversations")
    return [items] if is_conversation(items) else items


def samplings_of(
    sampling: Sampling | Sequence[Sampling] | None, options: dict[str, Any], count: int, vocab: int
) -> list[Sampling]:
    """One `Sampling` for each prompt."""
    if sampling is not None and options:
        raise BadRequest(f"pass either sampling= or {', '.join(options)}, not both")
    sampling = Sampling(**options) if sampling is None else sampling
    distinct = [sampling] if isinstance(sampling, Sampling) else _as_list(sampling, "sampling")
    for item in distinct:
        if not isinstance(item, Sampling):
            raise BadRequest(f"sampling takes Sampling objects, not {item!r:.80}")
        check_integer(item.top_logprobs, "top_logprobs", 0, vocab)
        for name, ids in ("stop_token_ids", item.stop_token_ids), ("logit_bias", item.logit_bias):
            if ids and max(ids) >= vocab:
                raise BadRequest(
                    f"{name} has the token id {max(ids)}; ids go from 0 to {vocab - 1}"
                )
    if isinstance(sampling, Sampling):
        return distinct * count
    if len(distinct) != count:
        raise BadRequest(f"sampling has {len(distinct)} entries for {count} prompts")
    return distinct


def _as_list(value: Any, name: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping | set):
        raise BadRequest(f"{name} must be a list, not {value!r:.80}")
    return list(value)


def ids_of(prompt: Any, name: str, vocab: int, max_length: int) -> "array[int]":
    if isinstance(prompt, int):
        raise BadRequest(f"{name} is the number {prompt}; one prompt of token ids is [[1, 2, 3]]")
    ids = prompt if type(prompt) is list else _as_list(prompt, f"{name}, if it is not text,")
    _check_length(len(ids), name, max_length)
    try:
        tokens = array("i", ids)
        values = np.frombuffer(tokens, np.uint32)  # a negative id reads as a huge one
        if values.max() < vocab and not any(
            ids[i] is True or ids[i] is False for i in (values < 2).nonzero()[0]
        ):
            return tokens
    except (TypeError, OverflowError):
        pass
    bad = next(token for token in ids if not (_is_integer(token) and 0 <= token < vocab))
    raise BadRequest(f"{name} has the token id {bad!r:.40}; ids are integers from 0 to {vocab - 1}")


def _check_length(length: int, name: str, max_length: int) -> None:
    if not length:
        raise BadRequest(f"{name} is empty; it needs at least one token")
    if length > max_length:
        raise BadRequest(f"{name} has {length} tokens, but max_length is {max_length}")


def _is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
