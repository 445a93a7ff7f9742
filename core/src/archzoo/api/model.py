"""The model object."""

import gc
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from archzoo.api.calls import jobs_of
from archzoo.api.engine_thread import EngineThread
from archzoo.api.every_rank import on_every_rank
from archzoo.api.generate import Job, as_completed, text_pieces
from archzoo.api.lora import Adapters
from archzoo.api.progress import progress_bar
from archzoo.api.prompts import Conversation, Prompt, Prompts
from archzoo.api.reading_calls import ReadingCalls
from archzoo.api.requests import RequestBuilder
from archzoo.api.results import Completion
from archzoo.api.sentence_transformers import Embedder
from archzoo.api.weights import NamedTensors, Weights
from archzoo.engine.engine import Engine
from archzoo.engine.sampling import Sampling
from archzoo.engine.stats import Stats
from archzoo.errors import ArchzooError, BadRequest, EngineDead
from archzoo.lora.adapter import AdaptedModel
from archzoo.lora.peft import AdapterFiles
from archzoo.registry.architecture import Architecture
from archzoo.registry.config import Config
from archzoo.tokenizer.tokenizer import Tokenizer


class _Parts(NamedTuple):
    """All that holds the weights, and so goes when the model is closed."""

    builder: RequestBuilder
    weights: Weights
    adapters: Adapters
    engine_thread: EngineThread


class Model(ReadingCalls):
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
        self._vocab = module._vocab
        self._text = text
        self._embedder = embedder
        self._adapter_embedder = None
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

    @on_every_rank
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

    @on_every_rank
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

    @on_every_rank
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

    @on_every_rank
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

    @on_every_rank
    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Copy in a transformers state dict, or part of one. A bad update changes nothing.

        It goes to the base weights, beneath any adapter. The prefix cache is dropped, and requests
        under way go on from their tokens so far.
        """
        self._parts.weights.update(named_tensors)

    @on_every_rank
    def set_adapter(self, source: str | os.PathLike[str] | None) -> None:
        """Use a PEFT LoRA adapter, from a folder or a hub id, in place of any other; or none.

        A bad adapter changes nothing. Requests under way first finish with the one they have.
        """
        self._adapt(None if source is None else self._parts.adapters.open(source))

    @on_every_rank
    def add_adapter(self, name: str, source: str | os.PathLike[str] | torch.nn.Module) -> None:
        """Offer a LoRA adapter to requests, as `adapter=name`: a folder, hub id or live PEFT model.

        It replaces any of that name, but not for requests under way. A bad one changes nothing.
        """
        self._parts.adapters.add(name, source)

    @on_every_rank
    def remove_adapter(self, name: str) -> None:
        """Requests under way keep it."""
        self._parts.adapters.remove(name)

    @on_every_rank
    def get_weight(self, name: str) -> Tensor:
        """A copy of one base weight, under the checkpoint's name and in its layout."""
        self._coordinator.exchange(f"the weight {name}")
        with self._coordinator.lockstep(ArchzooError):
            return self._coordinator.from_holder(self._parts.weights.read(name), self.device)

    @on_every_rank
    def get_embed_and_head(self) -> tuple[Tensor, Tensor]:
        """The embedding's and the head's own memory, each [vocab, hidden], for sharing."""
        with self._coordinator.lockstep(ArchzooError):
            embed, head = self._parts.weights.embed_and_head.get()
            share = partial(self._coordinator.from_holder, device=self.device)
            return share(embed), share(head)

    @on_every_rank
    def set_embed_and_head(self, embed: Tensor, head: Tensor) -> None:
        """Use these tensors from now on, without a copy, so that two models can share them."""
        self._parts.weights.embed_and_head.set(embed, head)

    @on_every_rank
    def release_cache(self) -> None:
        """Free the KV cache's memory, for a trainer to use. The next call takes it again."""
        self._engine.release()
        self._empty_cuda_cache()

    @on_every_rank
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

    def _complete(self, jobs: Sequence[Job], progress: bool | None) -> list[Completion]:
        completions: dict[int, Completion] = {}
        with (
            progress_bar(progress, self._engine, completions, len(jobs)),
            closing(as_completed(self._engine, jobs)) as finished,
        ):
            completions.update(finished)
        return [completions[index] for index in range(len(jobs))]
