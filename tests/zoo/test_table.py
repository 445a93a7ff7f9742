"""Every architecture passes the conformance suite, and docs/architectures.md says what it found."""

import runpy
import statistics
from dataclasses import replace
from types import SimpleNamespace

import pytest

from archzoo_conformance import suite
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.results import Subject
from zoo import kit

table = SimpleNamespace(**runpy.run_path(str(kit.ROOT / "scripts" / "architecture_table.py")))
GENERATED = table.GENERATED.search(table.DOCUMENT.read_text())[0]
STALE = "run `archzoo check --json | python scripts/architecture_table.py`"


@pytest.mark.sample(12)
@pytest.mark.parametrize("name", kit.shipped())
def test_its_first_example_prefills_and_decodes(name):
    architecture = kit.shipped()[name]
    first = replace(architecture, examples=architecture.examples[:1])
    results = list(suite.run(name, first, suite.Options([PLAIN], only=["prefill", "decode"])))
    assert [result.status for result in results] == ["passed", "passed"], results


@pytest.mark.sample("llama", "lfm2", "gpt2")
@pytest.mark.parametrize("name", kit.shipped())
def test_it_conforms_and_its_row_is_current(name):
    architecture = kit.shipped()[name]
    # In float32 and with one drawn case, for time; the table's own run has them all.
    results = list(suite.run(name, architecture, suite.Options([PLAIN], budget=1)))
    assert [result.replay for result in results if result.status == "failed"] == []
    subject = Subject(name=name, plugin=architecture.plugin, results=results)
    assert table.row(architecture, subject) in GENERATED.splitlines(), STALE


def test_the_table_has_no_other_rows_and_the_median_is_a_page():
    counts = [table.lines(table.sources(item)[0]) for item in kit.shipped().values()]
    median = statistics.median(counts)
    assert median <= 80
    assert GENERATED.count("\n| ") == len(counts), STALE
    assert f"{len(counts)} architectures, with a median of {median:g} lines" in GENERATED, STALE
