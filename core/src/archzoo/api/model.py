"""The model object."""

import gc
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial, wraps
from typing import Any, Literal, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

from archzoo.api import prefill_only
from archzoo.api import prompts as given
from archzoo.api.activations import Part, activations
from archzoo.api.async_calls import AsyncCalls
from archzoo.api.calls import jobs_of
from archzoo.api.engine_thread import EngineThread
from archzoo.api.generate import Job, as_completed, text_pieces
from archzoo.api.lora import Adapters
from archzoo.api.pooling import Pooler
from archzoo.api.progress import progress_bar
from archzoo.api.prompts import Conversation, Prompt, Prompts, Texts
from archzoo.api.requests import Intercept, RequestBuilder
from archzoo.api.results import Completion, Scores
from archzoo.api.sentence_transformers import Embedder
from archzoo.api.weights import NamedTensors, Weights
from archzoo.api.work import Work
from archzoo.engine.engine import Engine
from archzoo.engine.sampling import Sampling
from archzoo.engine.stats import Stats
from archzoo.errors import ArchzooError, BadRequest, EngineDead
from archzoo.lora.adapter import AdaptedModel
from archzoo.lora.peft import AdapterFiles
from archzoo.registry.architecture import Architecture
from archzoo.registry.config import Config
from archzoo.tokenizer.tokenizer import Tokenizer

Method = TypeVar("Method", bound=Callable[..., Any])


def _call(method: Method) -> Method:
    """Every rank must make the call, and an error on one is raised on all."""

    @wraps(method)
    def call(self: "Model", /, *arguments: Any, **options: Any) -> Any:
        def on_every_rank() -> Any:
            with self._coordinator.call(method.__name__):
                self._catch_up()
                return method(self, *arguments, **options)

        return self._engine.fork_guard.call(on_every_rank)

    return cast(Method, call)


class _Parts(NamedTuple):
    """All that holds the weights, and so goes when the model is closed."""

    builder: RequestBuilder
    weights: Weights
    adapters: Adapters
    engine_thread: EngineThread


class Model(AsyncCalls):
    """A loaded checkpoint; `archzoo.load` makes one. Calls from several threads share steps."""

    def __init__(
        self,
        architecture: Architecture,
        config: Config,
        engine: Engine,
        text: Tokenizer,
        embedder: Embedder | None = None,
    ) -> None:
        module = engine.module
        self.architecture = architecture
        self.config = config
        self.max_length = engine.options.max_length
        self.device = module._device
        self.dtype = module._dtype
        self.backend = engine.runner.backend.name
        self._vocab = module.embed._vocab
        self._text = text
        self._embedder = embedder
        self._adapter_embedder: Embedder | None = None
        self._coordinator = engine.coordinator
        builder, weight_map = RequestBuilder(engine, text), architecture._weight_map(config)
        adapted = AdaptedModel(module)
        self._open: _Parts | None = _Parts(
            builder,
            Weights(engine, adapted, weight_map),
            Adapters(builder, adapted, weight_map),
            EngineThread(engine),
        )

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, as a transformers object; None if it has none."""
        return self._text.tokenizer

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The checkpoint's own sampling options. To use them: `generate(p, **defaults)`."""
        return self._text.sampling_defaults

    @_call
    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int | None = None,
        *,
        sampling: Sampling | Sequence[Sampling] | None = None,
        add_special_tokens: bool = True,
        progress: bool | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Continue texts, token ids or input embeddings. The options are the fields of `Sampling`.

        Results come in the prompts' order, with the `n` samples of a prompt side by side.
        `progress` shows a bar or not; by default a long call shows one on a terminal.
        """
        options |= {"max_new_tokens": max_new_tokens, "add_special_tokens": add_special_tokens}
        jobs = jobs_of(self._builder, prompts, "prompts", sampling=sampling, **options)
        return self._complete(jobs, progress)

    @_call
    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        max_new_tokens: int | None = None,
        *,
        sampling: Sampling | Sequence[Sampling] | None = None,
        template_options: Mapping[str, Any] | None = None,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = "auto",
        progress: bool | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Answer conversations, each a list of {"role": ..., "content": ...}, as `generate` does.

        Without `max_new_tokens`, an answer runs to the end of the turn or of the context.
        `template_options` go to the chat template, which alone adds the special tokens.
        `tools` are Python functions or schemas in OpenAI's form. `tool_choice` is "auto", "none",
        "required" or one of them.
        """
        options |= {"max_new_tokens": max_new_tokens, "template_options": template_options}
        options |= {"tools": tools, "tool_choice": tool_choice}
        jobs = jobs_of(self._builder, conversations, "conversations", sampling=sampling, **options)
        return self._complete(jobs, progress)

    @_call
    def as_completed(
        self,
        prompts: Prompts | Sequence[Conversation],
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> Generator[tuple[int, Completion], None, None]:
        """Yield the results of `generate` or `chat` as they finish, each after its index there.

        Dropping the iterator cancels the rest.
        """
        jobs = jobs_of(self._builder, prompts, "any", max_new_tokens=max_new_tokens, **options)
        return as_completed(self._engine, jobs)

    @_call
    def stream(
        self,
        prompt: Prompt | Conversation,
        max_new_tokens: int | None = None,
        *,
        sampling: Sampling | None = None,
        add_special_tokens: bool = True,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generator[str, None, Completion]:
        """Yield the text of one completion in pieces of whole characters.

        `prompt` is a text, a list of token ids or a conversation. Dropping the iterator cancels it.
        The generator's return value is the `Completion`.
        """
        options |= {"max_new_tokens": max_new_tokens, "template_options": template_options}
        options |= {"sampling": sampling, "add_special_tokens": add_special_tokens}
        jobs = jobs_of(self._builder, [prompt], "any", streaming=True, **options)
        if len(jobs) != 1:
            raise BadRequest(f"stream gives one sample, not n={len(jobs)}; use generate")
        return text_pieces(self._engine, jobs[0])

    @_call
    def logits(
        self,
        prompts: Prompts,
        *,
        add_special_tokens: bool = True,
        from_block: int | None = None,
        adapter: str | None = None,
    ) -> list[Tensor]:
        """For each prompt, float32 logits [tokens, vocab] on the model's device.

        With `from_block`, each prompt is the stream [tokens, hidden] that enters that block, and
        earlier blocks do not run.
        """
        builder = self._builder.using(adapter)
        return prefill_only.logits(builder, builder.read(prompts, add_special_tokens, from_block))

    @_call
    def score(
        self,
        prompts: Texts,
        start: int | Sequence[int] = 1,
        top_k: int = 0,
        *,
        add_special_tokens: bool = True,
        template_options: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> list[Scores]:
        """log p(token | earlier tokens), from index `start` on: one int, or one for each prompt.

        What lies before `start` can come from the prefix cache. Logits are never held whole.
        """
        work = self._scoring(prompts, start, top_k, add_special_tokens, template_options, adapter)
        return work.run(self._engine)

    @_call
    def classify(
        self,
        prompts: Texts,
        *,
        add_special_tokens: bool = True,
        template_options: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """A reward model's or classifier's float32 logits [prompts, labels], before any softmax."""
        inputs = self._builder.read_finished(prompts, add_special_tokens, template_options)
        return prefill_only.classify(self._builder, inputs)

    @_call
    def hidden_states(
        self,
        prompts: Prompts,
        layers: int | Sequence[int] | None = None,
        *,
        add_special_tokens: bool = True,
        from_block: int | None = None,
        adapter: str | None = None,
    ) -> list[Tensor]:
        """For each prompt, the stream [len(layers), tokens, hidden]; by default at every layer.

        Layer i enters block i, and the number of blocks means the stream before the final norm.
        No block runs past the last layer asked for. `from_block` resumes, as in `logits`.
        """
        builder = self._builder.using(adapter)
        inputs, first = builder.read(prompts, add_special_tokens, from_block), from_block or 0
        every = range(first, builder.blocks + 1)
        wanted = given.integers_of(every if layers is None else layers, "layers")
        if not wanted:
            raise BadRequest("layers is empty; name at least one")
        for layer in wanted:
            builder.check_block(layer, "a layer", first)
        return prefill_only.hidden_states(builder, inputs, wanted)

    @_call
    def activations(
        self,
        prompts: Texts,
        part: Part,
        layers: int | Sequence[int] | None = None,
        *,
        add_special_tokens: bool = True,
        template_options: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> list[Tensor]:
        """For each prompt, a tensor whose first axis is `layers`; by default all that have `part`.

        "attention" and "mlp" are the sub-layer's output [tokens, hidden], "attention_pattern" is
        [heads, tokens, tokens], and "experts" and "expert_weights" are [tokens, top_k].
        """
        builder = self._builder.using(adapter)
        inputs = builder.read_finished(prompts, add_special_tokens, template_options)
        return activations(builder, inputs, part, layers)

    @_call
    def embed(
        self,
        prompts: Texts,
        pooling: Literal["last", "mean"] | None = None,
        normalize: bool = True,
        *,
        prompt_name: str | None = None,
        add_special_tokens: bool = True,
        template_options: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> Tensor:
        """Float32 [prompts, size]: the stream after the final norm, pooled over tokens.

        Without `pooling`, a sentence-transformers checkpoint's own modules are followed, and any
        other gives its last token. `prompt_name` picks one of such a checkpoint's prompts.
        """
        reading = prompt_name, add_special_tokens, template_options, adapter
        return self._embedding(prompts, pooling, normalize, *reading).run(self._engine)

    def intercept(
        self, block: int, function: Intercept, part: Literal["attention", "mlp"] | None = None
    ) -> AbstractContextManager[None]:
        """Read or edit the stream that enters a block, in this thread's or task's calls inside.

        `function(h, span)` gets some rows [tokens, hidden] of one sequence, in prefill and decode.
        It may keep them, change them in place or return others. Such calls neither read nor fill
        the prefix cache. With `part`, it gets that sub-layer's output instead.
        """
        return self._parts.builder.intercepting(block, function, part)

    @_call
    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Copy in a transformers state dict, or part of one. A bad update changes nothing.

        It goes to the base weights, beneath any adapter. The prefix cache is dropped, and requests
        under way go on from their tokens so far.
        """
        self._parts.weights.update(named_tensors)

    @_call
    def set_adapter(self, source: str | os.PathLike[str] | None) -> None:
        """Use a PEFT LoRA adapter, from a folder or a hub id, in place of any other; or none.

        A bad adapter changes nothing. Requests under way first finish with the one they have.
        """
        self._adapt(None if source is None else self._parts.adapters.open(source))

    @_call
    def add_adapter(self, name: str, source: str | os.PathLike[str] | torch.nn.Module) -> None:
        """Offer a LoRA adapter to requests, as `adapter=name`: a folder, hub id or live PEFT model.

        It replaces any of that name, but not for requests under way. A bad one changes nothing.
        """
        self._parts.adapters.add(name, source)

    @_call
    def remove_adapter(self, name: str) -> None:
        """Requests under way keep it."""
        self._parts.adapters.remove(name)

    @_call
    def get_weight(self, name: str) -> Tensor:
        """A copy of one base weight, under the checkpoint's name and in its layout."""
        self._coordinator.exchange(f"the weight {name}")
        with self._coordinator.lockstep(ArchzooError):
            return self._coordinator.from_holder(self._parts.weights.read(name), self.device)

    @_call
    def get_embed_and_head(self) -> tuple[Tensor, Tensor]:
        """The embedding's and the head's own memory, each [vocab, hidden], for sharing."""
        with self._coordinator.lockstep(ArchzooError):
            embed, head = self._parts.weights.embed_and_head.get()
            share = partial(self._coordinator.from_holder, device=self.device)
            return share(embed), share(head)

    @_call
    def set_embed_and_head(self, embed: Tensor, head: Tensor) -> None:
        """Use these tensors from now on, without a copy, so that two models can share them."""
        self._parts.weights.embed_and_head.set(embed, head)

    @_call
    def release_cache(self) -> None:
        """Free the KV cache's memory, for a trainer to use. The next call takes it again."""
        self._engine.release()
        self._empty_cuda_cache()

    @_call
    def release_weights(self) -> None:
        """As `release_cache`, and move the weights to the host. The next call takes them back.

        After `update_weights` they are back, while the KV cache is still free.
        """
        self._engine.release(self._parts.weights.unshared)
        self._empty_cuda_cache()

    def stats(self) -> Stats:
        """The queue, the KV cache's use, and counts of tokens. Any thread or rank may ask alone."""
        return self._engine.fork_guard.call(self._engine.stats)

    def close(self) -> None:
        """Free the weights and the KV cache. Closing twice is harmless."""
        if self._open is not None:
            self._engine.close()
            self._open = self._embedder = self._adapter_embedder = None
            self._empty_cuda_cache()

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
            raise EngineDead("the model is closed")
        return parts

    @property
    def _engine(self) -> Engine:
        return self._parts.builder.engine

    @property
    def _builder(self) -> RequestBuilder:
        return self._parts.builder

    @property
    def _engine_thread(self) -> EngineThread:
        return self._parts.engine_thread

    def _catch_up(self) -> None:
        self._parts.weights.embed_and_head.follow()

    def _empty_cuda_cache(self) -> None:
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _adapt(self, files: AdapterFiles | None) -> None:
        hidden = self._parts.builder.hidden
        embedder = None if files is None else Embedder.of(files.source, hidden, self.device)
        self._parts.adapters.set(files)
        self._adapter_embedder = embedder
        self._text, self._vocab = self._parts.builder.text, self._parts.builder.vocab

    def _scoring(
        self,
        prompts: Texts,
        start: Any,
        top_k: int,
        add_special_tokens: bool = True,
        template_options: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> Work[list[Scores]]:
        builder = self._builder.using(adapter)
        inputs = builder.read_finished(prompts, add_special_tokens, template_options)
        given.check_integer(top_k, "top_k", 0, self._vocab)
        starts = given.integers_of(start, "start", len(inputs))
        if len(starts) != len(inputs):
            raise BadRequest(f"start has {len(starts)} entries for {len(inputs)} prompts")
        for index, (prompt, first) in enumerate(zip(inputs, starts, strict=True)):
            if prompt.vectors is not None:
                raise BadRequest(f"prompt {index} has no tokens to score; use logits")
            given.check_integer(first, f"the start of prompt {index}", 1, len(prompt.ids))
        return prefill_only.score(builder, [prompt.ids for prompt in inputs], starts, top_k)

    def _embedding(
        self,
        prompts: Texts,
        pooling: Any,
        normalize: bool,
        prompt_name: str | None = None,
        add_special_tokens: bool = True,
        template_options: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> Work[Tensor]:
        builder, prompts = self._builder.using(adapter), given.listed(prompts)
        if template_options or given.has_conversation(prompts):
            prompts = [p.ids for p in builder.read_finished(prompts, False, template_options)]
        if pooling is None and (embedder := self._adapter_embedder or self._embedder):
            inputs, pooler = embedder.prepare(builder, prompts, prompt_name, add_special_tokens)
        elif prompt_name is not None:
            raise BadRequest("prompt_name needs a sentence-transformers checkpoint, and no pooling")
        else:
            pooler = Pooler.named("last" if pooling is None else pooling, builder.hidden)
            inputs = builder.read(prompts, add_special_tokens)
        builder.coordinator.agree("embed", normalize=bool(normalize))
        return prefill_only.embed(builder, inputs, pooler.normalized() if normalize else pooler)

    def _complete(self, jobs: Sequence[Job], progress: bool | None) -> list[Completion]:
        completions: dict[int, Completion] = {}
        with (
            progress_bar(progress, self._engine, completions, len(jobs)),
            closing(as_completed(self._engine, jobs)) as finished,
        ):
            completions.update(finished)
        return [completions[index] for index in range(len(jobs))]
