"""Hub ids, against a small imitation of the Hub on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

import archzoo
import tiny_models
from tiny_models import assert_logits_match, refused

NAME = "otters/tiny"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if status := hub.outage(self.command, path):
            return self.answer(status)
        listing = path.startswith("/api/models/")
        path = path.removeprefix("/api/models")
        if not f"{path}/".startswith(f"/{NAME}/"):
            return self.answer(404, code="RepoNotFound")
        asked, *file = path.split("/")[4:] or ["main"]  # after /owner/name/resolve or /revision
        revision = next((r for r in hub.revisions if asked in (r, commit_of(r))), None)
        if revision is None:
            return self.answer(404, code="RevisionNotFound")
        commit, folder = commit_of(revision), hub.revisions[revision]
        names = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
        if listing:
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": n} for n in names]}
            return self.answer(200, json.dumps(info).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(403, code="GatedRepo")
        name = "/".join(file)
        if name not in names:
            return self.answer(404, code="EntryNotFound")
        if name == hub.failing:
            return self.answer(403)
        hub.fetched.add(name)
        return self.answer(200, (folder / name).read_bytes(), commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", code="", commit=""):
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "Content-Length": str(len(body))}
        for key, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            if value:
                self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.revisions, server.fetched = {"main": folder}, set()
        server.token = server.failing = None
        server.outage = lambda method, path: None
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_one_set_of_weights_is_fetched(hub, folder, reference, model):
    (folder / "model.safetensors").unlink()
    reference.save_pretrained(folder, max_shard_size="50KB")
    needed = {path.name for path in folder.iterdir()}
    (folder / "original").mkdir()
    for name in "pytorch_model.bin", "consolidated.safetensors", "q4.gguf", "original/a.pth":
        (folder / name).write_bytes(b"never fetched")
    loaded = archzoo.load(NAME, "cpu")
    assert_logits_match(loaded, reference)
    assert loaded.generate("hello", 3) == model.generate("hello", 3)
    assert hub.fetched == needed


def test_a_revision_a_subfolder_and_a_file(hub, folder, tmp_path):
    hub.revisions["v2"] = tmp_path / "v2"
    second = tiny_models.save(tmp_path / "v2" / "final", seed=1)
    third = tiny_models.build(seed=2)
    torch.save(third.state_dict(), tmp_path / "v2" / "final" / "ema.pt")
    for revision in "v2", commit_of("v2"):
        loaded = archzoo.load(NAME, "cpu", revision=revision, subfolder="final")
        assert_logits_match(loaded, second)
    assert_logits_match(archzoo.load(f"{NAME}/final/ema.pt", "cpu", revision="v2"), third)
    refused(NAME, "no config.json", "subfolders: final", revision="v2")
    refused(f"{NAME}/none.pt", "none.pt is missing")


def test_models_that_are_missing_or_gated(hub, reference):
    refused("otters/other", "otters/other", "no such model")
    refused(NAME, "no such revision", revision="v9")
    hub.token = "sesame"
    refused(NAME, "gated", "token")
    assert_logits_match(archzoo.load(NAME, "cpu", token="sesame"), reference)


def test_a_missing_shard_is_found_out_before_any_is_fetched(hub, folder, reference):
    (folder / "model.safetensors").unlink()
    reference.save_pretrained(folder, max_shard_size="50KB")
    (last := max(folder.glob("*.safetensors"))).unlink()
    refused(NAME, f"{last.name} is missing")
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


def test_a_file_that_fails_to_come_is_not_taken_for_absent(hub):
    hub.failing = "generation_config.json"
    refused(NAME, "did not give generation_config.json")


@pytest.mark.parametrize("outage", ["offline mode", "cannot be reached"])
def test_without_the_hub_the_cache_serves(hub, tmp_path, monkeypatch, outage):
    expected = archzoo.load(NAME, "cpu").generate("hello", 3)
    if outage == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:  # it hangs up on everyone
        monkeypatch.setattr(Handler, "do_GET", lambda self: None)
    assert archzoo.load(NAME, "cpu").generate("hello", 3) == expected
    refused("otters/other", "not a local folder", outage)
    next((tmp_path / "cache").glob("*/snapshots/*/model.safetensors")).unlink()
    refused(NAME, "only the cache was searched", outage)


@pytest.mark.parametrize("status", [429, 503])
def test_every_request_may_fail_once(hub, reference, status):
    seen = set()

    def outage(*request):
        first = request not in seen
        seen.add(request)
        return first and status

    hub.outage, hub.token = outage, "sesame"
    for _ in "empty cache", "full cache":
        seen.clear()
        assert_logits_match(archzoo.load(NAME, "cpu", token="sesame"), reference)


def test_a_lasting_rate_limit_is_named_unless_the_cache_serves(hub, reference):
    archzoo.load(NAME, "cpu")
    hub.outage = lambda method, path: 429
    assert_logits_match(archzoo.load(NAME, "cpu"), reference)
    refused("otters/other", "HTTP 429", "try again")


def test_a_partial_snapshot_serves_offline_and_is_completed_online(
    hub, folder, reference, monkeypatch
):
    (folder / "pytorch_model.bin").write_bytes(b"never fetched")
    hf_hub_download(NAME, "config.json")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        refused(NAME, "no model.safetensors", "only the cache was searched")
    assert_logits_match(archzoo.load(NAME, "cpu"), reference)
    assert "pytorch_model.bin" not in hub.fetched
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in None, "main", commit_of("main"):
        assert_logits_match(archzoo.load(NAME, "cpu", revision=revision), reference)
    refused(NAME, "offline mode", revision="v2")
