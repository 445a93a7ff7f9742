"""From a call's prompts to the engine's requests, with input embeddings and intercepts attached."""

import copy
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archzoo.api import prompts as given
from archzoo.api.results import Span
from archzoo.api.structured import Grammars
from archzoo.engine.engine import Engine
from archzoo.engine.request import HiddenHook, Request, Site
from archzoo.errors import BadRequest, Unsupported, some
from archzoo.layers.block_inputs import TokenIds
from archzoo.layers.causal_lm import EMBEDDED, CausalLM
from archzoo.layers.embedding import Embedding
from archzoo.layers.moe import Router
from archzoo.layers.stream import Stream
from archzoo.layers.sublayers import SUBLAYERS, check_unshared, sublayer, within
from archzoo.lora.stack import NamedAdapter
from archzoo.tokenizer.reply_format import Reply
from archzoo.tokenizer.tokenizer import Tokenizer
from archzoo.tokenizer.tools import Tools

Intercept = Callable[[Tensor, Span], Tensor | None]


class Input(NamedTuple):
    """A checked prompt. With `vectors`, its ids only hold their places."""

    ids: "array[int]"
    vectors: Tensor | None = None
    from_block: int | None = None
    """Set if the vectors are the stream that enters this block, and not input embeddings."""
    is_conversation: bool = False
    reply: Reply | None = None
    """Set if the answer has markup for thinking or tool calls."""


_entered: ContextVar[frozenset[object]] = ContextVar("intercepts", default=frozenset())
"""The keys of the intercepts that this thread or asyncio task is inside."""


class RequestBuilder:
    """Everything is checked here, before any work starts."""

    def __init__(self, engine: Engine, text: Tokenizer) -> None:
        self.engine, self.text = engine, text
        self.max_length, self.coordinator = engine.options.max_length, engine.coordinator
        self.vocab, self.hidden = self.module._vocab, self.module.embed._hidden
        self.blocks, self.grammars = len(self.module.blocks), Grammars(engine)
        self._intercepts: dict[object, tuple[Site, Intercept]] = {}
        self._adapter: NamedAdapter | None = None
        self._first = 0

    def using(self, adapter: object, first: int = 0) -> "RequestBuilder":
        """A builder of requests for a named adapter, or None, whose prompts count from `first`."""
        view = copy.copy(self)
        view._first = first
        if adapter is not None:
            view._adapter = self.adapter_named(adapter)
            view.text = view._adapter.text
        return view

    def adapter_named(self, name: object) -> NamedAdapter:
        named = self.engine.adapters.named
        if not isinstance(name, str) or name not in named:
            known = some(list(named)) or "none"
            raise BadRequest(f"no adapter is named {name!r:.60}; add_adapter added: {known}")
        return named[name]

    @property
    def module(self) -> CausalLM:
        return self.engine.module

    @cached_property
    def routing_shape(self) -> tuple[int, int]:
        """The MoE layers, and the experts that a token chooses in each."""
        check_unshared(self.module.blocks, routers := within(self.module, Router), "router")
        top_ks = [router.top_k for router in routers]
        if len(set(top_ks)) != 1:
            raise Unsupported("routed_experts needs a MoE model with one top_k in all its layers")
        if self.engine.options.pipeline_parallel > 1:
            raise Unsupported("routed_experts cannot be had with pipeline_parallel")
        return len(top_ks), top_ks[0]

    def read(
        self, prompts: given.Prompts, add_special_tokens: bool, from_block: int | None = None
    ) -> list[Input]:
        items = given.items_of(prompts, self.text, add_special_tokens)
        if from_block is not None:
            self.check_block(from_block, "from_block")
        inputs, width = [], self.hidden if from_block is None else self.module._width
        for index, item in enumerate(items, self._first):
            name = f"prompt {index}"
            if given.is_vectors(item):
                vectors = given.vectors_of(item, name, width, self.max_length)
                vectors = vectors.detach().to(self.module._device, self.module._dtype, copy=True)
                if not vectors.isfinite().all():
                    raise BadRequest(f"{name} has values that are not finite in {vectors.dtype}")
                inputs.append(Input(array("i", [0]) * len(vectors), vectors, from_block))
            elif from_block is not None:
                raise BadRequest(
                    f"with from_block, {name} must be a stream [tokens, {width}] as "
                    "hidden_states gives it, not text or token ids"
                )
            else:
                inputs.append(Input(given.ids_of(item, name, self.vocab, self.max_length)))
        if given_vectors := [item.vectors for item in inputs if item.vectors is not None]:
            self.coordinator.agree("the model", vectors=given_vectors)
        return inputs

    def read_finished(
        self,
        prompts: Any,
        add_special_tokens: bool,
        template_options: Mapping[str, Any] | None = None,
    ) -> list[Input]:
        """For calls that only read: prompts, or conversations with no generation prompt."""
        if not given.has_conversation(items := given.listed(prompts)):
            if template_options:
                raise BadRequest("template_options need a conversation, not a text or token ids")
            return self.read(items, add_special_tokens)
        options = {} if template_options is None else template_options
        if isinstance(options, Mapping):
            options = {"add_generation_prompt": False, **options}
        return self.read(self._render(items, options), False)

    def read_conversations(
        self,
        conversations: Any,
        template_options: Mapping[str, Any] | None,
        tools: Tools | None = None,
    ) -> list[Input]:
        """The chat template alone adds the special tokens."""
        options = template_options or {}
        if tools is not None and isinstance(options, Mapping):
            if options.get("tools"):
                raise BadRequest("pass tools either as tools= or in template_options, not both")
            options = {**options, "tools": tools.for_template()}
        texts = self._render(conversations, options)
        markup = self.text.reply_format(options, tools is not None) if texts else None
        replies = [
            Reply(markup, markup.template.prefix(t), tools) if markup else None for t in texts
        ]
        return [
            prompt._replace(is_conversation=True, reply=reply)
            for prompt, reply in zip(self.read(texts, False), replies, strict=True)
        ]

    def request(
        self,
        prompt: Input,
        sequence: int,
        *,
        last_hooks: Mapping[Site, HiddenHook] | None = None,
        to_block: int | None = None,
        **fields: Any,
    ) -> Request:
        """`sequence` is the index of its result, and `fields` are more of `Request`'s."""
        ids, vectors, first = prompt[:3]
        hooks: dict[Site, list[HiddenHook]] = {}
        if vectors is not None:
            self._check_vectors(start := EMBEDDED if first is None else first)
            embed = self.module.embed if first is None else None
            hooks[start] = [partial(_embeddings, vectors, embed)]
        for site, function in self.intercepts():
            hooks.setdefault(site, []).append(partial(_intercept, function, sequence, len(ids)))
        for site, hook in (last_hooks or {}).items():
            hooks.setdefault(site, []).append(hook)
        if (hooks or fields.get("probes")) and type(self.module).forward is not CausalLM.forward:
            name = type(self.module).__name__
            raise Unsupported(f"{name} has its own forward(), so its stream cannot be reached")
        if fields.get("max_new_tokens") and any(isinstance(site, tuple) for site in hooks):
            self._check_deterministic()
        blocks = range(first or 0, self.blocks if to_block is None else to_block)
        return Request(
            id=sequence,
            prompt=ids,
            adapter=self._adapter,
            hooks=hooks,
            blocks=None if len(blocks) == self.blocks else blocks,
            placeholders=0 if vectors is None else len(ids),
            **fields,
        )

    def intercepts(self) -> list[tuple[Site, Intercept]]:
        """Those that the caller is inside."""
        return [found for key, found in self._intercepts.copy().items() if key in _entered.get()]

    @contextmanager
    def intercepting(self, block: int, function: Intercept, part: str | None) -> Iterator[None]:
        given.check_integer(block, "block", 0, self.blocks - (part is not None))
        if part is not None:
            self.check_part(part, SUBLAYERS)
            if not (modules := sublayer(self.module.blocks[block], part)):
                raise BadRequest(f"block {block} has no {part}")
            check_unshared(self.module.blocks, modules, part)
        if not callable(function):
            raise BadRequest(f"intercept takes a function of (h, span), not {function!r:.80}")
        key = object()
        try:
            self._intercepts[key] = int(block) if part is None else (int(block), part), function
            _entered.set(_entered.get() | {key})
            yield
        finally:
            self._intercepts.pop(key, None)
            _entered.set(_entered.get() - {key})

    def check_block(self, block: object, name: str, first: int = 0) -> None:
        given.check_integer(block, name, first, self.blocks)

    def check_part(self, part: object, known: Sequence[str]) -> None:
        if part not in known:
            raise BadRequest(f"part is {part!r:.40}; it must be one of {', '.join(known)}")
        if self.engine.options.pipeline_parallel > 1:
            raise Unsupported(f"with pipeline_parallel, a block's {part} cannot be reached")

    def check_room(self, index: int, prompt: int, new: int = 0) -> None:
        # The last new token is never fed back, so it takes no room.
        if prompt + max(new - 1, 0) > (capacity := self.engine.capacity):
            more = f" and up to {new} new ones" if new else ""
            raise BadRequest(
                f"prompt {index} has {prompt} tokens{more}, but the KV cache holds {capacity}; "
                "load with a larger cache_tokens"
            )

    def require_head(self, purpose: str) -> None:
        if self.module._headless:
            raise Unsupported(
                f"{purpose} needs the model's head, and this checkpoint was saved without one; "
                "classify, embed and hidden_states do not"
            )

    def _check_vectors(self, first: int) -> None:
        """Whether the blocks from `first` on need no more than a prompt's vectors."""
        module = self.module
        reason = module._shared_kv(first)
        if first != EMBEDDED and module._carried_into(first):
            reason = "it needs values that are computed before it, beside the stream"
        if reason is not None:
            raise Unsupported(f"this model cannot start at block {first}: {reason}")
        if self._last_id_reader >= first:
            raise Unsupported(
                "this model reads token ids past its embedding, so it takes no vectors as a "
                "prompt; pass text or token ids, and edit the stream with intercept"
            )

    @cached_property
    def _last_id_reader(self) -> int:
        """The last block that reads token ids: -1 for `enter`, and -2 if nothing does."""
        parts = enumerate([self.module.enter, *self.module.blocks, self.module.leave], EMBEDDED)
        return max((i for i, part in parts if part and within(part, TokenIds)), default=-2)

    def _check_deterministic(self) -> None:
        """Kernels and TP add a sub-layer's output before they round it, unless it has a hook."""
        backend = self.engine.runner.backend
        if backend.deterministic and (backend.runs_kernels or self.coordinator.size > 1):
            raise Unsupported(
                "with deterministic=True on a GPU or on ranks, generating under an intercept with "
                "part= would change other requests' bits; edit the stream between blocks instead"
            )

    def _render(self, conversations: Any, options: Mapping[str, Any]) -> list[str]:
        return [
            self.text.render(item, options, f"conversation {index}")
            for index, item in enumerate(given.conversations_of(conversations), self._first)
        ]


def _embeddings(vectors: Tensor, embed: Embedding | None, start: int, h: Stream) -> Tensor:
    """The prompt's own rows. With `embed`, they stand for rows of its table."""
    rows, own = h.tensor(), vectors[start : start + h.shape[0]]
    if embed is not None and len(own):
        own = own * torch.tensor(embed.scale, dtype=own.dtype, device="cpu").item()
        if embed.positions is not None:
            at = torch.arange(start, start + len(own), dtype=torch.int32, device=own.device)
            own = own + embed.positions(Stream(h._step, (len(own),), at)).tensor()
    rows[: len(own)] = own
    return rows


def _intercept(function: Intercept, sequence: int, length: int, start: int, h: Stream) -> Tensor:
    rows = h.tensor()
    edited = function(rows, Span(sequence, start, start + len(rows), length))
    if edited is None:
        return rows
    if not isinstance(edited, Tensor) or edited.shape != rows.shape:
        found = list(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
        raise BadRequest(
            f"an intercept function must return None or a tensor {list(rows.shape)}, not {found}"
        )
    return edited
