"""Finding the keys that matter in a given config.

1. Each key is changed alone.
2. Keys that changed nothing are changed all at once, since many matter only together (a switch, a
   window, and the layers that have it). If that moves the logits, the fewest changes that still do
   make a new config to start from.
3. So does any change after which the reference reads keys that it had not read before.
"""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from archzoo_conformance.keys import values
from archzoo_conformance.keys.catalog import Key
from archzoo_conformance.keys.contexts import Context, Contexts, Finding
from archzoo_conformance.keys.edits import DELETED, Changes, last_name
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_GUESSES = 4
_SWITCHES_STAY_ON = 2
"""In this guess, since turning one off may undo what the other changes do."""
_TABLES_STAY_UNSTATED = 1
"""In this one, since stating a table may overrule the older keys that stand for it."""
_MOST_RUNS = 800
"""Once the reference has accepted this many configs, the open keys count as never mattering."""
_NOT_FOR_LOGITS = re.compile(
    r"dropout|pdrop|layerdrop|^init(ializer)?_|loss_(coef|weight)|jitter|^summary_|_token_id$"
    r"|^(use_cache|output_router_logits|pretraining_tp)$"
)
"""The usual settings of training and generation. Each is tried once, and not listed if inert."""


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    inert: list[Finding] = field(default_factory=list)
    """Changes that the reference accepts and ignores."""
    keys: dict[str, Key] = field(default_factory=dict)
    """Every key that came up."""


class Explorer(Contexts):
    def __init__(self, examples: Sequence[tuple[str, TinyCheckpoint]]) -> None:
        super().__init__(examples)
        self._outcome = Outcome()
        self._queue: deque[Context] = deque()
        self._read: set[str] = set()
        self._settled: set[str] = set()
        self._never_valid: set[str] = set()
        self._risky: list[Changes] = []
        """Guesses that were once refused. They are tried last and alone, which saves bisecting."""
        self._derived: list[Context] = []

    def _explore(self, contexts: Sequence[Context]) -> None:
        self._queue += contexts
        while self._queue and not self._is_spent:
            context = self._queue.popleft()
            run, known = self.run(context), self._outcome.keys
            fresh = {name for name in run.reads if name not in self._read}
            self._read |= fresh
            for name in self._pending(context):
                if name not in known or name in fresh or self._is_valid_now(context, name):
                    self._alone(context, name)
            for guess in range(_GUESSES):
                while not self._is_spent and self._together(context, guess):
                    pass

    def _pending(self, context: Context) -> list[str]:
        """After a change of RoPE scaling, only the keys that may have to do with it."""
        run = self.run(context)
        names = [name for name in run.keys if unit(name) not in self._settled]
        if not is_scaled(context):
            return names
        usual = self.run(self.roots[0]).reads
        return [
            name
            for name in names
            if "position" in name
            or name == values.length_key(run)
            or (is_rope_key(name) and last_name(name) != "partial_rotary_factor")
            or (run.keys[name].hint and name in run.reads - usual)
        ]

    def _is_valid_now(self, context: Context, name: str) -> bool:
        """Whether a key for which the reference has refused every value so far takes one here."""
        groups = values.options(name, self.run(context)) if name in self._never_valid else []
        return any(self.after(context, options[0]) for options in groups[:2])

    def _alone(self, context: Context, name: str) -> None:
        before, outcome = self.run(context), self._outcome
        if name not in outcome.keys:
            self._never_valid.add(name)
        outcome.keys.setdefault(name, before.keys[name])
        for options in values.options(name, before):
            # Null, or a name such as "auto", may stand for the value that the key has anyway.
            value, is_number = options[0].get(name, 0), type(before.keys[name].value) is int
            is_null = value is None or (is_number and isinstance(value, str))
            for index, changes in enumerate(options):
                if (new := self.after(context, changes)) is None:
                    continue
                self._follow_reads(new)
                if self.run(new).differs(before):
                    self._found(Finding(name, context, options[index:]))
                    if name.endswith(".rope_type") and not self.run(new).refused:
                        self._queue.append(new)
                    break
                if name in self._never_valid and not is_null:
                    self._never_valid.remove(name)
                    outcome.inert.append(Finding(name, context, [changes]))
                if name not in before.reads:  # it can matter only as the config is parsed
                    break
        if _NOT_FOR_LOGITS.search(last_name(name)):
            self._settled.add(name)

    def _follow_reads(self, context: Context) -> None:
        if (run := self.run(context)).refused:
            return
        known = {unit(name) for name in self._read} | self._settled
        known |= {unit(name) for other in self._queue for name in self.run(other).reads}
        if any(unit(name) not in known for name in run.reads & run.keys.keys()):
            self._queue.append(context)

    def _together(self, context: Context, guess: int) -> bool:
        """Whether that settled a key."""
        before, settled = self.run(context), len(self._settled)
        new, chosen = self._all_at_once(context, guess)
        if not self.run(new).differs(before):
            # Equal numbers may cancel, as when 2 of 2 groups are chosen.
            if guess != 1 or not (found := self._one_more(new, chosen)):
                return False
            new, chosen = found
        for name in sorted(chosen, key=lambda name: not _is_list(chosen[name])):
            rest = {k: v for other, c in chosen.items() if other != name for k, v in c.items()}
            if (fewer := self.after(context, rest)) and self.run(fewer).differs(before):
                new = fewer
                del chosen[name]
        needed = {key: value for changes in chosen.values() for key, value in changes.items()}
        for name in chosen:
            if name in self.run(start := new if len(chosen) > 1 else context).keys:
                self._alone(start, name)
        if len(self._settled) == settled:
            moving = [name for name in chosen if not self._only_allows(context, chosen, name)]
            for name in moving or chosen:
                self._found(Finding(name, context, [needed]))
        if len(self._settled) == settled:
            return False
        self._queue.append(new)
        self._derived.append(new)
        return True

    def _only_allows(self, context: Context, chosen: dict[str, Changes], name: str) -> bool:
        """Whether a change is valid alone, and the others are valid only with it."""
        rest = {k: v for other, c in chosen.items() if other != name for k, v in c.items()}
        return bool(rest and self.after(context, chosen[name]) and not self.after(context, rest))

    def _all_at_once(self, context: Context, guess: int) -> tuple[Context, dict[str, Changes]]:
        """With a guess for each open key. Lists join only the last, as they overrule the rest."""
        chosen = {}
        for name in self._pending(context):
            if guess == _SWITCHES_STAY_ON and self.run(context).keys[name].value is True:
                continue
            states_a_table = is_rope_key(name) and name.partition(".")[0] not in context.config
            if guess == _TABLES_STAY_UNSTATED and states_a_table:
                continue
            guesses = values.guesses(name, self.run(context))
            if guesses and (guess == _GUESSES - 1 or not _is_list(guesses[0])):
                chosen[name] = guesses[guess % 3 % len(guesses)]
        usual = [
            c for n, c in chosen.items() if n not in self._never_valid and c not in self._risky
        ]
        new = self.with_most(context, usual)
        self._risky += [changes for changes in usual if not _holds(new, changes)]
        # Some are valid only once the rest have changed, and some switches only together.
        left = [changes for changes in chosen.values() if not _holds(new, changes)]
        switches = {k: v for changes in left for k, v in changes.items() if isinstance(v, bool)}
        for changes in *left, switches:
            if not _holds(new, changes):
                new = self.after(new, changes) or new
        return new, {name: changes for name, changes in chosen.items() if _holds(new, changes)}

    def _one_more(
        self, context: Context, chosen: dict[str, Changes]
    ) -> tuple[Context, dict[str, Changes]] | None:
        """The first change to one of the integers that moves the logits, if there are several."""
        run = self.run(context)
        names = [n for n in chosen if n in run.reads and type(chosen[n].get(n)) is int]
        for name, value in product(names if len(names) > 1 else (), (1, 4)):
            if (new := self.after(context, {name: value})) and self.run(new).differs(run):
                return new, chosen | {name: {name: value}}
        return None

    def _opens_up(self, context: Context) -> bool:
        """Whether some key that is still open becomes valid here, or matters."""
        if self._is_spent or self.run(context).refused:
            return False
        for guess in 0, 1, _GUESSES - 1:
            new, chosen = self._all_at_once(context, guess)
            if self.run(new).differs(self.run(context)):
                return True
            if guess == 1 and self._one_more(new, chosen):
                return True
        return False

    def _found(self, finding: Finding) -> None:
        """A null settles nothing: the key's other values may matter elsewhere."""
        changes, findings = finding.options[0], self._outcome.findings
        if all((finding.key, changes) != (other.key, other.options[0]) for other in findings):
            findings.append(finding)
        if changes.get(finding.key, 0) is not None:
            self._settled.add(unit(finding.key))

    @property
    def _is_spent(self) -> bool:
        return len(self.runs.accepted) >= _MOST_RUNS


def is_rope(finding: Finding) -> bool:
    """Whether it changes a table of RoPE settings, or starts from a changed one."""
    return is_rope_key(finding.key) or _states_rope(finding.changes)


def is_rope_key(name: str) -> bool:
    return name.startswith(("rope_parameters", "rope_scaling"))


def unit(name: str) -> str:
    """A scaling's own keys are tested in one RoPE table, not again in each layer type's."""
    own = name.startswith("rope_parameters.") and last_name(name) in values.OF_A_SCALING
    return f"rope_parameters.{last_name(name)}" if own and last_name(name) != "rope_type" else name


def is_scaled(context: Context) -> bool:
    return _states_rope(context.changes)


def _states_rope(changes: Changes) -> bool:
    """Deleting a table scales nothing, and lets the older keys that it overruled matter."""
    return any(is_rope_key(name) and value is not DELETED for name, value in changes.items())


def _holds(context: Context, changes: Changes) -> bool:
    return all(context.changes.get(key, DELETED) == value for key, value in changes.items())


def _is_list(changes: Changes) -> bool:
    return any(isinstance(value, list) for value in changes.values())
