"""A near tie may fall either way in a plugin's own router, which does not rank its logits."""

from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

import archzoo
from archzoo_conformance import router_ties

ROUTERS = {
    "deepseek_v4": ("DeepseekV4TopKRouter", 0, {"num_hidden_layers": 1, "num_hash_layers": 0}),
    "laguna": ("LagunaTopKRouter", 1, {"moe_router_logit_softcapping": 0.5}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUTERS)
def test_the_reference_gives_the_closest_call_to_the_runner_up(name, results, monkeypatch):
    class_name, example, keys = ROUTERS[name]
    router = getattr(import_module(f"transformers.models.{name}.modeling_{name}"), class_name)
    right, margins = router.forward, []

    def flip_closest(ranks, count, **options):
        values, places = (found[:, -2:] for found in ranks.topk(count + 1))
        gaps = values[:, :1] - values[:, 1:]
        margins.append(gaps.min().item())
        flipped = torch.where(gaps == gaps.min(), values.flip(1), values)
        return ranks.scatter(1, places, flipped).topk(count, **options)

    def forward(*args):
        with patch.object(torch, "topk", flip_closest):
            return right(*args)

    monkeypatch.setattr(router, "forward", forward)
    architecture = archzoo.architectures()[name]
    architecture = replace(architecture, examples=[architecture.examples[example] | keys])
    monkeypatch.setattr(router_ties, "MARGIN", 0)
    found = next(results(architecture, "prefill"))
    assert found.status == "failed" and found.verdict is not None, found
    monkeypatch.setattr(router_ties, "MARGIN", min(margins) * 1.01)
    (found,) = results(architecture, "prefill")
    assert found.status == "passed" and "1 ties" in found.notes[0], found
