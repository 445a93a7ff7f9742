"""Faults in KDA, in MLA's options and in a limited SwiGLU, each caught and placed."""

from dataclasses import replace

import pytest
import torch

import archzoo
from archzoo.kernels.reference.backend import TorchBackend
from archzoo_kimi.kda import DeltaRule


def decaying(edit):
    return DeltaRule, "log_decay", lambda right, *args: edit(right(*args))


def attending(edit):
    def wrong(right, backend, q, kv, spec, *rest):
        return right(backend, q, kv, spec._replace(**edit(spec, q)), *rest)

    return TorchBackend, "latent_attention", wrong


def rotated(spec, q):
    angles = torch.arange(len(q))[:, None] * torch.ones(spec.rope_dim // 2)
    return {"rotation": torch.cat([angles.cos(), angles.sin()], 1)}


def limit_before(right, backend, x, norm, gate_up, down, act, *rest, **more):
    return right(backend, x, norm, gate_up, down, act._replace(limit_after=False), *rest, **more)


def swapped_parts(right, backend, x, spec, *rest):
    return right(
        backend, x, spec._replace(weight=spec.weight.roll(len(spec.weight) // 3, 0)), *rest
    )


KIMI, LING, KDA, MLA = "kimi_linear", "bailing_hybrid", (0, "attention"), (1, "attention")
MUTANTS = {
    "one decay for a head": (KIMI, decaying(lambda g: g.mean(-1, True).expand_as(g)), KDA),
    "half the lower bound": (LING, decaying(lambda g: g / 2), KDA),
    "convolutions in the wrong order": (KIMI, (TorchBackend, "convolve", swapped_parts), KDA),
    "keys rotated": (KIMI, attending(rotated), MLA),
    "gate dropped": (LING, attending(lambda spec, q: {"gate": None}), MLA),
    "another head's gate": (LING, attending(lambda spec, q: {"gate": spec.gate.roll(1, 1)}), MLA),
    "sinks dropped": ("hy_v4", attending(lambda spec, q: {"sinks": None}), (0, "attention")),
    "gates of other values": (
        "hy_v4",
        attending(lambda spec, q: {"gate": spec.gate.roll(1, 1)}),
        (0, "attention"),
    ),
    "a window": (LING, attending(lambda spec, q: {"window": 16}), MLA),
    "limit before the function": (LING, (TorchBackend, "experts", limit_before), (1, "mlp")),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_is_caught_and_placed(name, results, monkeypatch):
    model_type, (owner, method, wrong), place = MUTANTS[name]
    architecture, right = archzoo.architectures()[model_type], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **more: wrong(right, *args, **more))
    (found,) = results(replace(architecture, examples=architecture.examples[:1]), "prefill")
    assert found.status == "failed"
    assert (found.first_divergence.block, found.first_divergence.part) == place, found
