"""Checking a user's own checkpoint."""

import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import archzoo
from archzoo import Architecture, ArchzooError, Model, testing
from archzoo_conformance import plugins, tolerance
from archzoo_conformance.comparison import compare, with_resampling
from archzoo_conformance.errors import Mismatch, Skip, one_line
from archzoo_conformance.oracles import select
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.oracles.library import commonest_dtype
from archzoo_conformance.results import Curve, Result, Subject, Verdict
from archzoo_conformance.scenarios import Scenario, Tokens

_TOKENS = 128
_DECODED = 32
_DECODED_BY_BLOCK = 16
"""Fewer, since each step reads the whole checkpoint again."""


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    reference: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    plugin: str | None = None
    architecture: str | None = None
    """To run the model as, whatever its config names."""
    device: str = "auto"
    dtype: str = "auto"
    backend: str = "auto"
    text: str | None = None
    tokens: int | None = None
    max_kl: float | None = None
    by_block: bool = False
    trust_remote_code: bool = False
    seed: int = 0
    trace: bool = False
    """Go through the blocks even if the logits are right, for the plots."""


def check(
    options: Options, progress: Callable[[int, int, str], None]
) -> tuple[Subject, dict[str, Any]]:
    """The results, and the settings that "auto" and the defaults came to."""
    with ExitStack() as stack:
        progress(0, 3, "loading")
        run = _Run(options, stack)
        subject = Subject(name=options.model, plugin=run.plan.architecture.plugin)
        for done, (name, step) in enumerate(run.steps()):
            progress(min(done + 1, 2), 3, name)
            try:
                result = step()
            except Skip as skip:
                result = Result(status="skipped", reason=str(skip))
            labels = {"check": name, "backend": run.model.backend, "dtype": run.dtype}
            subject.results.append(result.model_copy(update=labels))
        settings: dict[str, Any] = {"device": str(run.model.device), "backend": run.model.backend}
        settings |= {"dtype": run.dtype, "tokens": len(run.ids)}
        return subject, settings | ({"loading": "block by block"} if run.by_block else {})


class _Run:
    def __init__(self, options: Options, stack: ExitStack) -> None:
        self.options, self._stack = options, stack
        self._device = testing.parse_device(options.device)
        self._dtype = testing.parse_dtype(options.dtype)
        testing.select_backend(options.backend, self._device)
        where: dict[str, Any] = {"revision": options.revision, "subfolder": options.subfolder}
        self.source = testing.Source(options.model, **where)
        self.other = None if options.reference is None else testing.Source(options.reference)
        self.plan = testing.Blueprint.read(self.source, self._chosen())
        self.ids = self._ids()
        plain = stack.enter_context(testing.dequantised_tensors(self.source, self.plan))
        self.quantised = plain is not None
        self.tensors = plain or stack.enter_context(testing.stored_tensors(self.source))
        self.by_block = options.by_block or not self._fits()
        self.model = stack.enter_context(self._load(where))
        self.dtype = str(self.model.dtype).removeprefix("torch.")

    def steps(self) -> Iterator[tuple[str, Callable[[], Result]]]:
        """A lossy copy is judged by its own weights; how far it lies from its original is apart."""
        lossy = self.other is not None and (self.quantised or self.options.max_kl is not None)
        oracle, narrowed = self._oracle(self.source if lossy else self.other or self.source)
        decoded = _DECODED_BY_BLOCK if self.by_block else _DECODED
        prompt = max(1, len(self.ids) - decoded)
        yield "prefill", partial(self._compare, oracle, None, self.options.trace or None)
        yield "decode", partial(self._compare, oracle, prompt, None)
        if self.other is not None and (lossy or narrowed):
            yield "distance", partial(self._distance, self._oracle(self.other, exact=True)[0])

    def _chosen(self) -> Architecture | str | None:
        """Another family's own reference would prove nothing about this checkpoint."""
        plugin, name = self.options.plugin, self.options.architecture
        if name is None:
            return plugin
        chosen = plugins.choose(plugin, [name])[0][name]
        its_own = self.source.config().get("model_type") in (chosen.model_type, *chosen.model_types)
        return chosen if its_own else replace(chosen, reference=None)

    def _compare(self, oracle: Oracle, prompt: int | None, trace: bool | None) -> Result:
        def attempt(samples: int, trace: bool | None) -> Result:
            batches = [[Tokens(self._ids(sample), prompt)] for sample in range(samples)]
            return compare(self.model, oracle, Scenario(batches), trace)

        if self.options.text is None and testing.routers(self.model):
            return with_resampling(attempt, self.model.dtype, trace)
        return attempt(1, trace)

    def _distance(self, original: Oracle) -> Result:
        (ours,), expected = self.model.logits([self.ids]), original.logits(Tokens(self.ids))
        found, bound = tolerance.measures(ours.cpu(), expected), self.options.max_kl
        curve = Curve(ours=tolerance.points(tolerance.relative_errors(ours.cpu(), expected)))
        result = Result(
            status="skipped", reference=original.name, measures=found, by_position=curve
        )
        if bound is None:
            result.reason = "the distance from the original is only reported; --max-kl bounds it"
        else:
            result.verdict = Verdict(measure="kl", value=found.kl, bound=bound)
            result.status = result.verdict.status
        return result

    def _ids(self, sample: int = 0) -> tuple[int, ...]:
        options, plan = self.options, self.plan
        limits = plan.config.max_position_embeddings, plan.max_positions
        limit = min(limit for limit in limits if limit is not None) - 1
        if options.text is None:
            vocabulary = range(testing.vocabulary(plan))
            count = options.tokens or min(_TOKENS, limit)
            ids = random.Random(f"{options.seed} {sample}").choices(
                vocabulary, k=min(count, limit + 1)
            )
        else:
            text = testing.Tokenizer(self.source, plan.raw, options.trust_remote_code)
            ids = text.encode([options.text], True)[0][: options.tokens]
            count = len(ids)
        if not 2 <= count <= limit:
            raise ArchzooError(f"{count} tokens cannot be checked; this model takes 2 to {limit}")
        return tuple(ids)

    def _fits(self) -> bool:
        """Whether there is room for the model, and for the reference in two dtypes at once."""
        count = sum(tensor.numel() for tensor in self.tensors.values())
        if self._device.type == "cuda":
            size = (self._dtype or self.plan.stated_dtype or torch.float32).itemsize
            if 1.2 * count * size > torch.cuda.mem_get_info(self._device)[0]:
                return False
        return count * (4 + 4 + 8) < _memory() / 2

    def _load(self, where: Mapping[str, Any]) -> AbstractContextManager[Model]:
        options, room = self.options, len(self.ids) + 1
        sizes: dict[str, Any] = {
            "max_length": room,
            "cache_tokens": 2 * room + 128,
            "max_batch_tokens": None,
        }
        dtype = self._dtype or (torch.float32 if self._device.type == "cpu" else None)
        if self.by_block and not self.quantised:  # packed weights are checked as they run
            dtype = dtype or self.plan.stated_dtype or commonest_dtype(self.tensors)
            return testing.load_by_block(
                self.source, self.plan, self._device, dtype, options.backend, sizes
            )
        chosen: dict[str, Any] = {"plugin": self.plan.architecture, "backend": options.backend}
        return archzoo.load(
            options.model, self._device, dtype or "auto", **where, **chosen, **sizes
        )

    def _oracle(self, source: testing.Source, exact: bool = False) -> tuple[Oracle, bool]:
        """The reference for a checkpoint, and whether its weights were rounded to the model's."""
        raw, own = testing.unquantised_config(source.config()), source is self.source
        if not own and raw != source.config():
            raise ArchzooError(f"{source.name} is quantised; give the original as the reference")
        dequantised = own and self.quantised
        tensors = self.tensors if own else self._stack.enter_context(testing.stored_tensors(source))
        stored = commonest_dtype(self.tensors)
        narrowed = (
            not (exact or dequantised)
            and stored.itemsize == 2
            and commonest_dtype(tensors) != stored
        )
        if narrowed:
            tensors = {  # a converter may keep some, such as norms, as they were
                name: tensor.to(self.tensors[name].dtype if name in self.tensors else stored)
                for name, tensor in tensors.items()
            }
        has_code = not dequantised and "AutoModelForCausalLM" in (raw.get("auto_map") or {})
        try:
            if has_code and self.options.trust_remote_code:
                source.fetch(["*.py"])
                oracle = select.own_code(str(source.folder), stored if narrowed else None)
            else:
                architecture = self.plan.architecture if own else testing.claimant(raw, self.plan)
                oracle = select.Reference(architecture, raw, tensors).open(tensors, self.by_block)
            vocabulary = oracle.logits(Tokens((0,))).shape[-1]
            if vocabulary != (ours := self.plan.module.head.outputs):
                raise Mismatch(f"its vocabulary has {vocabulary} tokens, and the model's {ours}")
            oracle.logits(Tokens(self.ids))
        except Exception as error:
            offer = has_code and not self.options.trust_remote_code
            remedy = "; --trust-remote-code runs the checkpoint's own code" if offer else ""
            raise ArchzooError(
                f"cannot make a reference of {source.name}: {one_line(error)}{remedy}"
            ) from error
        if dequantised:
            oracle.name += " with the weights that archzoo dequantises"
        if not own:
            rounding = f", rounded to {stored}".replace("torch.", "") if narrowed else ""
            oracle.name += f" with the weights of {source.name}{rounding}"
        return oracle, narrowed


def _memory() -> int:
    """The machine's memory in bytes, or a container's share of it."""
    total = 16 << 30  # where the system does not say
    with suppress(AttributeError, OSError, ValueError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
