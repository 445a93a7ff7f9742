"""Fixtures for core's tests. They run the CPU path, through the Llama plugin unless they say."""

import shutil
import sys

import pytest

import archzoo
import tiny_models


@pytest.fixture(scope="session")
def _saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny_models.save(folder, tiny_models.byte_level())


@pytest.fixture(scope="session")
def checkpoint(_saved):
    """A tiny Llama with a tokenizer. It is shared: edit `folder` instead."""
    return _saved[0]


@pytest.fixture(scope="session")
def reference(_saved):
    return _saved[1]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture(scope="session")
def model(checkpoint):
    with archzoo.load(checkpoint, "cpu", cache_tokens=8192) as loaded:
        yield loaded


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty folder on the path, and a registry that has yet to look for plugins."""
    from archzoo.registry import plugins

    path = tmp_path / "site"
    path.mkdir()
    monkeypatch.syspath_prepend(path)
    monkeypatch.setenv("PYTHONPATH", str(path), prepend=":")
    monkeypatch.setattr(plugins, "_plugins", plugins._Plugins())
    yield path
    for name in [name for name in sys.modules if name.startswith("fake_")]:
        del sys.modules[name]
