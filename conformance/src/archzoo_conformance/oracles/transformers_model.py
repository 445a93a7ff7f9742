"""A reference that is a transformers model."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList

from archzoo_conformance.errors import Skip
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.base import Oracle, Recorder
from archzoo_conformance.results import Part
from archzoo_conformance.scenarios import Tokens, forcing

_CLASSES: dict[Part, re.Pattern[str]] = {
    "norm": re.compile(r"Norm$"),
    "attention": re.compile(r"(Attention|Attn|DeltaNet|Conv|Mixer)$"),
    "mlp": re.compile(r"MLP|Mlp|MoE|Moe|FFN|FeedForward|Experts"),
}
_SDPA = "eager attention overflows float16, so the reference's own error there is that of SDPA"


class TransformersOracle(Oracle):
    """Only parameters change dtype; rotary frequencies and other constants stay in fp32.

    With `by_block`, a block's weights take the working dtype only while it runs.
    """

    def __init__(
        self,
        model: Any,
        name: str,
        notes: list[str],
        prepare: Callable[[Any, int, int], Mapping[str, Any] | None] | None = None,
        by_block: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.name, self.notes = model.eval(), name, notes
        self._prepare, self.by_block = prepare, by_block
        self.decodes_stepwise = prepare is None and self._rotary_keeps_state
        self._stored = {parameter: parameter.data for parameter in model.parameters()}
        self._fp32: set[nn.Parameter] = set()
        """Those that stay in fp32, since the model does not run in 16 bits otherwise."""

    def _compute(self, tokens: Tokens, dtype: torch.dtype) -> Tensor:
        """Eager scores may overflow float16 where SDPA's, if it does the same maths, do not."""
        try:
            logits = super()._compute(tokens, dtype)
        except RuntimeError:
            if dtype == torch.float32 or self._fp32 or not (kept := _kept_in_fp32(self.model)):
                raise
            self._fp32 = kept
            logits = super()._compute(tokens, dtype)
        if dtype != torch.float16 or not logits.isnan().any() or not self.model._supports_sdpa:
            return logits
        expected = self.logits(tokens)
        self.model.set_attn_implementation("sdpa")
        try:
            exact = super()._compute(tokens, torch.float32)
            if (exact - expected).norm() < 1e-3 * expected.norm():
                logits = super()._compute(tokens, dtype)
                if _SDPA not in self.notes:
                    self.notes.append(_SDPA)
        finally:
            self.model.set_attn_implementation("eager")
        return logits

    @property
    def _rotary_keeps_state(self) -> bool:
        kinds = str(getattr(self.model.config.get_text_config(), "rope_parameters", None))
        return "dynamic" in kinds or "longrope" in kinds

    def _pass(self, tokens: Tokens, dtype: torch.dtype, recorder: Recorder | None = None) -> Tensor:
        with self.running(dtype), ExitStack() as hooks:
            length, extra = len(tokens.ids), None
            if self._prepare is not None:
                extra = self._prepare(self.model, length, tokens.prompt or length)
            if recorder is not None:
                self._attach(recorder, hooks)
            output = self.model(torch.tensor([tokens.ids]), use_cache=False, **(extra or {}))
        logits: Tensor = output.logits[0]
        return logits

    def _decode(self, tokens: Tokens, dtype: torch.dtype) -> Tensor:
        seen: list[Tensor] = []
        prompt = torch.tensor([tokens.ids[: tokens.prompt]])
        self.model.generation_config = GenerationConfig()
        with self.running(dtype):
            self.model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=len(tokens.ids) - tokens.first,
                logits_processor=LogitsProcessorList([forcing(tokens, seen)]),
                use_cache=True,
            )
        return torch.stack(seen)

    @contextmanager
    def running(self, dtype: torch.dtype) -> Iterator[None]:
        """Inside, any part of the model computes in `dtype`."""

        def cast(module: nn.Module, to: torch.dtype | None, *_: object) -> None:
            for parameter in module.parameters():
                parameter.data = self._stored[parameter].to(to and held(parameter))

        def held(parameter: nn.Parameter) -> torch.dtype:
            return torch.promote_types(dtype, torch.float32) if parameter in self._fp32 else dtype

        with library.quiet(), ExitStack() as stack:
            stack.callback(self._as_stored)
            stack.callback(_restore, self.model, dict(self.model.named_buffers()))
            _round_buffers(self.model, dtype)
            for code in self._selecting_code:  # `topk` leaves the order of equal scores undefined
                stable = partial(code.select_topk_indices, deterministic=True)
                stack.enter_context(patch.object(code, "select_topk_indices", stable))
            waiting = self._blocks if self.by_block else []
            later = {parameter for block in waiting for parameter in block.parameters()}
            for parameter in self._stored.keys() - later:
                parameter.data = parameter.data.to(held(parameter))
            for block in waiting:
                stack.enter_context(block.register_forward_pre_hook(lambda b, _: cast(b, dtype)))
                stack.enter_context(block.register_forward_hook(lambda b, *_: cast(b, None)))
            if self._rotary_keeps_state:  # it remembers the longest sequence, until a short one
                self.model(torch.zeros(1, 1, dtype=torch.long), use_cache=False)
            yield

    def _as_stored(self) -> None:
        for parameter, stored in self._stored.items():
            parameter.data = stored

    @cached_property
    def _selecting_code(self) -> list[Any]:
        """The Python modules in which an indexer chooses keys."""
        codes = {sys.modules.get(type(module).__module__) for module in self.model.modules()}
        return [code for code in codes if hasattr(code, "select_topk_indices")]

    @cached_property
    def _blocks(self) -> list[nn.Module]:
        text = self.model.config.get_text_config()
        count = getattr(text, "num_layers", None) or getattr(text, "num_hidden_layers", None)
        for name, module in self.model.named_modules():
            in_tower = any(word in name for word in ("vision", "visual", "audio"))
            if isinstance(module, nn.ModuleList) and len(module) == count and not in_tower:
                return list(module)
        raise Skip(f"cannot find the blocks of {type(self.model).__name__}")

    @cached_property
    def _traced(self) -> list[tuple[Part, str, nn.Module]]:
        return list(_parts(self.model, "", self._blocks))

    def _attach(self, recorder: Recorder, hooks: ExitStack) -> None:
        def begin(module: nn.Module, args: Any, kwargs: Any) -> None:
            recorder.begin_part(_first((*args, kwargs.get("hidden_states"), *kwargs.values())))

        def end(part: Part, name: str, module: nn.Module, args: Any, output: Any) -> None:
            recorder.end_part(part, name, _first(output))

        def enter(block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
            if recorder.trace:  # a looped block runs again
                return args, kwargs
            if args:
                return (recorder.leave(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": recorder.leave(kwargs["hidden_states"])}

        def leave(block: nn.Module, args: Any, output: Any) -> Any:
            h = recorder.leave(_first(output))
            return h if isinstance(output, Tensor) else (h, *output[1:])

        blocks = self._blocks
        for part, name, module in self._traced:
            hooks.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(end, part, name)))
        hooks.enter_context(blocks[0].register_forward_pre_hook(enter, with_kwargs=True))
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(leave))


def _kept_in_fp32(model: Any) -> set[nn.Parameter]:
    """As `from_pretrained` keeps them."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return {p for name, p in model.named_parameters() if any(part in name for part in patterns)}


def _parts(
    module: nn.Module, name: str, blocks: list[nn.Module]
) -> Iterator[tuple[Part, str, nn.Module]]:
    """The outermost norms, attentions and MLPs, told by their class names."""
    part = next((p for p, names in _CLASSES.items() if names.search(type(module).__name__)), None)
    children = list(module.named_children())
    # A "norm" with attention inside, like DBRX's NormAttentionNorm, is only a container.
    attends = any(_CLASSES["attention"].search(type(child).__name__) for _, child in children)
    container = (part == "norm" and attends) or any(m in blocks for m in module.modules())
    if part is not None and not container:
        yield part, name, module
        return
    for child_name, child in children:
        yield from _parts(child, child_name, blocks)


def _first(values: Any) -> Tensor:
    """The stream among a module's arguments or results."""
    if isinstance(values, Tensor):
        return values
    return next(value for value in values if isinstance(value, Tensor))


def _round_buffers(model: nn.Module, dtype: torch.dtype) -> None:
    """GPT-1's mask and XGLM's positions are made in the weights' dtype, and must have it."""
    for name, buffer in list(model.named_buffers()):
        if name.endswith((".attn.bias", ".embed_positions.weights")) and buffer.is_floating_point():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer.to(dtype))


def _restore(model: nn.Module, buffers: dict[str, Tensor]) -> None:
    """Some models, such as CTRL, round a buffer to the dtype of a run, for good."""
    for name, now in list(model.named_buffers()):
        if name in buffers and buffers[name].dtype != now.dtype:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffers[name])
