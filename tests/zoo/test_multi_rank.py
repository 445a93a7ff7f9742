"""Every architecture passes the engine checks under TP and PP, on real processes."""

from dataclasses import replace

import pytest

from archzoo_conformance import checks, suite
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.multi_rank import Split
from zoo import kit

SPLITS = [(name, split) for name in kit.shipped() for split in ((2, 1), (1, 2))]
SPLITS += [(name, (2, 2)) for name in ("llama", "olmoe")]
FAST = ["llama-2x2", *(f"{n}-{split}" for n in kit.REPRESENTATIVES for split in ("2x1", "1x2"))]


@pytest.mark.sample(*FAST)
@pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")
@pytest.mark.parametrize(("name", "split"), SPLITS, ids=[f"{n}-{t}x{p}" for n, (t, p) in SPLITS])
def test_it_conforms(name, split, local_ranks):
    """For time, only the last example gets more than a prefill."""
    architecture = kit.shipped()[name]
    for example in architecture.examples:
        only = checks.ENGINE if example is architecture.examples[-1] else ["prefill"]
        options = suite.Options([PLAIN], only=only, split=Split(*split), ranks=local_ranks)
        results = list(suite.run(name, replace(architecture, examples=[example]), options))
        if (name, split) == ("gemma3n_text", (1, 2)) and example["num_kv_shared_layers"]:
            assert "block 2 reads the KV cache of block 0" in results[0].reason  # its last block
            assert {result.status for result in results} == {"skipped"}
            continue
        assert [result.status for result in results] == ["passed"] * len(only), results
