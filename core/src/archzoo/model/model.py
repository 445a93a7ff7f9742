"""The model object."""

import gc
from array import array
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor

from archzoo.engine.engine import Engine, not_finite
from archzoo.engine.request import Request
from archzoo.engine.sampling import Sampling
from archzoo.errors import ArchzooError
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stream import Stream
from archzoo.model import prompts as given
from archzoo.model.detokenizer import Detokenizer, continuation
from archzoo.model.prompts import Conversation, Prompt, Prompts
from archzoo.model.text import Text
from archzoo.registry.architecture import Architecture
from archzoo.registry.config import Config


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    """Without special tokens or the stop string; empty if there is no tokenizer."""
    token_ids: list[int]
    """The new tokens, with the one that ended them."""
    prompt_token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None = None
    """One for each new token, if asked for."""


class Model:
    """A loaded checkpoint; `archzoo.load` makes one. Calls from several threads share steps."""

    def __init__(
        self,
        architecture: Architecture,
        config: Config,
        module: CausalLM,
        engine: Engine,
        text: Text,
        max_length: int,
    ) -> None:
        self.architecture = architecture
        self.config = config
        self.max_length = max_length
        self.device = module._device
        self.dtype = module._dtype
        self.backend = engine.runner.backend.name
        self._vocab = module.embed.weight.shape[0]
        self._text = text
        self._open_engine: Engine | None = engine

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, as a transformers object; None if it has none."""
        return self._text.tokenizer

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The checkpoint's own sampling options. To use them: `generate(p, **defaults)`."""
        return self._text.sampling_defaults

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int | None = None,
        *,
        sampling: Sampling | Sequence[Sampling] | None = None,
        add_special_tokens: bool = True,
        **options: Any,
    ) -> list[Completion]:
        """Continue texts or lists of token ids. The options are the fields of `Sampling`.

        Results come in the prompts' order, with the `n` samples of a prompt side by side.
        """
        if max_new_tokens is not None:
            options["max_new_tokens"] = max_new_tokens
        jobs = self._jobs(prompts, sampling, add_special_tokens, options, streaming=False)
        self._engine.run([request for request, _ in jobs if not request.done])
        return [self._completion(*job) for job in jobs]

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
        request, detokenizer = jobs[0]
        assert detokenizer is not None
        return _pieces(self._engine, request, detokenizer)

    def logits(self, prompts: Prompts, *, add_special_tokens: bool = True) -> list[Tensor]:
        """For each prompt, float32 logits [tokens, vocab] on the model's device."""
        engine, module = self._engine, self._engine.runner.model
        tokens = self._tokenize(prompts, add_special_tokens)
        for index, ids in enumerate(tokens):
            self._check_room(index, len(ids), 0)
        with torch.inference_mode(False):
            results = [
                torch.empty(len(ids), module.head.outputs, dtype=torch.float32, device=self.device)
                for ids in tokens
            ]

        def read(result: Tensor, start: int, h: Stream) -> None:
            result[start : start + h.shape[0]] = module.logits(h)

        unused = Sampling()
        engine.run(
            [
                Request(ids, unused, limit=len(ids), reader=partial(read, result))
                for ids, result in zip(tokens, results, strict=True)
            ]
        )
        if not all(result.amax(-1).isfinite().all() for result in results):
            raise not_finite(self.dtype)
        return results

    def close(self) -> None:
        """Free the weights and the cache. Closing twice is harmless."""
        if self._open_engine is not None:
            self._open_engine.close()
            self._open_engine = None
            if self.device.type == "cuda":
                gc.collect()
                torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"{self.dtype} on {self.device}, {self.backend}" if self._open_engine else "closed"
        return f"<archzoo.Model {self.architecture.names[0]}, {state}>"

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise ArchzooError("the model is closed")
        return self._open_engine

    def _tokenize(self, prompts: Prompts, add_special_tokens: bool) -> list["array[int]"]:
        return given.tokenize(prompts, self._text, add_special_tokens, self._vocab, self.max_length)

    def _check_room(self, index: int, prompt: int, new: int) -> None:
        # The last new token is never fed back, so it takes no room.
        if prompt + max(new - 1, 0) > (capacity := self._engine.capacity):
            more = f" and up to {new} new ones" if new else ""
            raise ArchzooError(
                f"prompt {index} has {prompt} tokens{more}, but the cache holds {capacity}; "
                "load with a larger cache_tokens"
            )

    def _jobs(
        self,
        prompts: Prompts,
        sampling: Sampling | Sequence[Sampling] | None,
        add_special_tokens: bool,
        options: dict[str, Any],
        streaming: bool,
    ) -> list[tuple[Request, Detokenizer | None]]:
        tokens = self._tokenize(prompts, add_special_tokens)
        samplings = given.samplings_of(sampling, options, len(tokens), self._vocab)
        jobs = []
        for index, (ids, own) in enumerate(zip(tokens, samplings, strict=True)):
            limit = min(len(ids) + own.max_new_tokens, self.max_length)
            self._check_room(index, len(ids), limit - len(ids))
            ends = {*own.stop_token_ids, *(() if own.ignore_eos else self._text.end_tokens)}
            seed = own.seed
            if seed is None and own.temperature:
                seed = int(torch.randint(2**62, (), device="cpu"))
            for sample in range(own.n):
                request = Request(ids, own, limit=limit, end_tokens=ends, seed=(seed or 0, sample))
                detokenizer = None
                if streaming or own.stop:
                    self._text.require("stream" if streaming else "a stop string")
                    detokenizer = Detokenizer(self._text.decode, ids, own.stop)
                    request.watcher = detokenizer.push
                if not request.generates:
                    request.finish("length")
                jobs.append((request, detokenizer))
        return jobs

    def _completion(self, request: Request, detokenizer: Detokenizer | None) -> Completion:
        prompt = request.tokens[: request.prompt_length].tolist()
        new = request.tokens[request.prompt_length :].tolist()
        text = ""
        if detokenizer is not None:
            detokenizer.finish()
            text = detokenizer.text
        elif new and self.tokenizer is not None:
            shown = new[:-1] if new[-1] in request.end_tokens else new
            text = continuation(self._text.decode, prompt, shown)
        assert request.finish_reason is not None
        return Completion(
            text=text,
            token_ids=new,
            prompt_token_ids=prompt,
            finish_reason=request.finish_reason,
            logprobs=request.logprobs if request.sampling.logprobs else None,
        )


def _pieces(
    engine: Engine, request: Request, detokenizer: Detokenizer
) -> Generator[str, None, None]:
    sent = 0
    with engine.running([request]):
        while not request.done:
            engine.step()
            if piece := detokenizer.text[sent:]:
                sent += len(piece)
                yield piece
    if request.error is not None:
        raise request.error
    detokenizer.finish()
    if piece := detokenizer.text[sent:]:
        yield piece
