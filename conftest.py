"""Settings for every test in the repository."""

import os
import sys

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


def pytest_addoption(parser):
    parser.addoption("--skip-slow", action="store_true", help="Leave out the tests marked slow.")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks as slow the cases of a test that its `sample` marker does not keep.

    `sample(3)` keeps three, spread from the first to the last. `sample("a", "b")` keeps those ids.
    """
    made = yield
    cases = [
        item
        for item in (made if isinstance(made, list) else [])
        if item.get_closest_marker("sample") and hasattr(item, "callspec")
    ]
    if cases:
        ids, kept = [case.callspec.id for case in cases], cases[0].get_closest_marker("sample").args
        if isinstance(count := kept[0], int):
            kept = [ids[i * (len(ids) - 1) // max(count - 1, 1)] for i in range(count)]
        if unknown := set(kept) - set(ids):
            raise pytest.UsageError(f"{cases[0].originalname} has no cases {sorted(unknown)}")
        for case in cases:
            if case.callspec.id not in kept:
                case.add_marker("slow")
    return made


def pytest_collection_modifyitems(config, items):
    if config.getoption("--skip-slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs huggingface.co, and HF_HUB_OFFLINE is set")


@pytest.fixture(autouse=True)
def gpu_memory_given_back(request):
    """Workers share the GPU, and torch's allocator would keep what each one's largest test took."""
    yield
    if request.node.get_closest_marker("gpu"):
        import torch

        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def local_ranks():
    """This process and three more, for every test that needs ranks."""
    from archzoo.distributed.launcher import LocalRanks

    with LocalRanks(4) as ranks:
        yield ranks


@pytest.fixture(autouse=True)
def transformers_own_rope():
    """Importing auto_round replaces the default RoPE of every family in transformers."""
    if rope := sys.modules.get("transformers.modeling_rope_utils"):
        rope.ROPE_INIT_FUNCTIONS.pop("default", None)
