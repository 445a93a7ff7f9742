"""Settings for every test in the repository."""

import os

import pytest
from hypothesis import HealthCheck, settings

# The same examples on every run; `--hypothesis-profile=explore` looks for new ones.
settings.register_profile(
    "repeatable", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile(
    "explore", settings.get_profile("repeatable"), derandomize=False, max_examples=2000
)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs huggingface.co, and HF_HUB_OFFLINE is set")


@pytest.fixture(scope="session")
def local_ranks():
    """This process and three more, for every test that needs ranks."""
    from archzoo.distributed.launcher import LocalRanks

    with LocalRanks(4) as ranks:
        yield ranks
