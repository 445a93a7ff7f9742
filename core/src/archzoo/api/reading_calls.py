"""The model's calls that read prompts, or reach into the stream."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

from torch import Tensor

from archzoo.api import prefill_only
from archzoo.api import prompts as given
from archzoo.api.activations import Part, activations
from archzoo.api.async_calls import AsyncCalls
from archzoo.api.every_rank import on_every_rank
from archzoo.api.pooling import Pooler
from archzoo.api.prompts import Prompts, Texts
from archzoo.api.requests import Intercept
from archzoo.api.results import Scores
from archzoo.api.sentence_transformers import Embedder
from archzoo.api.work import Work
from archzoo.errors import BadRequest


class ReadingCalls(AsyncCalls):
    """A base of `Model`."""

    _embedder: Embedder | None
    _adapter_embedder: Embedder | None

    @on_every_rank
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

    @on_every_rank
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
        return work.run(self._builder.engine)

    @on_every_rank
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

    @on_every_rank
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

        Layer i enters block i, and the number of blocks means the last block's output.
        Several residual streams lie side by side. No block runs past the last layer asked for.
        `from_block` resumes, as in `logits`.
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

    @on_every_rank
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

    @on_every_rank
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
        return self._embedding(prompts, pooling, normalize, *reading).run(self._builder.engine)

    def intercept(
        self, block: int, function: Intercept, part: Literal["attention", "mlp"] | None = None
    ) -> AbstractContextManager[None]:
        """Read or edit the stream that enters a block, in this thread's or task's calls inside.

        `function(h, span)` gets some rows [tokens, hidden] of one sequence, in prefill and decode.
        It may keep them, change them in place or return others. Such calls neither read nor fill
        the prefix cache. With `part`, it gets that sub-layer's output instead.
        """
        return self._builder.intercepting(block, function, part)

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
        given.check_integer(top_k, "top_k", 0, builder.vocab)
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
