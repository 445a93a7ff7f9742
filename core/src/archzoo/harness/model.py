"""The harness's requests, answered as its own `hf` model answers them."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from jinja2 import TemplateError
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from rich.console import Console
from rich.progress import track

from archzoo.api import prefill_only
from archzoo.api.generate import as_completed, jobs_for
from archzoo.api.model import Model
from archzoo.api.prompts import ids_of, samplings_of
from archzoo.engine.sampling import Sampling
from archzoo.errors import BadRequest, warn
from archzoo.harness.generation import sampling_for
from archzoo.harness.loading import load_model, load_options, open_tokenizer
from archzoo.tokenizer.chat_template import IgnoredRole

_Pair = tuple[list[int], list[int]]
_CALL = 2048
"""Requests scored in one call, between updates of the progress bar."""
T = TypeVar("T")


class ArchzooLM(TemplateLM):  # type: ignore[misc]
    """Takes the options of the harness's `hf` model, and gives its results.

    `pretrained` is a `Model`, or a source for `archzoo.load`, which gets the other options.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Model,
        *,
        tokenizer: Any = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        truncation: bool | None = False,
        max_gen_toks: int = 256,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise BadRequest("enable_thinking=True needs think_end_token, such as '</think>'")
        if not isinstance(chat_template_args, Mapping | None):
            raise BadRequest(f"chat_template_args must be a dict, not {chat_template_args!r:.60}")
        options = load_options(options)
        if isinstance(pretrained, Model):
            if unused := options.keys() - {"device", "max_length"}:
                raise BadRequest(f"the model is loaded already, so {min(unused)} cannot apply")
            self.model, text = pretrained, pretrained._text
            length = pretrained.max_length
        else:
            self.model, text = load_model(pretrained, options)
            length = self.model.config.max_position_embeddings  # `hf` does not scale it for YaRN
        self._generation_config = text._generation or text._config
        self._text = text if tokenizer is None else open_tokenizer(tokenizer, text, options)
        self.tokenizer = self._text.require("the harness")
        self.max_length = min(options.get("max_length") or length, self.model.max_length)
        self.max_gen_toks, self.truncation = max_gen_toks, bool(truncation)
        self.add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id
        # `hf` makes a tokenizer that it loads add BOS, but leaves one that it is given as it is.
        forced = add_bos_token and isinstance(tokenizer, str | os.PathLike | None)
        self._forced_bos: int | None = self.tokenizer.bos_token_id if forced else None
        is_id = isinstance(think_end_token, str) and think_end_token.isdigit()
        self.think_end_token = int(str(think_end_token)) if is_id else think_end_token
        self.enable_thinking = enable_thinking
        self.chat_template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self.chat_template_args["enable_thinking"] = enable_thinking
        self._device = self.model.device

    @property
    def eot_token_id(self) -> int:
        token: int = self.tokenizer.eos_token_id
        return token

    @property
    def prefix_token_id(self) -> int:
        known = self._prefix_token_id, self.tokenizer.bos_token_id
        return next((token for token in known if token is not None), self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(
        self,
        string: str,
        add_special_tokens: bool | None = None,
        left_truncate_len: int | None = None,
        **kwargs: Any,
    ) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._adds_special(
                string, self.tokenizer.decode(self.prefix_token_id)
            )
        [ids] = self._text.encode([string], add_special_tokens and self._forced_bos is None)
        if add_special_tokens and self._forced_bos is not None:
            ids = [self._forced_bos, *ids]
        return ids[-(left_truncate_len or 0) :]

    def tok_decode(self, tokens: int | Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
        return text

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {"continue_final_message": not add_generation_prompt, **self.chat_template_args}
        try:
            return self._text.render(chat_history, options)
        except BadRequest as error:
            rest = [message for message in chat_history if message["role"] != "system"]
            by_template = isinstance(error.__cause__, TemplateError) or type(error) is IgnoredRole
            if not by_template or len(rest) == len(chat_history):
                raise
        warn("the chat template takes no system message, so it is left out, as `hf` leaves it out")
        return self._text.render(rest, options)

    def loglikelihood(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self.enable_thinking:
            raise BadRequest("enable_thinking=True is for generative tasks, not log-likelihoods")
        answers: list[tuple[float, bool]] = super().loglikelihood(requests, disable_tqdm)
        return answers

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        answers = self._score([(context, rest) for _, context, rest in requests])
        for (key, _, _), answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, answer)
        return answers

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        windows = [
            (index, make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
        ]
        totals, answers = [0.0] * len(requests), self._score([pair for _, pair in windows])
        for (index, _), (logprob, _) in zip(windows, answers, strict=True):
            totals[index] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        builder = copy.copy(self.model._parts.builder)
        builder.text = self._text  # stop strings are found with the harness's tokenizer
        asked = [self._generation(*request.args) for request in requests]
        inputs = builder.read([ids for ids, _ in asked], add_special_tokens=False)
        samplings = samplings_of([sampling for _, sampling in asked], {}, len(asked), builder.vocab)
        jobs, texts = jobs_for(builder, inputs, samplings), [""] * len(asked)
        with closing(as_completed(builder.engine, jobs)) as finished:
            for index, completion in _shown(finished, "Generating", len(jobs)):
                texts[index] = self._answer(completion.token_ids, samplings[index].stop)
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _adds_special(self, text: str, prefix: str | None) -> bool:
        return self.add_bos_token is not False and not (prefix and text.startswith(prefix))

    def _generation(self, context: str, options: dict[str, Any]) -> tuple[list[int], Sampling]:
        task = dict(normalize_gen_kwargs(options, self.max_gen_toks))
        count = task.pop("max_gen_toks")
        if count >= self.max_length:
            raise BadRequest(f"max_gen_toks is {count}, but max_length is {self.max_length}")
        until = [s for s in handle_stop_sequences(task.pop("until"), self.tokenizer.eos_token) if s]
        special = self._adds_special(context, self.tokenizer.bos_token)
        ids = self.tok_encode(context, special)
        if self.truncation and len(ids) > (kept := self.tokenizer.model_max_length):
            bos = [self._forced_bos] if special and self._forced_bos is not None else []
            cut = {"truncation": True, "max_length": kept - len(bos)}
            ids = bos + self.tokenizer.encode(context, None, special and not bos, **cut)
        ids = ids[count - self.max_length :] or [self.prefix_token_id]
        config, eos = self._generation_config, self.eot_token_id
        return ids, sampling_for(task, config, len(ids), count, eos, until, self._device)

    def _answer(self, tokens: list[int], until: Sequence[str]) -> str:
        """The text after the model's reasoning, and before the first stop string."""
        end = self.think_end_token
        if isinstance(end, int):
            start = len(tokens) - tokens[::-1].index(end) if end in tokens else 0
            text, end = self.tok_decode(tokens[start:]).lstrip(), None
        else:
            text = self.tok_decode(tokens)
        answer: str = postprocess_generated_text(text, list(until), end)
        return answer

    def _score(self, pairs: Sequence[_Pair]) -> list[tuple[float, bool]]:
        """Pairs run in sorted order, so that a shared prefix is still cached when it is needed."""
        order = sorted(range(len(pairs)), key=lambda index: pairs[index])
        room, sequences, starts = self.max_length + 1, [], []
        for index in order:
            context, rest = pairs[index]
            if len(rest) > self.max_length:
                raise BadRequest(
                    f"request {index} has a continuation of {len(rest)} tokens, "
                    f"but max_length is {self.max_length}"
                )
            ids = ((context or [self.prefix_token_id]) + rest)[-room:]
            sequences.append(ids_of(ids, f"request {index}", self.model._vocab, room))
            starts.append(len(ids) - len(rest))
        calls, results = [slice(i, i + _CALL) for i in range(0, len(pairs), _CALL)], []
        for call in _shown(calls, "Scoring", len(calls)):
            work = prefill_only.score(self.model._builder, sequences[call], starts[call], 0)
            results += work.run(self.model._engine)
        by_index = dict(zip(order, results, strict=True))
        in_order = (by_index[index] for index in range(len(pairs)))
        return [(scores.logprobs.sum().item(), scores.is_greedy) for scores in in_order]


def _shown(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    console = Console(stderr=True)
    return track(items, label, total, console=console, disable=not console.is_terminal)
