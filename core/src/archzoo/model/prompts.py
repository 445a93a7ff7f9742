"""Checking what the user passed, before any work starts."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from archzoo.engine.sampling import Sampling
from archzoo.errors import ArchzooError
from archzoo.model.text import Text

Prompt = str | Sequence[int]
Prompts = str | Sequence[Prompt]
Conversation = Sequence[Mapping[str, Any]]


def tokenize(
    prompts: Prompts, text: Text, add_special_tokens: bool, vocab: int, max_length: int
) -> list["array[int]"]:
    items = [prompts] if isinstance(prompts, str) else _as_list(prompts, "prompts")
    if strings := {i: item for i, item in enumerate(items) if isinstance(item, str)}:
        encoded = text.encode(list(strings.values()), add_special_tokens)
        for index, ids in zip(strings, encoded, strict=True):
            items[index] = ids
    return [_checked(item, f"prompt {i}", vocab, max_length) for i, item in enumerate(items)]


def conversations_of(given: Conversation | Sequence[Conversation]) -> list[Conversation]:
    """A list of conversations; one bare conversation counts as a list of one."""
    items = _as_list(given, "conversations")
    items = [items] if items and isinstance(items[0], Mapping) else items
    for index, item in enumerate(items):
        messages = item if isinstance(item, list | tuple) else ()
        if not messages or not all(_is_message(message) for message in messages):
            raise ArchzooError(
                f"conversation {index} must be a list of messages such as "
                f"{{'role': 'user', 'content': 'Hello'}}, not {item!r:.80}"
            )
    return items


def samplings_of(
    sampling: Sampling | Sequence[Sampling] | None, options: dict[str, Any], count: int, vocab: int
) -> list[Sampling]:
    """One `Sampling` for each prompt."""
    if sampling is not None and options:
        raise ArchzooError(f"pass either sampling= or {', '.join(options)}, not both")
    sampling = Sampling(**options) if sampling is None else sampling
    distinct = [sampling] if isinstance(sampling, Sampling) else _as_list(sampling, "sampling")
    for item in distinct:
        if not isinstance(item, Sampling):
            raise ArchzooError(f"sampling takes Sampling objects, not {item!r:.80}")
        for name, ids in ("stop_token_ids", item.stop_token_ids), ("logit_bias", item.logit_bias):
            if ids and max(ids) >= vocab:
                raise ArchzooError(
                    f"{name} has the token id {max(ids)}; ids go from 0 to {vocab - 1}"
                )
    if isinstance(sampling, Sampling):
        return distinct * count
    if len(distinct) != count:
        raise ArchzooError(f"sampling has {len(distinct)} entries for {count} prompts")
    return distinct


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or "tool_calls" in message


def _as_list(value: Any, name: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping | set):
        raise ArchzooError(f"{name} must be a list, not {value!r:.80}")
    return list(value)


def _checked(prompt: Any, name: str, vocab: int, max_length: int) -> "array[int]":
    if isinstance(prompt, int):
        raise ArchzooError(f"{name} is the number {prompt}; one prompt of token ids is [[1, 2, 3]]")
    ids = prompt if type(prompt) is list else _as_list(prompt, f"{name}, if it is not text,")
    if not ids:
        raise ArchzooError(f"{name} is empty; it needs at least one token")
    if len(ids) > max_length:
        raise ArchzooError(f"{name} has {len(ids)} tokens, but max_length is {max_length}")
    try:
        tokens = array("i", ids)
        values = np.frombuffer(tokens, np.uint32)  # a negative id reads as a huge one
        if values.max() < vocab and not any(
            ids[i] is True or ids[i] is False for i in (values < 2).nonzero()[0]
        ):
            return tokens
    except (TypeError, OverflowError):
        pass
    bad = next(token for token in ids if not _is_id(token, vocab))
    raise ArchzooError(
        f"{name} has the token id {bad!r:.40}; ids are integers from 0 to {vocab - 1}"
    )


def _is_id(token: Any, vocab: int) -> bool:
    whole = isinstance(token, int | np.integer) and not isinstance(token, bool)
    return whole and 0 <= int(token) < vocab
