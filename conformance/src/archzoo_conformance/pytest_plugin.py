"""The suite under pytest. Nothing heavy is imported until a test file asks for it."""

from collections.abc import Callable

import pytest

from archzoo_conformance import checks


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("archzoo", "archzoo conformance").addoption
    add("--archzoo-seed", type=int, default=0, help="For random weights, tokens and drawn cases.")
    add("--archzoo-budget", type=int, default=checks.BUDGET, help="Cases for Hypothesis to draw.")
    add("--archzoo-device", default="auto", help="auto, cpu, cuda or cuda:N.")


def plugin_tests(plugin: str | None = None) -> Callable[..., None]:
    """A test for each architecture and check: `test_conformance = plugin_tests("NAME")`.

    With no name, every installed plugin is tested.
    """
    from archzoo import ArchzooError
    from archzoo.cli.terminal import plain
    from archzoo_conformance import plugins, suite
    from archzoo_conformance.reports import summary
    from archzoo_conformance.results import Subject

    found, broken = plugins.choose(plugin, [])
    if broken:
        raise ArchzooError("; ".join(broken.values()))

    @pytest.mark.parametrize("check", checks.ALL)
    @pytest.mark.parametrize("architecture", found)
    def test_conformance(architecture: str, check: str, pytestconfig: pytest.Config) -> None:
        option = pytestconfig.getoption
        options = suite.Options(
            suite.Options.available(option("--archzoo-device", "auto"), [], [])[0],
            only=[check],
            budget=option("--archzoo-budget", checks.BUDGET),
            seed=option("--archzoo-seed", 0),
        )
        results = list(suite.run(architecture, found[architecture], options))
        subject = Subject(name=architecture, plugin=found[architecture].plugin, results=results)
        lines = []
        for result, _ in summary.distinct_failures(subject):
            lines.append(summary.title(subject, result))
            lines += [f"  {heading}: {text}" for heading, text in summary.findings(result)]
        if lines:
            pytest.fail(plain("\n".join(lines)), pytrace=False)
        if not results:
            pytest.skip(f"the check does not apply to {architecture}")
        if subject.status == "skipped":
            pytest.skip("; ".join(dict.fromkeys(r.reason or "" for r in results)))

    return test_conformance
