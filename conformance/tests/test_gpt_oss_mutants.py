"""Wrong sinks and wrong biased experts, each caught in the right block and part."""

from dataclasses import replace

import pytest

import archzoo
from archzoo import WeightMap
from archzoo.kernels.reference import attention
from archzoo.kernels.reference.backend import TorchBackend


def without_sinks(architecture, patch):
    right = attention.attend

    def attend(q, heads, *rest):
        return right(q, replace(heads, sinks=None), *rest)

    patch.setattr(attention, "attend", attend)
    return architecture


def experts(kept=(True, True), **changes):
    """Experts with only the biases that are `kept`, and with changes to their gate."""

    def mutate(architecture, patch):
        right = TorchBackend.experts

        def wrong(backend, x, norm, gate_up, down, act, routing, add, biases):
            biases = tuple(bias if keep else None for bias, keep in zip(biases, kept, strict=True))
            act = act._replace(**changes)
            return right(backend, x, norm, gate_up, down, act, routing, add, biases)

        patch.setattr(TorchBackend, "experts", wrong)
        return architecture

    return mutate


def in_halves(architecture, patch):
    def weights(config):
        old = architecture.weights(config)
        block = old.block | {"mlp.{gate,up}": replace(old.block["mlp.{gate,up}"], groups=1)}
        return WeightMap(old.model, blocks=old.blocks, block=block)

    return replace(architecture, weights=weights)


MUTANTS = {
    "sink dropped": (without_sinks, "attention"),
    "bias of gate and up dropped": (experts(kept=(False, True)), "mlp"),
    "bias of down dropped": (experts(kept=(True, False)), "mlp"),
    "gate and up not interleaved": (in_halves, "mlp"),
    "alpha dropped": (experts(function="silu"), "mlp"),
    "limit dropped": (experts(limit=None), "mlp"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_is_caught_and_placed(name, family, results, monkeypatch):
    mutate, part = MUTANTS[name]
    right = family("gpt_oss", examples=archzoo.architectures()["gpt_oss"].examples[1:])
    (found,) = results(mutate(right, monkeypatch), "prefill")
    assert found.status == "failed"
    assert (found.first_divergence.block, found.first_divergence.part) == (0, part), found
