"""Faults in residual streams, scores from the tokens, value sizes, given routing and integers."""

from dataclasses import replace

import pytest
import torch

import archzoo
from archzoo import CausalLM
from archzoo.engine.kv_cache import layout, mixed_shapes
from archzoo.kernels.reference import attention, recurrent
from archzoo.kernels.specs import AttentionSpec
from archzoo.layers import Embedding, Experts, Head, Routing
from archzoo_deepseek.deepseek_v4 import DeepseekV4Router
from archzoo_qwen4.ngrams import NgramHash
from archzoo_qwen4.streams import Reader


def wrap(patch, owner, name, change):
    """`change` gets the right function, and then its arguments."""
    right = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **options: change(right, *args, **options))


def with_spec(change):
    return lambda right, q, spec, *rest: right(q, replace(spec, **change(spec)), *rest)


def values_reversed(right, qkv, prep, spec):
    q, k, v = right(qkv, prep, spec)
    return q, k, v.flip(1)


def only_the_first_stream(right, model, tokens, hook=None):
    h = right(model, tokens, hook).tensor().clone()
    h[:, h.shape[1] // 2 :] = 0
    return tokens.like(h)


def shared_experts_unweighted(right, experts, x, route):
    even = Routing(route.ids, torch.ones_like(route.weights))
    return right(experts, x, even if experts.router is None else route)


def padding_first(right, head, x):
    return right(head, x).roll(1, 1)


def heads_reversed(right, table, ids):
    if len(ids.shape) == 2:
        ids = archzoo.Stream(ids._step, ids.shape, ids.tensor().flip(1))
    return right(table, ids)


def hashed_in_floats(right, layer, *tensors):
    layer.multipliers.copy_(layer.multipliers.float())
    return right(layer, *tensors)


def gated_by_silu(right, spec, *tensors):
    return right(spec._replace(gate="silu"), *tensors)


ONE_FURTHER = with_spec(lambda spec: {"distance_bias": spec.distance_bias.roll(1, 2)})
ONE_SHORTER = with_spec(lambda spec: {"distance_bias": spec.distance_bias[..., :11]})
FIRST_ROWS_SINKS = with_spec(lambda spec: {"sinks": spec.sinks[0]})
# The family, what to change, and the block that is wrong first. None is before or after them all.
MUTANTS = {
    "a bias one key too far": ("inkling_text", attention, "attend", ONE_FURTHER, 0),
    "a bias that ends early": ("inkling_text", attention, "attend", ONE_SHORTER, 1),
    "one token's sinks for all": ("inkling2_text", attention, "attend", FIRST_ROWS_SINKS, 0),
    "another head's values": ("mimo_v2_flash", attention, "prepare", values_reversed, 1),
    "a routing not followed": ("inkling_text", Experts, "forward", shared_experts_unweighted, 1),
    "logits of other rows": ("inkling_text", Head, "forward", padding_first, None),
    "a stream left empty": ("qwen4_text", CausalLM, "_enter", only_the_first_stream, None),
    "ids in another order": ("qwen4_moe_text", Embedding, "forward", heads_reversed, 0),
    "integers rounded": ("qwen4_moe_text", NgramHash, "scan", hashed_in_floats, 0),
    "another output gate": ("qwen4_moe_text", recurrent, "_delta_rule", gated_by_silu, 0),
}


def first_example(name):
    right = archzoo.architectures()[name]
    return replace(right, examples=right.examples[:1])


@pytest.mark.sample("a bias one key too far", "a stream left empty")
@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_is_caught_in_its_block(name, results, monkeypatch):
    family, *change, block = MUTANTS[name]
    wrap(monkeypatch, *change)
    (found,) = results(first_example(family), "prefill")
    assert found.status == "failed"
    assert found.first_divergence.block == block, found


@pytest.mark.slow
def test_a_fault_in_leave_is_placed_after_the_blocks(results, monkeypatch):
    wrap(monkeypatch, Reader, "forward", lambda right, layer, h: right(layer, h) * 1.01)
    (found,) = results(first_example("qwen4_text"), "prefill")
    assert (found.status, found.first_divergence.block) == ("failed", None), found


@pytest.mark.slow
def test_a_table_that_may_name_an_expert_twice_is_caught(results, monkeypatch):
    """Used as it is, it gives the reference's logits in plain torch, but not in the kernels."""

    def as_listed(right, router, logits, x):
        if router.token_ids is None:
            return right(router, logits, x)
        ids = router.table[router.token_ids(x).tensor()]
        weights = torch.nn.functional.softplus(logits).sqrt().gather(1, ids)
        return Routing(ids, weights * router.scale / weights.sum(1, keepdim=True))

    wrap(monkeypatch, DeepseekV4Router, "choose", as_listed)
    (found,) = results(first_example("deepseek_v4"), "prefill")
    assert found.status == "failed"
    assert "DeepseekV4Router sends a token to the experts" in str(found)


@pytest.mark.slow
def test_another_sequences_bias_is_caught(results, monkeypatch):
    def from_the_top(right, spec, rows):
        return right(spec, slice(rows.stop - rows.start))

    wrap(monkeypatch, AttentionSpec, "of_rows", from_the_top)
    (found,) = results(first_example("inkling_text"), "ragged")
    assert found.status == "failed"


@pytest.mark.slow
def test_values_that_overlap_their_keys_are_caught(results, monkeypatch):
    def overlapping(right, layer, stored):
        keys, values = right(layer, stored)
        return [keys, keys[..., -values.shape[2] :]]

    for module in layout, mixed_shapes:
        wrap(monkeypatch, module, "keys_and_values", overlapping)
    (found,) = results(first_example("mimo_v2_flash"), "decode")
    assert found.status == "failed"
