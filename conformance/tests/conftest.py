import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from typer.testing import CliRunner

import archzoo
from archzoo.cli.main import app
from archzoo_conformance import suite
from archzoo_conformance.comparison import PLAIN

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture
def family():
    """An installed architecture with one example, and any of its fields replaced."""

    def make(name, example=None, /, **fields):
        examples = [SIZES | {"rope_theta": 100.0} | (example or {})]
        return replace(archzoo.architectures()[name], **{"examples": examples} | fields)

    return make


@pytest.fixture
def results():
    """The suite's results as they come, by default in fp32 on the torch backend."""

    def run(architecture, *only, targets=(PLAIN,), **options):
        options |= {"only": only} if only else {}
        return suite.run(architecture.model_type, architecture, suite.Options(targets, **options))

    return run


@pytest.fixture
def command():
    """The command line, in this process."""

    def run(*words):
        threads = torch.get_num_threads()
        ran = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        torch.set_num_threads(threads)
        document = json.loads(ran.stdout) if "--json" in words and ran.stdout else None
        return SimpleNamespace(status=ran.exit_code, out=ran.stdout, err=ran.stderr, json=document)

    return run


@pytest.fixture
def registered():
    """Architectures as the plugin "script", until the test ends."""
    archzoo.register([])
    yield archzoo.register
    archzoo.unregister()


@pytest.fixture
def checkpoint(tmp_path):
    """A small model as transformers itself saves it, after an edit if there is one."""

    def save(name="model", model_type="llama", dtype=torch.float32, edit=None, **config):
        torch.manual_seed(0)
        sizes = SIZES | {"num_hidden_layers": 3, "initializer_range": 0.125, "pad_token_id": None}
        parsed = transformers.AutoConfig.for_model(model_type, **sizes | config)
        model = transformers.AutoModelForCausalLM.from_config(parsed).requires_grad_(False)
        if edit is not None:
            edit(model)
        model.to(dtype).save_pretrained(tmp_path / name)
        return tmp_path / name

    return save
