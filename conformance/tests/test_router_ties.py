"""A near tie may fall either way in a plugin's own router, which does not rank its logits."""

from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

import archzoo
from archzoo.kernels.reference.backend import TorchBackend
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


@pytest.mark.slow
@pytest.mark.parametrize(("name", "check"), [("olmoe", "greedy"), ("qwen3_5_moe_text", "draft")])
def test_a_tie_may_fall_either_way_where_no_token_is_forced(name, check, results, monkeypatch):
    right, margins, architecture = TorchBackend.route, set(), archzoo.architectures()[name]

    def route(self, logits, top_k, normalize):
        """Gives each call within the margin to the runner-up."""
        values, experts = (found[:, -2:] for found in logits.topk(top_k + 1))
        gaps = values[:, :1] - values[:, 1:]
        margins.update(round(gap, 5) for gap in gaps.flatten().tolist())
        values = torch.where(gaps < router_ties.MARGIN, values.flip(1), values)
        return right(self, logits.scatter(1, experts, values), top_k, normalize)

    def run(margin, tries):
        monkeypatch.setattr(router_ties, "MARGIN", margin)
        monkeypatch.setattr(router_ties, "_TRIES", tries)
        return next(results(architecture, check))

    monkeypatch.setattr(TorchBackend, "route", route)
    assert run(0, 0).status == "passed"
    margin = next(m + 1e-5 for m in sorted(margins) if run(m + 1e-5, 0).status == "failed")
    found = run(margin, 20)
    assert found.status == "passed" and "ties between experts" in found.notes[0], found
