"""Configs and batches that nobody thought of, drawn by Hypothesis."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import hypothesis
from hypothesis import strategies as st

from archzoo_conformance.checks import edits
from archzoo_conformance.checks.case import Case
from archzoo_conformance.comparison import Target
from archzoo_conformance.results import Result
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_SHRINKS = 80
"""The most cases to run in search of a smaller failure."""
_FREE_SIZES = re.compile(r"intermediate_size|n_inner|ffn_hidden_size|vocab_size|experts$|layers?$")
_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 16}
_SCALINGS = [
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "yarn", **_ORIGINAL},
    {"rope_type": "yarn", "truncate": False, **_ORIGINAL},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL},
]


def search(
    examples: Sequence[TinyCheckpoint], target: Target, budget: int
) -> tuple[Result, Case | None]:
    """One result for the whole budget: on a failure, that of the smallest failing case."""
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
    @hypothesis.given(st.one_of([_cases(tiny) for tiny in examples]))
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

    with suppress(_Found):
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


def _cases(tiny: TinyCheckpoint) -> st.SearchStrategy[Case]:
    options = {k: st.sampled_from(values) for k, values in edits.alternatives(tiny).items()}
    for key, value in edits.leaves(tiny.config):
        if type(value) is int and _FREE_SIZES.search(key):
            steps = (1, 2) if value < 16 else (2, -6, 34)
            options[key] = st.sampled_from([value + step for step in steps])
    rope = getattr(tiny.native, "rope_parameters", None) or {}
    if rope.get("rope_type") == "default" and "rope_parameters" not in tiny.config:
        options["rope_scaling"] = st.sampled_from(_SCALINGS)
    one_change = st.one_of([st.tuples(st.just(key), values) for key, values in options.items()])
    shapes = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 7]), st.sampled_from([8, 24]))

    def make(changes: list[tuple[str, Any]], shape: Any, **rest: Any) -> Case:
        sizes = _head_sizes(tiny, *shape) if shape else {}
        return Case(config=edits.edited(tiny.config, dict(changes) | sizes), **rest)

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
    keys = {field: edits.spelling(tiny, field) for field in sizes}
    if not (keys["hidden_size"] and keys["num_attention_heads"]):
        return {}
    return {key: sizes[field] for field, key in keys.items() if key}
