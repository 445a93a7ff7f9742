"""The reader hook, and the way from a file to a GPU."""

import os
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import archzoo
from archzoo import ArchzooError, Reader, StoredTensor
from archzoo.checkpoint import safetensors_files
from archzoo.checkpoint.upload import Uploader
from tiny_models import assert_logits_match, install, refused

CPU = torch.device("cpu")
HELLO = {"role": "user", "content": "hello"}


def npz_tensors(path, options):
    for name, array in np.load(path).items():
        values = torch.from_numpy(array) / options.get("gain", 1)
        yield StoredTensor(name, array.shape, "F32", values.clone)


NPZ = Reader(suffixes=[".npz"], tensors=npz_tensors)


@pytest.fixture
def npz(folder, site):
    stored = load_file(folder / "model.safetensors")
    np.savez(folder / "model.npz", **{name: 2 * tensor.numpy() for name, tensor in stored.items()})
    (folder / "model.safetensors").unlink()
    return folder


def test_a_reader_gets_its_files_and_the_users_options(npz, reference):
    refused(npz, "model.npz", "the installed readers take .safetensors")
    refused(npz / "model.npz", "no reader takes model.npz")
    archzoo.register(NPZ)
    assert_logits_match(archzoo.load(npz, "cpu", reader_options={"gain": 2}), reference)
    refused(npz, "cannot read", "model.npz", "TypeError", reader_options={"gain": "two"})
    refused(npz, "reader_options", reader_options="two")
    archzoo.register(NPZ, "rival")
    refused(npz, "'script' and 'rival' each read .npz")


def test_a_reader_may_bring_the_config_and_the_tokenizer(npz, model):
    inside = {path.name: path.read_text() for path in npz.glob("*.json")}
    for name in *inside, "chat_template.jinja":
        (npz / name).write_text("another model's")
    archzoo.register(replace(NPZ, files=lambda path, options: inside))
    loaded, hello = archzoo.load(npz, "cpu", reader_options={"gain": 2}), [HELLO]
    assert loaded.chat(hello, 3) == model.chat(hello, 3)


def test_a_reader_that_failed_to_import_is_named(npz, site):
    install(site, "npz", "import not_installed")
    refused(npz, "'npz' failed to load", "not_installed")


@pytest.mark.parametrize("change", [{"suffixes": ".npz"}, {"suffixes": ["npz"]}, {"tensors": 3}])
def test_a_malformed_reader(change):
    with pytest.raises(ArchzooError, match=next(iter(change))):
        replace(NPZ, **change)


class SlowGpu(Uploader):
    """A copy runs as late as stream order allows: when it or a later one is waited for."""

    def __init__(self, threads, chunk):
        super().__init__(CPU, threads, chunk)
        self.queue, self.turn = [], threading.Lock()

    def _send(self, buffer, part):
        self.queue.append((buffer, part))
        return partial(self.run, len(self.queue))

    def run(self, count=None):
        with self.turn:
            for i, copy in enumerate(self.queue[:count]):
                if copy is not None:
                    copy[1].copy_(copy[0])
                    self.queue[i] = None


@pytest.mark.parametrize(("threads", "chunk"), [(1, 4), (3, 64), (4, 1000)])
def test_no_buffer_is_refilled_before_its_copy_has_run(tmp_path, monkeypatch, threads, chunk):
    content = np.random.default_rng(0).bytes(5000)
    (tmp_path / "file").write_bytes(content)
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, views, at: preadv(file, [views[0][:50]], at))
    gpu = SlowGpu(threads, chunk)
    spans = [(0, 1), (1, 64), (7, 3001), (4999, 1), (100, 0), (0, 5000)]
    read = [gpu.read(tmp_path / "file", *span) for span in spans]
    with pytest.raises(ArchzooError, match="cut short"):
        gpu.read(tmp_path / "file", 4000, 2000)
    read.append(gpu.read(tmp_path / "file", *spans[2]))
    gpu.run()
    expected = [content[offset : offset + size] for offset, size in (*spans, spans[2])]
    assert [data.numpy().tobytes() for data in read] == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_uploaded_tensors_equal_the_saved_ones(tmp_path, device):
    saved = {
        f"{name} {shape}": (torch.rand(shape) * 100).to(dtype)
        for name, dtype in safetensors_files.DTYPES.items()
        for shape in [(), (0,), (3,), (5, 7)]
    }
    saved["large"] = torch.rand(30_000_001 if device == "cuda" else 3_000_001)
    save_file(saved, tmp_path / "file")
    stored = list(safetensors_files.tensors(tmp_path / "file", {}))
    assert len(stored) == len(saved)
    for tensor in stored:
        ours, theirs = tensor.fetch.upload(torch.device(device)), saved[tensor.name]
        assert (ours.dtype, ours.shape, ours.device.type) == (theirs.dtype, theirs.shape, device)
        assert torch.equal(ours.cpu().double(), theirs.double())
