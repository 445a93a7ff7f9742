"""Fixtures for core's tests. They run the CPU path, through the Llama plugin unless they say."""

import io
import shutil
import sys
import warnings

import pytest
import torch

import archzoo
import tiny_models
from archzoo.cli import main
from engine_watch import PAGE, assert_idle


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


@pytest.fixture(params=[False, True], ids=["sequential", "overlapped"])
def load(request, checkpoint):
    """Loads models whose cache starts as NaN, and checks at the end that no page has leaked."""
    models = []

    def load(source=checkpoint, **options):
        model = archzoo.load(source, "cpu", **{"cache_tokens": 1024} | options)
        engine = model._engine
        assert engine.scheduler.page_size == PAGE
        engine.loop.overlap = request.param
        for layer in engine.runner.kv_cache.layers.values():
            for memory in layer[:2]:
                memory.fill_(torch.nan)
        models.append(model)
        return model

    yield load
    for model in models:
        if model._open is not None:
            assert_idle(model)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command; gives its exit status, stdout and stderr."""

    def run(*arguments, stdin=b"", terminal=False):
        monkeypatch.setattr("sys.argv", ["archzoo", *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        sys.stdin.isatty = lambda: terminal
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stopped:
            main.main()
        return stopped.value.code, *capsys.readouterr()

    return run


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
