"""Finding the case of the suite that a wrong plugin fails, without running all of the others.

Every case here is one that `archzoo check` runs on that plugin. They come in another order, and
what depends on the reference alone is worked out once for all copies of a plugin.
"""

import json
from contextlib import suppress
from functools import cache, cached_property, partial
from hashlib import sha1

import torch

from archzoo import ArchzooError, testing
from archzoo_conformance import comparison, suite, tiny_checkpoint
from archzoo_conformance.checks import defaults, depth, engine, keys
from archzoo_conformance.comparison import PLAIN, outcome
from archzoo_conformance.keys.edits import last_name
from archzoo_conformance.keys.explorer import Outcome
from archzoo_conformance.keys.runs import Runs
from archzoo_conformance.keys.search import Search
from archzoo_conformance.oracles.select import Reference
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

STAGES = "alone", "prefill", "until", "whole", "everything"
"""From the cheapest to the dearest."""


class _Enough(Exception):
    pass


class Until(Search):
    """The search up to its first finding of one of these keys. A finding is never taken back."""

    def __init__(self, tiny, paths):
        super().__init__([("example 0", tiny)])
        self._paths = paths

    @cached_property
    def outcome(self):
        with suppress(_Enough):
            self._search()
        found = self._outcome.findings, self._outcome.inert
        return Outcome(*([f for f in own if self._is_wanted(f.context, f.key)] for own in found))

    def _search(self):
        Search.outcome.func(self)

    def _alone(self, context, name):
        super()._alone(context, name)
        if any(self._is_wanted(f.context, f.key) for f in self._outcome.findings):
            raise _Enough

    def _is_wanted(self, context, name):
        return any(path in self._paths for path in (name, *self.run(context).keys[name].aliases))


class Alone(Until):
    """Every search begins by changing each key alone, in the example."""

    def _search(self):
        for root in self.roots:
            for name in self._pending(root):
                if self._is_wanted(root, name):
                    Search._alone(self, root, name)


class Copies:
    """Judges copies of a right plugin that differ from it only in how they read a config."""

    def __init__(self, right, monkeypatch):
        self._controls = {}
        monkeypatch.setattr(comparison, "localise", lambda *_: (None, None))  # no verdict needs it
        _share(monkeypatch, Runs, "_run", _run_key)
        _share(monkeypatch, Reference, "open", _oracle_key)
        _share(monkeypatch, tiny_checkpoint, "_layout", lambda c: c.to_json_string(use_diff=False))
        self._tiny = TinyCheckpoint(right, right.examples[0], 0)
        self._worst = cache(partial(worst, right))
        self._control("prefill", "", [])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._tiny.__exit__()

    def fails(self, wrong, paths, same_on_example, stages=STAGES):
        """Whether it fails a case, which the right plugin must not fail too."""
        options = suite.Options([PLAIN], only=["prefill"])
        try:
            tiny = TinyCheckpoint(wrong, wrong.examples[0], 0)
            tiny.oracle.logits(Tokens((0, 1)))
        except Exception:
            return next(suite.run("", wrong, options)).status == "failed"
        with tiny:
            for stage in stages:
                for label, case in _cases(tiny, stage, paths, same_on_example):
                    if outcome(case).status == "failed":
                        self._control(stage, label, paths)
                        return True
        return False

    def _control(self, stage, label, paths):
        if (stage, label) not in self._controls:
            cases = dict(_cases(self._tiny, stage, paths, True))
            # A case may exist only for the copy. Then nothing less than all of them will do.
            self._controls[stage, label] = outcome(cases.get(label, self._worst))
        found = self._controls[stage, label]
        assert found.status != "failed", (label, found.reason or found.verdict)


def worst(architecture):
    """The first failure among the checks that read a config."""
    options = suite.Options(
        [PLAIN], only=["prefill", "draft", "keys", "defaults", "depth", "wrapper"]
    )
    failed = (r for r in suite.run("", architecture, options) if r.status == "failed")
    return next(failed, Result(status="passed"))


def _cases(tiny, stage, paths, same_on_example):
    if stage == "prefill":
        return [("", partial(engine.run, "prefill", tiny, PLAIN))]
    if stage == "everything":
        return [("", partial(worst, tiny.architecture))]
    if stage == "whole":
        search = Search([("example 0", tiny)])
        every = (case for check in (keys, defaults, depth) for case in check.cases(search))
        words = *map(last_name, paths), "default", "past", "no base"
        return (case for case in every if any(word in case[0] for word in words))
    search = {"alone": Alone, "until": Until}[stage](tiny, paths)
    judge, findings = keys._Judge(search), search.outcome.findings
    if same_on_example:  # there the copy is the right plugin
        judge._verdicts[json.dumps(tiny.config, sort_keys=True)] = Result(status="passed")
    own = [(keys._label(finding), partial(judge.follows, finding)) for finding in findings]
    own += [("limit", partial(keys._limit, search, f)) for f in search.length_limit()]
    # The whole search may put another finding first if the plugin refuses this one.
    if any(search.is_refused(next(search.moving(finding)).config) for finding in findings):
        return own
    stated = [(f"defaults of {paths}", partial(defaults._stated_defaults, search))]
    return own + stated if same_on_example else stated + own


def _share(monkeypatch, owner, name, key_of):
    """The function runs once for each key, whether it returns or raises."""
    function, found = getattr(owner, name), {}

    def shared(*args, **options):
        if (key := key_of(*args)) is None:
            return function(*args, **options)
        if key not in found:
            try:
                found[key] = function(*args, **options)
            except Exception as error:
                found[key] = error
        if isinstance(found[key], Exception):
            raise found[key]
        return found[key]

    monkeypatch.setattr(owner, name, shared)


def _run_key(runs, raw):
    """A plugin's own reference gets the tensors that the plugin asks for."""
    base, shapes = runs._base, None
    if not base.is_native:
        try:
            plan, declined = testing.blueprint(base.architecture, raw), None
        except Exception as error:
            plan, declined = base.plan, isinstance(error, ArchzooError)
        shapes = declined, *((name, role.shape) for name, role in testing.roles(plan).items())
    return json.dumps(raw, sort_keys=True), runs._tokens, shapes


def _oracle_key(reference, tensors):
    """The search runs a plugin's own reference to record what it reads, so that is not shared."""
    if reference.given is not None:
        return None
    values = (t.flatten().view(torch.uint8).numpy() for t in tensors.values())
    hashes = tuple(sha1(value).digest() for value in values)
    return json.dumps(reference.config, sort_keys=True), tuple(tensors), hashes
