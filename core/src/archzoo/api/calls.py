"""From the arguments of any call that generates to its jobs."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

from archzoo.api import prompts as given
from archzoo.api.generate import Job, jobs_for
from archzoo.api.requests import Input, RequestBuilder
from archzoo.engine.sampling import Sampling
from archzoo.errors import BadRequest
from archzoo.tokenizer.tools import parse_tools

Form = Literal["prompts", "conversations", "any"]
"""What a call takes. "any" is either kind, and also one bare list of token ids."""


def jobs_of(
    builder: RequestBuilder,
    prompts: Any,
    form: Form,
    /,
    *,
    streaming: bool = False,
    max_new_tokens: int | None = None,
    sampling: Sampling | Sequence[Sampling] | None = None,
    add_special_tokens: bool | None = None,
    template_options: Mapping[str, Any] | None = None,
    tools: object = None,
    tool_choice: object = None,
    **options: Any,
) -> list[Job]:
    """Everything is checked here, before any work starts."""
    if form == "conversations" and add_special_tokens:
        raise BadRequest("chat takes its special tokens from the template alone")
    if form == "any":
        prompts, form = _either(prompts)
    offered = parse_tools(tools, tool_choice)
    if form == "prompts" and (template_options or offered):
        name = "tools" if offered else "template_options"
        raise BadRequest(f"{name} need a conversation, not a text or token ids")
    items = given.listed(prompts) if form == "prompts" else given.conversations_of(prompts)
    if max_new_tokens is not None:
        options["max_new_tokens"] = max_new_tokens
    samplings = given.samplings_of(sampling, options, len(items), builder.vocab)
    inputs, builders = list[Input](), list[RequestBuilder]()
    for adapter, run in groupby(sampling.adapter for sampling in samplings):
        own = builder.using(adapter, first := len(inputs))  # it may have its own tokenizer
        builders += [own for _ in run]
        part = items[first : len(builders)]
        if form == "conversations":
            inputs += own.read_conversations(part, template_options, offered)
        else:
            inputs += own.read(part, add_special_tokens is None or add_special_tokens)
    return jobs_for(builder, inputs, samplings, streaming, builders)


def _either(prompts: Any) -> tuple[list[Any], Form]:
    items = given.listed(prompts)
    if given.has_conversation(items):
        return items, "conversations"
    is_one = items and not isinstance(items[0], Iterable)
    return [items] if is_one else items, "prompts"
