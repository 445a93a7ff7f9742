"""Changing an example so that the reference still accepts it."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from archzoo import ArchzooError, testing
from archzoo_conformance import structure
from archzoo_conformance.keys import values
from archzoo_conformance.keys.edits import DELETED, Changes, Config, describe
from archzoo_conformance.keys.runs import Run, Runs
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint, full_config


class Context(NamedTuple):
    """An example, after some changes. The reference accepts it."""

    example: str
    changes: Changes
    config: Config

    def __str__(self) -> str:
        return self.example + (f" with {describe(self.changes)}" if self.changes else "")


@dataclass(frozen=True)
class Finding:
    """In `context`, the first of `options` moves the reference's logits. The rest are untried."""

    key: str
    context: Context
    options: values.Options

    @property
    def changes(self) -> Changes:
        return self.context.changes | self.options[0]


class Contexts:
    """An architecture's examples, and the configs that can be made from them."""

    def __init__(self, examples: Sequence[tuple[str, TinyCheckpoint]]) -> None:
        self.examples, self.base = examples, examples[0][1]
        self.runs = Runs(self.base)
        self._refusals: dict[str, str | None] = {}

    @cached_property
    def roots(self) -> list[Context]:
        return [Context(label, {}, t.config) for label, t in self.examples if self.runs(t.config)]

    def run(self, context: Context) -> Run:
        run = self.runs(context.config)
        assert run is not None
        return run

    def after(self, context: Context, changes: Changes) -> Context | None:
        """None unless the reference accepts it. Per-layer lists follow a change of depth."""
        before = self.run(context)
        count = changes.get(values.depth_key(before) or "")
        for lists in resized(context.config, values.depth(before), count):
            config = self.runs.edit(context.config, lists | changes)
            if (run := self.runs(config)) is None:
                continue
            if "head_dim" in changes and self.base.is_native and _is_stray_head_dim(before, run):
                return None
            if run.crashed and not self._is_ignored(context.config, config, changes):
                return None
            inherited = any(before.keys[k].inherited for k in changes if k in before.keys)
            if run.logits is not None or not inherited:
                return Context(context.example, context.changes | lists | changes, config)
        return None

    def changed(self, finding: Finding) -> Context:
        """The context after the first of the options."""
        context = self.after(finding.context, finding.options[0])
        assert context is not None
        return context

    def moving(self, finding: Finding) -> Iterator[Context]:
        """The context after each of the options that moves the logits."""
        before = self.run(finding.context)
        for changes in finding.options:
            if (new := self.after(finding.context, changes)) and self.run(new).differs(before):
                yield new

    def is_size(self, finding: Finding) -> bool:
        """Whether it is a number that changes a tensor's shape, or the number of blocks."""
        before, after = self.run(finding.context), self.run(next(self.moving(finding)))
        resizes = any(after.shapes.get(name, old) != old for name, old in before.shapes.items())
        is_number = type(finding.options[0].get(finding.key)) is int
        return is_number and (resizes or self.is_depth(finding))

    def is_depth(self, finding: Finding) -> bool:
        """Whether it is the number of blocks, under any of its names."""
        before, after = self.run(finding.context), self.run(next(self.moving(finding)))
        return finding.key == values.depth_key(before) or values.depth(after) != values.depth(
            before
        )

    def refusal(self, config: Config) -> str | None:
        """The plugin's. A crash is no refusal, and is left for a case to report."""
        if (key := json.dumps(config, sort_keys=True)) not in self._refusals:
            architecture, self._refusals[key] = self.base.architecture, None
            try:
                testing.blueprint(architecture, full_config(architecture, config))
            except Exception as error:
                self._refusals[key] = str(error) if isinstance(error, ArchzooError) else None
        return self._refusals[key]

    def is_refused(self, config: Config) -> bool:
        return self.refusal(config) is not None

    def deeper(self, context: Context, blocks: int) -> Context:
        """With this many blocks if the reference takes that, and otherwise as it is."""
        run = self.run(context)
        if (before := values.depth(run)) >= blocks:
            return context
        name = values.depth_key(run)
        count = {} if name is None else {name: blocks}
        implied = {name: key.value for name, key in run.keys.items() if "." not in name}
        for changes in count, count | next(resized(implied, before, blocks)):  # a list may set it
            if (new := self.after(context, changes)) and values.depth(self.run(new)) > before:
                return new
        return context

    def bare(self, context: Context) -> Context:
        """Without the lists and dicts that it can do without, which may overrule other keys."""
        for name, value in context.config.items():
            if isinstance(value, list | dict) and name != "architectures":
                context = self.after(context, {name: DELETED}) or context
        return context

    def with_most(
        self,
        context: Context,
        changes: Sequence[Changes],
        accepts: Callable[[Config], bool] = lambda config: True,
    ) -> Context:
        """After as many of the changes as go together, found by bisection."""
        merged = {key: value for change in changes for key, value in change.items()}
        if merged and (new := self.after(context, merged)) and accepts(new.config):
            return new
        if len(changes) > 1:
            for half in changes[: len(changes) // 2], changes[len(changes) // 2 :]:
                context = self.with_most(context, half, accepts)
        return context

    def _is_ignored(self, before: Config, after: Config, changes: Changes) -> bool:
        """Whether the plugin builds the same model after a change of sizes or switches."""
        if not all(isinstance(value, int) for value in changes.values()):
            return False
        architecture = self.base.architecture
        try:
            first, second = (
                testing.blueprint(architecture, full_config(architecture, config)).module
                for config in (before, after)
            )
        except ArchzooError:
            return False
        return structure.difference(first, second, strict=True) is None


def resized(config: Config, blocks: int, count: int | None) -> Iterator[Changes]:
    """Ways to repeat a config's per-layer lists, or to cut them, to `count` items."""
    lists = {k: v for k, v in config.items() if isinstance(v, list) and len(v) == blocks}
    lists.pop("architectures", None)
    if not isinstance(count, int) or not lists:
        yield {}
        return
    repeated = {name: (value * count)[:count] for name, value in lists.items()}
    # A pair of floats in a model of two blocks is more likely a range.
    yield {k: v for k, v in repeated.items() if not any(isinstance(item, float) for item in v)}
    yield repeated


def _is_stray_head_dim(before: Run, after: Run) -> bool:
    """transformers' RoPE reads `head_dim` even where the heads do not, which is no valid config."""
    key = before.keys.get("head_dim")
    return key is not None and not key.hint and before.shapes == after.shapes
