"""Configs and batches that nobody thought of, drawn by Hypothesis."""

import re
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import hypothesis
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from archzoo import testing
from archzoo_conformance.checks import depth
from archzoo_conformance.checks.case import Case
from archzoo_conformance.comparison import Target
from archzoo_conformance.keys import values
from archzoo_conformance.keys.edits import Changes, last_name, leaves
from archzoo_conformance.keys.search import Search
from archzoo_conformance.results import Result
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_SHRINKS = 80
"""The most cases to run in search of a smaller failure."""
_FREE_SIZES = re.compile(r"intermediate_size|n_inner|ffn_hidden_size|vocab_size|experts$|layers?$")


def find_failure(search: Search, target: Target, budget: int) -> tuple[Result, Case | None]:
    """One result for the whole budget: on a failure, that of the smallest failing case."""
    examples, options = [tiny for _, tiny in search.examples], _options(search)
    results: dict[str, Result] = {}
    failures: list[Case] = []
    spare = iter(range(_SHRINKS))

    @hypothesis.seed(examples[0].seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=budget,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(st.one_of([_cases(search, tiny, options) for tiny in examples]))
    def holds(case: Case) -> None:
        # Hypothesis always begins with the simplest case, which would waste a small budget.
        hypothesis.assume(failures or case.batch != [(1, 0)])
        if (key := case.model_dump_json()) not in results:
            if failures and next(spare, None) is None:
                return
            results[key] = case.run(examples[0], target, trace=False)
        if results[key].status == "failed":
            failures.append(case)
            raise _Found

    # Hypothesis would parse each module that is imported from outside site-packages, and draw its
    # constants. That takes seconds, and a seed's cases would depend on what is imported.
    no_constants = patch.object(providers, "is_local_module_file", lambda _: False, create=True)
    with no_constants, suppress(_Found):
        holds()
    if failures:  # Hypothesis ends by running the smallest once more
        return failures[-1].run(examples[0], target), failures[-1]
    passed = [result for result in results.values() if result.status == "passed"]
    declined = [result for result in results.values() if result.status == "skipped"]
    if not passed:
        return declined[0], None
    worst = max(passed, key=lambda result: result.verdict.value if result.verdict else 0)
    worst.case = f"the worst of {len(passed)}, with {len(declined)} more declined"
    return worst, None


class _Found(Exception):
    pass


def _options(search: Search) -> list[Changes]:
    """The changes that matter, but for sizes, lists and what needs another depth."""
    found = []
    for finding in search.outcome.findings:
        changes = finding.changes
        scaling = last_name(finding.key) == "rope_type" and not finding.context.changes
        lists = any(isinstance(value, list) for _, value in leaves(changes))
        deeper = values.depth_key(search.run(finding.context)) in changes
        if (scaling or depth.is_option(search, finding)) and not (lists or deeper):
            found.append(changes)
    return found


def _cases(search: Search, tiny: TinyCheckpoint, options: list[Changes]) -> st.SearchStrategy[Case]:
    sizes = [
        {key: value + step}
        for key, value in leaves(tiny.config)
        if type(value) is int and _FREE_SIZES.search(key)
        for step in ((1, 2) if value < 16 else (2, -6, 34))
    ]
    one_change = st.sampled_from([{}, *options, *sizes])
    shapes = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 7]), st.sampled_from([8, 24]))

    def make(changes: list[Changes], shape: Any, **rest: Any) -> Case:
        merged = {key: value for change in changes for key, value in change.items()}
        config = search.runs.edit(
            tiny.config, merged | (_head_sizes(tiny, *shape) if shape else {})
        )
        return Case(config=config, **rest)

    return st.builds(
        make,
        st.lists(one_change, max_size=3),
        st.none() | shapes,
        batch=st.lists(st.tuples(st.integers(1, 40), st.integers(0, 6)), min_size=1, max_size=4),
        max_batch_tokens=st.none() | st.integers(4, 33),
    )


def _head_sizes(tiny: TinyCheckpoint, kv_heads: int, group: int, size: int) -> dict[str, int]:
    """Sizes that fit together, for a plugin whose fields have the usual names."""
    sizes = {
        "hidden_size": kv_heads * group * size,
        "num_attention_heads": kv_heads * group,
        "num_key_value_heads": kv_heads,
    }
    keys = {field: _spelling(tiny, field) for field in sizes}
    if not (keys["hidden_size"] and keys["num_attention_heads"]):
        return {}
    return {key: sizes[field] for field, key in keys.items() if key}


def _spelling(tiny: TinyCheckpoint, field: str) -> str | None:
    """The key under which the config states one of the plugin's fields, if it does."""
    stated = dict(leaves(tiny.config))
    names = testing.spellings(tiny.architecture).get(field, ())
    return next((name for name in names if name in stated), None)
