"""`archzoo check` on published checkpoints."""

import pytest

from zoo import kit


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
@pytest.mark.slow
def test_check_passes(name):
    assert kit.check(name)["passed"]
