"""Wrong sigmoid routers and wrong latent attention, each caught in the right block and part."""

import pytest
import torch

import archzoo
from archzoo.kernels.reference import routing
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import Groups
from archzoo.layers import Rotary, Routing
from archzoo_conformance import router_ties


def leak(right, backend, logits, spec):
    ids = right(backend, logits, spec).ids
    weights = (logits.sigmoid() + spec.bias).gather(1, ids.long())
    return Routing(ids, weights / weights.sum(-1, keepdim=True) * spec.scale)


def routed(**changes):
    def wrong(right, backend, logits, spec):
        return right(backend, logits, spec._replace(**changes))

    return TorchBackend, "route_groups", wrong


def attending(**changes):
    def wrong(right, backend, q, kv, spec, *rest):
        return right(backend, q, kv, spec._replace(**changes), *rest)

    return TorchBackend, "latent_attention", wrong


MLP, ATTENTION = (1, "mlp"), (0, "attention")
MUTANTS = {
    "bias leaks into the mixing weights": ((TorchBackend, "route_groups", leak), MLP),
    "bias unused": (routed(bias=0), MLP),
    "groups ignored": (routed(groups=1, top_groups=1), MLP),
    "routed scale dropped": (routed(scale=1), MLP),
    "YaRN's correction of cos and sin dropped": ((Rotary, "gain", lambda *_: 1.0), ATTENTION),
    "YaRN's correction of the softmax dropped": (attending(scale=(16 + 8) ** -0.5), ATTENTION),
    "rotary by halves": (attending(interleaved=False), ATTENTION),
}


@pytest.fixture
def deepseek(family):
    return family("deepseek_v3", examples=archzoo.architectures()["deepseek_v3"].examples[:1])


@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_is_caught_and_placed(name, deepseek, results, monkeypatch):
    (owner, method, wrong), place = MUTANTS[name]
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: wrong(right, *args))
    (found,) = results(deepseek, "prefill")
    assert found.status == "failed"
    assert (found.first_divergence.block, found.first_divergence.part) == place, found


@pytest.mark.parametrize("rivals", [4, 8], ids=["groups", "experts"])
def test_a_tie_may_fall_either_way(rivals, deepseek, results, monkeypatch):
    """Here it is the reference that gives the closest call of all to the runner-up."""
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    margins = []

    def flip_closest(ranks, count):
        if ranks.shape[1] != rivals:
            return ranks
        values, places = (found[:, -2:] for found in ranks.topk(count + 1))
        gaps = values[:, :1] - values[:, 1:]
        margins.append(gaps.min().item())
        return ranks.scatter(1, places, torch.where(gaps == gaps.min(), values.flip(1), values))

    def forward(router, x):
        logits = x.flatten(0, -2).float() @ router.weight.float().T
        spec = Groups(router.e_score_correction_bias, 3, 4, 2, True, 2.5)
        ids, weights = routing.route(logits, spec, flip_closest)
        return logits, weights.to(x.dtype), ids.long()

    monkeypatch.setattr(DeepseekV3TopkRouter, "forward", forward)
    monkeypatch.setattr(router_ties, "MARGIN", 0)
    assert next(results(deepseek, "prefill")).status == "failed"
    monkeypatch.setattr(router_ties, "MARGIN", min(margins) * 1.01)
    monkeypatch.setattr(router_ties, "_TRIES", 20)  # so wide a margin takes in many other ties
    (found,) = results(deepseek, "prefill")
    assert found.status == "passed" and "1 ties" in found.notes[0], found
