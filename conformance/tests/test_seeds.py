"""No right plugin fails, in any of 20 seeds."""

import pytest

from archzoo import testing
from archzoo_conformance import suite
from zoo import kit

PLUGINS = {path.name for path in (kit.ROOT / "plugins").iterdir()}
SHIPPED = {name: a for name, a in testing.installed(None)[0].items() if a.plugin in PLUGINS}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")
@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("first", range(0, 20, 4), ids="from{:02}".format)
def test_a_right_plugin_passes_in_four_seeds(name, first):
    targets, _ = suite.Options.available("cpu", ["torch"], [])
    failed = [
        (result.case, result.reason or result.verdict, result.replay)
        for seed in range(first, first + 4)
        for result in suite.run(name, SHIPPED[name], suite.Options(targets, seed=seed))
        if result.status == "failed"
    ]
    assert not failed, "\n".join(map(str, failed[:8]))
