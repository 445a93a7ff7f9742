"""For each key of a reference, a config in which it matters, and values that show it.

The examples are explored first. The keys that are left are tried in a deeper model, beside each
change that mattered and beside all changed numbers, with other sizes, with the keys that the
reference asks for, with all layers of one kind, and in pairs. Last, a change that the plugin
refuses is tried where it may accept it.
"""

from functools import cached_property
from itertools import product

from archzoo_conformance.keys import refusals, values
from archzoo_conformance.keys.contexts import Context, Finding
from archzoo_conformance.keys.edits import Changes, last_name
from archzoo_conformance.keys.explorer import Explorer, Outcome, is_rope, is_scaled, unit

_DEEPER = 7
"""Blocks: more than the usual periods of layer patterns."""
_LARGE = 1024
"""A number above this may be the size of a part that is switched off."""
_MOST_ASKED = 3
"""How many of the reference's errors in a row are answered, each with the keys that it names."""
_OF_ANY_CACHE = {"sliding_window", "attention_chunk_size", "layer_types"}
"""transformers' KV cache drops tokens by these, even in a family that has no window."""


class Search(Explorer):
    """Nothing runs until the outcome is asked for."""

    @cached_property
    def outcome(self) -> Outcome:
        if self.roots:
            first = self.roots[0]
            self._explore(self.roots)
            self._explore([self.deeper(self.bare(first), _DEEPER), self.deeper(first, _DEEPER)])
            self._explore(self._beside_findings())
            self._explore(self._beside_all_numbers())
            self._explore(self._with_other_sizes())
            self._explore(self._as_the_reference_asks(first))
            self._explore(self._with_layers_alike())
            self._each_list()
            self._in_pairs(first)
            self._outcome.findings[:0] = self._where_accepted()
        return self._outcome

    def never_mattered(self) -> list[str]:
        """A twin's keys are left out, since the plugin's family need not have them."""
        found = {unit(finding.key) for finding in self.outcome.findings} | self._settled
        keys = self.outcome.keys.items()
        found |= {name.rpartition(".")[0] for name, _ in keys}  # a dict is listed by its keys
        own = [name for name, key in keys if key.certain and not key.inherited]
        return [name for name in own if unit(name) not in found]

    def only_in_decoding(self) -> list[Finding]:
        """Changes that move no logit of one pass, but do once the reference uses its KV cache."""
        unproven, differs = set(self.never_mattered()) - _OF_ANY_CACHE, self.runs.decodes_otherwise
        return [
            f
            for f in self.outcome.inert
            if f.key in unproven and f.key in self.run(f.context).reads
            if differs(self.changed(f).config) and differs(f.context.config) is False
        ]

    def length_limit(self) -> list[Finding]:
        """The change that was tried to the longest sequence, which matters even to no logit."""
        found = (f for f in self.outcome.inert if f.key == values.length_key(self.run(f.context)))
        return [f for f in found if not self.run(f.context).keys[f.key].inherited]

    def widths(self) -> list[Finding]:
        """The findings so far of sizes other than the number of blocks."""
        return [f for f in self._outcome.findings if self.is_size(f) and not self.is_depth(f)]

    def smaller(self) -> Changes:
        """Small values for the large sizes, since a part that a change adds may not be tiny."""
        sizes = (
            (f.key, self.run(f.context).keys[f.key].value, f.options[0]) for f in self.widths()
        )
        return {n: new[n] for n, old, new in sizes if isinstance(old, int) and old > 4 * new[n]}

    def _beside_findings(self) -> list[Context]:
        """After a change of options, and in deeper models with the options that were turned on."""
        others = [*self.roots[1:], *self._derived]
        found = [self.deeper(self.bare(c), _DEEPER) for c in others if not is_scaled(c)]
        for finding in self._outcome.findings:
            if not self.is_size(finding):
                found.append(next(self.moving(finding)))
        return list(filter(self._opens_up, found))

    def _beside_all_numbers(self) -> list[Context]:
        """A key may need two that each matter alone, as a pattern needs its layers and a window."""
        first = {f.key: f for f in reversed(self._outcome.findings) if f.context is self.roots[0]}
        found, root = [], self.bare(self.roots[0])
        for kinds in (int, float), (int, float, list):  # a list may overrule a number
            chosen = [f for f in first.values() if type(f.options[0].get(f.key)) in kinds]
            changes = [f.options[0] for f in chosen if not (is_rope(f) or self._only_resizes(f))]
            if len(changes) > 1:
                found.append(self.with_most(root, changes))
        return list(filter(self._opens_up, found))

    def _only_resizes(self, finding: Finding) -> bool:
        before, after = self.run(finding.context), self.run(next(self.moving(finding)))
        adds_parts = after.shapes.keys() - before.shapes.keys() and not self.is_depth(finding)
        return self.is_size(finding) and not adds_parts

    def _with_other_sizes(self) -> list[Context]:
        """An example's sizes may leave a key no room, as heads of two values do the RoPE base."""
        sizes = [f.options[0] for f in self.widths() if f.context is self.roots[0]]
        found = [self.with_most(context, sizes) for context in self._starts()]
        return list(filter(self._opens_up, found))

    def _as_the_reference_asks(self, context: Context) -> list[Context]:
        """A part may need a key that the reference's error names, and sizes that keep it tiny."""
        run, found = self.run(context), []
        pending = self._pending(context)
        large = [n for n in pending if type(v := run.keys[n].value) is int and v > _LARGE]
        for name in (name for name in pending if name in self._never_valid):
            for changes in values.guesses(name, run)[:1]:
                if asked := self._asked_for(context, changes):
                    small = [values.guesses(other, run)[0] for other in large if other != name]
                    start = self.with_most(context, [asked, *small])
                    if new := next(self.moving(finding := Finding(name, start, [changes])), None):
                        self._found(finding)
                        found.append(new)
                        for other in asked:  # even if it is usually a setting of generation
                            self._alone(new, other)
        return found

    def _asked_for(self, context: Context, changes: Changes) -> Changes:
        run, asked = self.run(context), Changes()
        for _ in range(_MOST_ASKED):
            error = self.runs.attempt(self.runs.edit(context.config, changes | asked))
            if not isinstance(error, str):
                break
            for name in run.named_in(error):
                if run.keys[name].value is None and name not in changes | asked:
                    asked |= next(iter(values.guesses(name, run)), {})
        return asked

    def _with_layers_alike(self) -> list[Context]:
        """A key may need several layers of a kind that is rare, or absent by default."""
        return list(filter(self._opens_up, self.alike(self._with_all_companions())))

    def _each_list(self) -> None:
        """Few values of a list are valid, so a guess made with the other keys' is seldom one."""
        inert = self._outcome.inert
        taken = {f.key for f in inert if isinstance(f.options[0].get(f.key), list | dict)}
        for context in [*self._starts(), self._with_all_companions()]:
            for name in self._pending(context):
                if name in taken or isinstance(self.run(context).keys[name].value, list):
                    for start in context, self.bare(context), *self.alike(context):
                        is_open = name not in self._settled and not self._is_spent
                        if is_open and name in self.run(start).keys:
                            self._alone(start, name)

    def alike(self, context: Context) -> list[Context]:
        """With all layers of one kind, for each kind."""
        run = self.run(context)
        key, depth = run.keys.get("layer_types"), values.depth(run)
        if key is None or not isinstance(key.value, list):
            return []
        kinds = dict.fromkeys(kind for kind in (*key.value, *key.strings) if isinstance(kind, str))
        found = (self.after(context, {"layer_types": [kind] * depth}) for kind in kinds)
        return [new for new in found if new and new.config != context.config]

    def _with_all_companions(self) -> Context:
        changes = [context.changes for context in self._starts() if context.changes]
        return self.with_most(self.roots[0], changes, lambda config: not self.is_refused(config))

    def _where_accepted(self) -> list[Finding]:
        findings, found = self._outcome.findings, []
        starts = {scaled: self._starts(scaled) for scaled in (False, True)}
        changed = [next(self.moving(f)) for f in findings if not (is_rope(f) or self.is_size(f))]
        for name, first in {f.key: f for f in reversed(findings)}.items():
            own = last_name(name) in self.run(first.context).keys[name].beside
            if own or not is_rope(first):
                found.append(refusals.where_accepted(self, first, [*starts[own], *changed]))
        return list(filter(None, found))

    def _starts(self, scaled: bool = False) -> list[Context]:
        """The contexts in which some key has mattered."""
        found = {str(f.context): f.context for f in self._outcome.findings}
        return [context for context in found.values() if scaled or not is_scaled(context)]

    def _in_pairs(self, context: Context) -> None:
        """Sizes that the reference ties to each other change only together."""
        keys = self.run(context).keys
        sizes = {name: key.value for name, key in keys.items() if type(key.value) is int}
        others = sorted(sizes, key=lambda name: name in self._settled)
        for name in self._pending(context):
            tied = name in self._never_valid and name in sizes
            for other, factor in product(others if tied else (), (2, 0.5)):
                changes = {name: sizes[name] * 2, other: int(sizes[other] * factor)}
                if other != name and not self._is_spent and self.after(context, changes):
                    starts = context, self.deeper(self.bare(context), _DEEPER)
                    findings = (
                        Finding(name, c, [changes]) for c in starts if name in self.run(c).keys
                    )
                    if finding := next((f for f in findings if any(self.moving(f))), None):
                        self._found(finding)
                        break
