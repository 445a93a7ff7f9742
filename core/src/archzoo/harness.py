"""A model for lm-evaluation-harness, registered as "archzoo" when this module is imported.

`python -m archzoo.harness` is the harness's own command, with that model known to it.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from archzoo.api import prefill_only
from archzoo.api.generate import as_completed
from archzoo.api.load import load
from archzoo.api.model import Model
from archzoo.api.prompts import ids_of
from archzoo.engine.sampling import Sampling
from archzoo.errors import ArchzooError

try:
    import lm_eval.models  # noqa: F401  The harness lists its own only while it knows none.
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise ImportError(f"archzoo.harness needs `pip install lm-eval`: {error}") from error

__all__ = ["ArchzooLM"]
_Pair = tuple[list[int], list[int]]
_CALL = 2048
"""Requests scored in one call, between updates of the progress bar."""
T = TypeVar("T")


class ArchzooLM(TemplateLM):  # type: ignore[misc]
    """Tokenizes and truncates as the harness's `hf` model does, so that results compare.

    `pretrained` is a `Model`, or a source for `archzoo.load`, which gets the other options. The
    engine makes its own batches, so the batch sizes have no effect.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Model,
        *,
        add_bos_token: bool | None = None,
        max_gen_toks: int = 256,
        batch_size: object = None,
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, Model):
            if unused := sorted(options.keys() - {"device"}):
                raise ArchzooError(f"the model is loaded already, so {unused[0]} cannot apply")
            self.model = pretrained
        else:
            split = any(options.get(f"{kind}_parallel", 1) != 1 for kind in ("tensor", "pipeline"))
            if split and options.get("device") == "cuda:0":  # the harness's own default
                options["device"] = "cuda"
            self.model = load(pretrained, **options)
        self.tokenizer = self.model._text.require("the harness")
        self.max_length, self.max_gen_toks = self.model.max_length, max_gen_toks
        self._add_bos_token, self._device = add_bos_token, self.model.device

    @property
    def eot_token_id(self) -> int:
        token: int = self.tokenizer.eos_token_id
        return token

    @property
    def prefix_token_id(self) -> int:
        token: int | None = self.tokenizer.bos_token_id
        return self.eot_token_id if token is None else token

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        if add_special_tokens is None:
            prefix = self.tokenizer.bos_token or self.tokenizer.eos_token
            has_prefix = bool(prefix) and string.startswith(prefix)
            add_special_tokens = self._add_bos_token is not False and not has_prefix
        return self.model._text.encode([string], add_special_tokens)[0]

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {"continue_final_message": not add_generation_prompt}
        return self.model._text.render(chat_history, options)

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
        samplings = [self._sampling(request.args[1]) for request in requests]
        prompts = []
        for request, sampling in zip(requests, samplings, strict=True):
            ids = self.tok_encode(request.args[0]) or [self.prefix_token_id]
            prompts.append(ids[-(self.max_length - sampling.max_new_tokens) :])
        inputs = self.model._parts.builder.read(prompts, add_special_tokens=False)
        jobs, texts = self.model._jobs(inputs, None, samplings, {}), [""] * len(prompts)
        with closing(as_completed(self.model._engine, jobs)) as finished:
            for index, completion in _shown(finished, "Generating", len(jobs)):
                texts[index] = completion.text
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _score(self, pairs: Sequence[_Pair]) -> list[tuple[float, bool]]:
        """Pairs run in sorted order, so that a shared prefix is still cached when it is needed."""
        order = sorted(range(len(pairs)), key=lambda index: pairs[index])
        room, sequences, starts = self.max_length + 1, [], []
        for index in order:
            context, rest = pairs[index]
            if len(rest) > self.max_length:
                raise ArchzooError(
                    f"request {index} has a continuation of {len(rest)} tokens, "
                    f"but max_length is {self.max_length}"
                )
            ids = ((context or [self.prefix_token_id]) + rest)[-room:]
            sequences.append(ids_of(ids, f"request {index}", self.model._vocab, room))
            starts.append(len(ids) - len(rest))
        calls, results = [slice(i, i + _CALL) for i in range(0, len(pairs), _CALL)], []
        for call in _shown(calls, "Scoring", len(calls)):
            results += prefill_only.score(
                self.model._parts.builder, sequences[call], starts[call], 0
            )
        by_index = dict(zip(order, results, strict=True))
        in_order = (by_index[index] for index in range(len(pairs)))
        return [(scores.logprobs.sum().item(), scores.is_greedy) for scores in in_order]

    def _sampling(self, asked: dict[str, Any]) -> Sampling:
        options = dict(normalize_gen_kwargs(asked, self.max_gen_toks))
        count, until = options.pop("max_gen_toks"), [s for s in options.pop("until") if s]
        if count >= self.max_length:
            raise ArchzooError(f"max_gen_toks is {count}, but max_length is {self.max_length}")
        if options.pop("do_sample"):
            options.setdefault("temperature", 1.0)
        if options.pop("num_beams", 1) != 1 or options.pop("n", 1) != 1:
            raise ArchzooError("the task asks for beams or several samples, which is not supported")
        # A special token leaves no text, so it could not be found as a string.
        added = self.tokenizer.get_added_vocab()
        ends = [added[text] for text in until if text in added]
        return Sampling(max_new_tokens=count, stop=until, stop_token_ids=ends, **options)


def _shown(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    console = Console(stderr=True)
    return track(items, label, total, console=console, disable=not console.is_terminal)


register_model("archzoo")(ArchzooLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
