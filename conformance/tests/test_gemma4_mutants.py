"""Faults in shared KV, value norm, proportional RoPE, per-layer inputs and the mixed KV buffer."""

from dataclasses import replace

import pytest

import archzoo
from archzoo import Carry, TokenIds
from archzoo.engine.kv_cache import mixed_shapes
from archzoo.kernels.reference import attention
from archzoo.layers import Experts, rotary
from archzoo_gemma.gemma4_unified import Gemma4UnifiedConfig

EXPERTS, SHARED = 0, 1
"""The examples."""


def wrapped(owner, name, change):
    """`change` gets the right function, and then its arguments."""

    def mutate(patch):
        right = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **options: change(right, *args, **options))

    return mutate


def without_value_norm(right, qkv, prep, spec):
    return right(qkv, prep._replace(v_norm_eps=None), spec)


def finished_keys_as_values(right, qkv, prep, spec):
    q, k, v = right(qkv, prep, spec)
    return q, k, k if prep.parts == "qk" else v


def readers_unrotated(right, qkv, prep, spec):
    return right(qkv, prep._replace(rotation=None) if prep.parts == "q" else prep, spec)


def every_pair_rotated(right, spec, periods):
    return right(spec.model_copy(update={"partial": None}), periods)


def from_the_first_block(right, config, i):
    return 0 if right(config, i) == 1 else right(config, i)


def another_blocks_columns(right, carry, h):
    return h.like(right(carry, h).tensor().roll(32, 1))


def positions_as_ids(right, layer, h):
    return archzoo.Stream(h._step, (h.shape[0],), h.positions)


def routed_by_the_experts_input(right, experts, x, _):
    return right(experts, x)


MUTANTS = {
    "value norm dropped": (attention, "prepare", without_value_norm, EXPERTS, 0),
    "values after the keys' RoPE": (attention, "prepare", finished_keys_as_values, EXPERTS, 1),
    "a reader without RoPE": (attention, "prepare", readers_unrotated, SHARED, 3),
    "RoPE on every pair": (rotary, "_scaled", every_pair_rotated, EXPERTS, 1),
    "KV from the wrong block": (Gemma4UnifiedConfig, "kv_source", from_the_first_block, SHARED, 3),
    "another block's input": (Carry, "get", another_blocks_columns, SHARED, 0),
    "wrong token ids": (TokenIds, "forward", positions_as_ids, SHARED, 0),
    "the router's input": (Experts, "forward", routed_by_the_experts_input, EXPERTS, 0),
}


def gemma4(example):
    right = archzoo.architectures()["gemma4_text"]
    return replace(right, examples=[right.examples[example]])


@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_is_caught_in_its_block(name, results, monkeypatch):
    *change, example, block = MUTANTS[name]
    wrapped(*change)(monkeypatch)
    (found,) = results(gemma4(example), "prefill")
    assert found.status == "failed"
    assert found.first_divergence.block == block, found


def test_layers_that_overlap_in_the_mixed_buffer_are_caught(results, monkeypatch):
    def overlapping(right, buffer, memory):
        first = {}
        for layer, views in right(buffer, memory):
            yield layer, first.setdefault((layer.window, buffer._table_of[layer]), views)

    wrapped(mixed_shapes.MixedBuffer, "views", overlapping)(monkeypatch)
    (found,) = results(gemma4(SHARED), "decode")
    assert found.status == "failed"
