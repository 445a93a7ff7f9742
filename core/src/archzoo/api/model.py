"""The model object."""

import gc
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, Literal, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

from archzoo.api import generate as generation
from archzoo.api import prefill_only
from archzoo.api import prompts as given
from archzoo.api.lora import Adapters
from archzoo.api.prompts import Conversation, Prompt, Prompts
from archzoo.api.requests import Intercept, RequestBuilder
from archzoo.api.results import Completion, Scores
from archzoo.api.weights import NamedTensors, Weights
from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.engine import Engine
from archzoo.engine.sampling import Sampling
from archzoo.errors import ArchzooError
from archzoo.layers.causal_lm import CausalLM
from archzoo.lora.peft import AdapterFiles
from archzoo.registry.architecture import Architecture
from archzoo.registry.config import Config
from archzoo.tokenizer.tokenizer import Tokenizer

Method = TypeVar("Method", bound=Callable[..., Any])


def _on_every_rank(method: Method) -> Method:
    @wraps(method)
    def call(self: "Model", /, *arguments: Any, **options: Any) -> Any:
        with self._parts.builder.ranks.call(method.__name__):
            return method(self, *arguments, **options)

    return cast(Method, call)


class _Parts(NamedTuple):
    """All that holds the weights, and so goes when the model is closed."""

    builder: RequestBuilder
    weights: Weights
    adapters: Adapters


class Model:
    """A loaded checkpoint; `archzoo.load` makes one. Calls from several threads share steps."""

    def __init__(
        self,
        architecture: Architecture,
        config: Config,
        module: CausalLM,
        engine: Engine,
        text: Tokenizer,
        max_length: int,
        ranks: Coordinator | None = None,
    ) -> None:
        self.architecture = architecture
        self.config = config
        self.max_length = max_length
        self.device = module._device
        self.dtype = module._dtype
        self.backend = engine.runner.backend.name
        self._vocab = module.embed._vocab
        self._text = text
        self._ranks = ranks or Coordinator()
        builder = RequestBuilder(engine, text, max_length, self._ranks)
        weight_map = architecture._weight_map(config)
        weights = Weights(engine, weight_map, self._ranks)
        self._open: _Parts | None = _Parts(builder, weights, Adapters(builder, weight_map))

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, as a transformers object; None if it has none."""
        return self._text.tokenizer

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The checkpoint's own sampling options. To use them: `generate(p, **defaults)`."""
        return self._text.sampling_defaults

    @_on_every_rank
    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int | None = None,
        *,
        sampling: Sampling | Sequence[Sampling] | None = None,
        add_special_tokens: bool = True,
        **options: Any,
    ) -> list[Completion]:
        """Continue texts, token ids or input embeddings. The options are the fields of `Sampling`.

        Results come in the prompts' order, with the `n` samples of a prompt side by side.
        """
        if max_new_tokens is not None:
            options["max_new_tokens"] = max_new_tokens
        jobs = self._jobs(prompts, sampling, add_special_tokens, options, streaming=False)
        self._engine.run([request for request, _ in jobs if not request.done])
        return [generation.completion(self._text, job) for job in jobs]

    @_on_every_rank
    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        max_new_tokens: int | None = None,
        *,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Answer conversations, each a list of {"role": ..., "content": ...}, as `generate` does.

        `template_options` go to the chat template, which alone adds the special tokens.
        """
        if options.pop("add_special_tokens", False):
            raise ArchzooError("chat takes its special tokens from the template alone")
        items = given.conversations_of(conversations)
        texts = [self._text.render(item, template_options or {}) for item in items]
        return self.generate(texts, max_new_tokens, add_special_tokens=False, **options)

    @_on_every_rank
    def stream(
        self,
        prompt: Prompt | Conversation,
        max_new_tokens: int | None = None,
        *,
        sampling: Sampling | None = None,
        add_special_tokens: bool = True,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generator[str, None, None]:
        """Yield the text of one completion in pieces of whole characters.

        `prompt` is a text, a list of token ids or a conversation. Dropping the iterator cancels it.
        """
        if max_new_tokens is not None:
            options["max_new_tokens"] = max_new_tokens
        one: Any = prompt
        if isinstance(one, list | tuple) and one and isinstance(one[0], Mapping):
            one = self._text.render(given.conversations_of(one)[0], template_options or {})
            add_special_tokens = False
        elif template_options:
            raise ArchzooError("template_options need a conversation, not a text or token ids")
        jobs = self._jobs([one], sampling, add_special_tokens, options, streaming=True)
        if len(jobs) != 1:
            raise ArchzooError(f"stream gives one sample, not n={len(jobs)}; use generate")
        return generation.pieces(self._engine, self._ranks, jobs[0])

    @_on_every_rank
    def logits(
        self, prompts: Prompts, *, add_special_tokens: bool = True, from_block: int | None = None
    ) -> list[Tensor]:
        """For each prompt, float32 logits [tokens, vocab] on the model's device.

        With `from_block`, each prompt is the stream [tokens, hidden] that enters that block, and
        earlier blocks do not run.
        """
        builder = self._parts.builder
        return prefill_only.logits(builder, builder.read(prompts, add_special_tokens, from_block))

    @_on_every_rank
    def score(
        self,
        prompts: Prompts,
        start: int | Sequence[int] = 1,
        top_k: int = 0,
        *,
        add_special_tokens: bool = True,
    ) -> list[Scores]:
        """log p(token | earlier tokens), from index `start` on: one int, or one for each prompt.

        What lies before `start` can come from the prefix cache. Logits are never held whole.
        """
        builder = self._parts.builder
        inputs = builder.read(prompts, add_special_tokens)
        given.check_integer(top_k, "top_k", 0, self._vocab)
        starts = given.integers_of(start, "start", len(inputs))
        if len(starts) != len(inputs):
            raise ArchzooError(f"start has {len(starts)} entries for {len(inputs)} prompts")
        for index, (prompt, first) in enumerate(zip(inputs, starts, strict=True)):
            if prompt.vectors is not None:
                raise ArchzooError(f"prompt {index} has no tokens to score; use logits")
            given.check_integer(first, f"the start of prompt {index}", 1, len(prompt.ids))
        return prefill_only.score(builder, [prompt.ids for prompt in inputs], starts, top_k)

    @_on_every_rank
    def hidden_states(
        self,
        prompts: Prompts,
        layers: int | Sequence[int] | None = None,
        *,
        add_special_tokens: bool = True,
        from_block: int | None = None,
    ) -> list[Tensor]:
        """For each prompt, the stream [len(layers), tokens, hidden]; by default at every layer.

        Layer i enters block i, and the number of blocks means the stream before the final norm.
        No block runs past the last layer asked for. `from_block` resumes, as in `logits`.
        """
        builder = self._parts.builder
        inputs, first = builder.read(prompts, add_special_tokens, from_block), from_block or 0
        every = range(first, builder.blocks + 1)
        wanted = given.integers_of(every if layers is None else layers, "layers")
        if not wanted:
            raise ArchzooError("layers is empty; name at least one")
        for layer in wanted:
            builder.check_block(layer, "a layer", first)
        return prefill_only.hidden_states(builder, inputs, wanted)

    @_on_every_rank
    def embed(
        self,
        prompts: Prompts,
        pooling: Literal["last", "mean"] = "last",
        normalize: bool = True,
        *,
        add_special_tokens: bool = True,
    ) -> Tensor:
        """Float32 [prompts, hidden]: the stream after the final norm, pooled over tokens."""
        builder = self._parts.builder
        return prefill_only.embed(
            builder, builder.read(prompts, add_special_tokens), pooling, normalize
        )

    def intercept(self, block: int, function: Intercept) -> AbstractContextManager[None]:
        """Read or edit the stream that enters a block, in the calls that this thread starts inside.

        `function(h, span)` gets some rows [tokens, hidden] of one sequence, in prefill and decode.
        It may keep them, change them in place or return others. Such calls neither read nor fill
        the prefix cache.
        """
        return self._parts.builder.intercepting(block, function)

    @_on_every_rank
    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Copy in a transformers state dict, or part of one. A bad update changes nothing.

        The prefix cache is dropped. Requests under way go on from their tokens so far.
        """
        self._parts.weights.update(named_tensors)

    @_on_every_rank
    def set_adapter(self, source: str | os.PathLike[str] | None) -> None:
        """Use a PEFT LoRA adapter, from a folder or a hub id, in place of any other; or none.

        A bad adapter changes nothing. Requests under way go on from their tokens so far.
        """
        self._adapt(None if source is None else self._parts.adapters.open(source))

    @_on_every_rank
    def get_weight(self, name: str) -> Tensor:
        """A copy of one weight, under the checkpoint's name and in its layout."""
        self._ranks.exchange(f"the weight {name}")
        with self._ranks.lockstep(ArchzooError):
            return self._ranks.from_holder(self._parts.weights.read(name), self.device)

    @_on_every_rank
    def get_embed_and_head(self) -> tuple[Tensor, Tensor]:
        """The embedding's and the head's own memory, each [vocab, hidden]. Do not write to it."""
        with self._ranks.lockstep(ArchzooError):
            embed, head = self._parts.weights.ends()
            share = partial(self._ranks.from_holder, device=self.device)
            return share(embed), share(head)

    @_on_every_rank
    def set_embed_and_head(self, embed: Tensor, head: Tensor) -> None:
        """Use these tensors from now on, without a copy, so that two models can share them."""
        self._parts.weights.set_ends(embed, head)

    @_on_every_rank
    def release_cache(self) -> None:
        """Free the cache's memory, for a trainer to use. The next call takes it again."""
        self._engine.release_cache()
        self._give_back()

    def close(self) -> None:
        """Free the weights and the cache. Closing twice is harmless."""
        if self._open is not None:
            self._engine.close()
            self._open = None
            self._give_back()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"{self.dtype} on {self.device}, {self.backend}" if self._open else "closed"
        return f"<archzoo.Model {self.architecture.names[0]}, {state}>"

    @property
    def _parts(self) -> _Parts:
        if (parts := self._open) is None:
            raise ArchzooError("the model is closed")
        return parts

    @property
    def _engine(self) -> Engine:
        return self._parts.builder.engine

    def _give_back(self) -> None:
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _adapt(self, files: AdapterFiles | None) -> None:
        self._parts.adapters.set(files)
        self._text, self._vocab = self._parts.builder.text, self._parts.builder.vocab

    def _jobs(
        self,
        prompts: Prompts,
        sampling: Sampling | Sequence[Sampling] | None,
        add_special_tokens: bool,
        options: dict[str, Any],
        streaming: bool,
    ) -> list[generation.Job]:
        builder = self._parts.builder
        inputs = builder.read(prompts, add_special_tokens)
        samplings = given.samplings_of(sampling, options, len(inputs), self._vocab)
        return generation.jobs_for(builder, inputs, samplings, streaming)
