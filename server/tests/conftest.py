"""One tiny Llama, and one server for it."""

import pytest

import archzoo
import tiny_models
from engine_watch import assert_idle
from serving import serving


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return folder, tiny_models.save(folder, tiny_models.byte_level())


@pytest.fixture(scope="session")
def reference(saved):
    return saved[1]


@pytest.fixture(scope="session")
def model(saved):
    with archzoo.load(saved[0], "cpu", cache_tokens=4096) as loaded:
        yield loaded
        assert_idle(loaded)


@pytest.fixture(scope="session")
def server(model):
    with serving(model) as running:
        yield running


@pytest.fixture
def client(server):
    return server.client
