"""The example reader in examples/archzoo-aesgcm."""

import os
import runpy
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

import archzoo
import tiny_models
from tiny_models import assert_logits_match, refused

KEY = bytes(range(32))


@pytest.fixture
def sealed(tmp_path, monkeypatch):
    """An encrypted, sharded checkpoint, and the model that it holds."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples/archzoo-aesgcm/src")
    plugin, reference = import_module("archzoo_aesgcm"), tiny_models.build()
    monkeypatch.setattr(plugin, "_CHUNK", 1000)
    reference.save_pretrained(tmp_path / "plain", max_shard_size="50KB")
    monkeypatch.setenv(plugin.VARIABLE, KEY.hex())
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "plain"), str(tmp_path / "sealed")])
    runpy.run_module("archzoo_aesgcm")
    monkeypatch.delenv(plugin.VARIABLE)
    archzoo.register(plugin, "aesgcm")
    yield tmp_path / "sealed", reference
    archzoo.unregister("aesgcm")


def test_it_loads_with_the_key_and_leaves_no_plaintext(sealed, tmp_path, monkeypatch):
    folder, reference = sealed
    (scratch := tmp_path / "scratch").mkdir()
    os.utime(scratch, (0, 0))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    before = set(tmp_path.rglob("*"))
    for key in KEY, KEY.hex():
        assert_logits_match(archzoo.load(folder, "cpu", reader_options={"key": key}), reference)
    assert set(tmp_path.rglob("*")) == before and scratch.stat().st_mtime == 0
    row = reference.lm_head.weight[0].numpy().tobytes()
    assert any(row in path.read_bytes() for path in (tmp_path / "plain").iterdir())
    assert not any(row in path.read_bytes() for path in folder.iterdir())


def test_a_wrong_key_or_an_altered_file(sealed):
    folder, _ = sealed
    refused(folder, "a key is needed")
    refused(folder, "the key is wrong", reader_options={"key": KEY[::-1]})
    refused(folder, "32 bytes", reader_options={"key": "sesame"})
    path = min(folder.glob("*.aes"))
    whole, step = path.read_bytes(), 1028
    swapped = whole[:24] + whole[24 + step : 24 + 2 * step] + whole[24 : 24 + step]
    for start in whole[:500] + bytes([whole[500] ^ 1]), swapped:
        path.write_bytes(start + whole[len(start) :])
        refused(folder, path.name, "altered", reader_options={"key": KEY})
    path.write_bytes(whole[:5000])
    refused(folder, "cut short", reader_options={"key": KEY})
