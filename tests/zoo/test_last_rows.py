"""The end of a large prefill runs on the rows to sample from alone, and that changes no logit."""

from contextlib import nullcontext

import pytest
import torch

import archzoo
from archzoo import testing
from archzoo.engine.runner.last_rows import LastRowsBackend
from archzoo.layers import GatedMLP
from archzoo_conformance import suite
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint
from zoo import kit

OPTIONS = {"logprobs": True, "ignore_eos": True}


@pytest.fixture
def scattered(monkeypatch):
    """The rows of each matmul that skipped some."""
    seen, scatter = [], LastRowsBackend._scatter
    monkeypatch.setattr(
        LastRowsBackend, "_scatter", lambda self, y: seen.append(len(y)) or scatter(self, y)
    )
    return seen


def assert_as_with_all_rows(name, lengths, **options):
    """`logits` wants every row, so it skips none."""
    family = archzoo.architectures()[name]
    example = dict(family.examples[0])
    if "dynamic" in str(example.get("rope_scaling")):  # then decoding is not a longer prefill
        del example["rope_scaling"]
    with (
        TinyCheckpoint(family, example, 0) as tiny,
        archzoo.load(tiny.folder, dtype="float32", max_length=64, **options) as model,
        testing.skipping_rows(model) if model.device.type == "cpu" else nullcontext(),
    ):
        prompts = [tiny.tokens(index, length) for index, length in enumerate(lengths)]
        for prompt, done in zip(prompts, model.generate(prompts, 2, **OPTIONS), strict=True):
            [logits] = model.logits([[*prompt, done.token_ids[0]]])
            expected = logits[-2:].log_softmax(1).cpu()[[0, 1], done.token_ids]
            kit.assert_close(torch.tensor(done.logprobs), expected)


@pytest.mark.sample("gemma4_text", "nemotron_h")
@pytest.mark.parametrize("name", [name for name, a in kit.shipped().items() if a.examples])
def test_every_family(name, scattered):
    assert_as_with_all_rows(
        name, [9, 27, 1, 14], device="cpu", max_batch_tokens=20, cache_tokens=512
    )
    assert bool(scattered) != name.startswith("inkling")  # its blocks end in a convolution


def test_a_plugin_that_reorders_its_rows_fails_the_check(monkeypatch):
    def reversed_inside(self, x, forward=GatedMLP.forward):
        return x.like(forward(self, x.like(x.tensor().flip(0))).tensor().flip(0))

    monkeypatch.setattr(GatedMLP, "forward", reversed_inside)
    options = suite.Options([PLAIN], only=["prefill", "greedy"])
    results = list(suite.run("llama", archzoo.architectures()["llama"], options))
    assert {result.check for result in results if result.status == "failed"} == {"greedy"}


@pytest.mark.gpu
@pytest.mark.parametrize("count", [20, 60], ids=["in a graph", "without one"])
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gemma4_text"])
def test_on_a_gpu(name, count, scattered):
    assert_as_with_all_rows(name, [40] * count, device="cuda", cache_tokens=16384)
    assert 64 in scattered or count in scattered
