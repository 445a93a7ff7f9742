"""A near tie may fall either way in a plugin's own router, which does not rank its logits."""

from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import archzoo
from archzoo import testing
from archzoo.kernels.reference.backend import TorchBackend
from archzoo_conformance import router_ties, tolerance
from archzoo_conformance.comparison import PLAIN, judged_despite_ties
from archzoo_conformance.draft_checkpoint import MtpCheckpoint
from archzoo_conformance.scenarios import Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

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


@pytest.fixture(scope="module")
def sparse_model():
    architecture = archzoo.architectures()["deepseek_v32"]
    with TinyCheckpoint(architecture, architecture.examples[0], 0) as tiny:
        yield tiny.load(PLAIN)


TIES = {
    "equal": ((0.5, 0.5, 0), (0.5, 0.500001, 0), True, True),
    "near": ((0.500001, 0.5, 0), (0.5, 0.500001, 0), True, True),
    "three ways": ((0.5, 0.5, 0.5), (0.5, 0.500001, 0.500001), True, True),
    "rounded": ((0.5, 0.5, 0), (0.5, 0.502, 0), True, False),
    "equal on both sides": ((0.5, 0.5, 0), (0.5, 0.5, 0), True, False),
    "equal, in no stated order": ((0.5, 0.5, 0), (0.5, 0.5, 0), False, True),
    "masked": ((0.5, 0.5, 0), (-1e9, -1e9, -1e9), False, False),
    "zeros": ((0, 0, 0), (0, 0.000001, 0), True, False),
}


@pytest.mark.parametrize(("ours", "theirs", "stable", "mended"), TIES.values(), ids=TIES)
def test_a_tie_of_keys_is_found_behind_many_equal_ones(ours, theirs, stable, mended, sparse_model):
    indexer = next(iter(testing.indexers(sparse_model)))
    top_k = indexer.top_k

    def scores(last):
        return torch.tensor([[[9.0] * (top_k - 1) + [*end]] for end in [(2, 2, 0)] * 20 + [last]])

    def last_chosen():
        edited = indexer._hook(indexer, scores(ours), torch.full((21,), top_k + 2))
        return [Tokens((0,))], edited[-1, 0].argsort(descending=True, stable=True)[top_k - 1].item()

    oracle = SimpleNamespace(once=lambda tokens: scores(theirs)[-1].sort(stable=stable))
    (_, key), _ = router_ties.match_ties(
        sparse_model, oracle, ([], top_k - 1), last_chosen, lambda run: top_k - run[1]
    )
    assert key == top_k - 1 + mended


@pytest.mark.slow
def test_a_rerun_of_an_mtp_layers_reference_runs_its_target_again():
    architecture = archzoo.architectures()["deepseek_v32"]
    with (
        TinyCheckpoint(architecture, architecture.examples[0], 0) as tiny,
        MtpCheckpoint.of(tiny) as draft,
        patch.object(tiny.oracle, "trace", wraps=tiny.oracle.trace) as trace,
    ):
        tokens = Tokens(tiny.tokens(0, 9), 7)
        assert torch.equal(draft.oracle.logits(tokens), draft.oracle.once(tokens))
        assert trace.call_count == 2


@pytest.mark.slow
def test_a_value_between_two_codes_may_round_either_way_but_no_fault_passes():
    """In some sequences, one of a deep Kolibri's values lies on an edge of NVFP4."""
    architecture = archzoo.architectures()["kolibri1_1"]
    kinds = ["indexed_attention", "indexed_attention", "sliding_attention"]
    deep = {"num_hidden_layers": 13, "layer_types": (kinds * 5)[:13], "mlp_only_layers": [1, 4, 9]}
    with TinyCheckpoint(architecture, architecture.examples[0] | deep, 3) as tiny:
        model, oracle = tiny.load(PLAIN), tiny.oracle
        tokens, usual, rerun = next(
            (tokens, oracle.logits(tokens), rerun)
            for tokens in (Tokens(tiny.tokens(draw, 48)) for draw in range(100))
            for rerun in tolerance._reruns(oracle, [tokens])
            if (rerun - oracle.logits(tokens)).abs().max() > 0.01
        )
        for fault, status in (0, "passed"), (3e-4, "failed"):
            found = [tokens, tokens], [usual, rerun + fault]
            result, _ = judged_despite_ties(model, oracle, found, lambda found=found: found)
            assert result.status == status and ("rerun" in str(result.notes)) == (not fault)
