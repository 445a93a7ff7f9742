"""Wrong indexers, wrong caches of their keys, and wrong kernels, each caught by its check."""

from dataclasses import replace

import pytest
import torch

import archzoo
from archzoo.kernels.reference import attention, paged
from archzoo.layers import Rotary, indexer
from archzoo.layers.paged import Cached
from archzoo_conformance import router_ties
from archzoo_deepseek.compressed import JointAttention, Pool
from archzoo_deepseek.indexer import LightningIndexer, Rotate
from archzoo_minimax.indexer import BlockIndexer


def first_example(name):
    architecture = archzoo.architectures()[name]
    return replace(architecture, examples=architecture.examples[:1])


def dense(right, chosen, keys):
    return torch.ones_like(right(chosen, keys))


def first_heads_choice(right, chosen, keys):
    return right(chosen, keys)[:, :1]


def later_key_wins_a_tie(right, scores, lengths, rule, out):
    right(scores + 1e-3 * (scores == 0) * torch.arange(scores.shape[-1]), lengths, rule, out)


def unweighted(right, layer, q, keys, weights, positions):
    return right(layer, q, keys, positions)


def no_local_block(right, layer, *tensors):
    layer.local = 0
    return right(layer, *tensors)


def prompts_keys_only(right, x, pool, every, batch):
    right(x if batch.shape.prefills else 0 * x, pool, every, batch)


def first_sequences_pages(right, pool, every, batch, sequence, entries):
    return right(pool, every, batch, 0, entries).nan_to_num()


def latest_keys(right, carry, h, value):
    ids = h.positions[:, None] - torch.arange(carry.width, dtype=torch.int32)
    return right(carry, h, ids.clamp(min=-1))


def a_groups_last_position(right, rotary, step, delay):
    return right(rotary, step, 0)


def groups_end_with_the_chunk(right, layer, x, state):
    return right(layer, x, 0 * state)


def window_of_the_last_row(right, cached, sequence, positions):
    return right(cached, sequence, positions[-1:])


def all_compressed_keys(right, layer, *tensors):
    layer.top_k = 0
    return right(layer, *tensors)


V32, V4, GLM, M3 = "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "minimax_m3_vl_text"
MUTANTS = {
    dense: (V32, attention, "chosen_mask", "prefill", 0),
    first_heads_choice: (M3, attention, "chosen_mask", "prefill", 0),
    later_key_wins_a_tie: (V32, paged, "top_keys", "prefill", None),
    unweighted: (V32, LightningIndexer, "reference", "prefill", 0),
    no_local_block: (M3, BlockIndexer, "reference", "prefill", 0),
    prompts_keys_only: (V32, paged, "store_rows", "decode", None),
    first_sequences_pages: (V32, paged, "gather", "ragged", None),
    latest_keys: (GLM, indexer.ChosenCarry, "_stream", "prefill", 1),
    a_groups_last_position: (V4, Rotary, "_rotation", "prefill", 1),
    groups_end_with_the_chunk: (V4, Pool, "scan", "decode", None),
    window_of_the_last_row: (V4, Cached, "_entries", "prefill", 0),
    all_compressed_keys: (V4, JointAttention, "reference", "prefill", 1),
}


@pytest.mark.sample("dense")
@pytest.mark.parametrize("wrong", MUTANTS)
def test_mutant_is_caught(wrong, results, monkeypatch):
    name, owner, method, check, block = MUTANTS[wrong]
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: wrong(right, *args))
    (found,) = results(first_example(name), check)
    assert found.status == "failed" and found.verdict is not None, found
    if block is not None:
        assert (found.first_divergence.block, found.first_divergence.part) == (block, "attention")


@pytest.mark.slow
def test_scores_that_are_rounded_to_16_bits_do_not_pass_as_ties(results, monkeypatch):
    right = LightningIndexer.reference
    monkeypatch.setattr(LightningIndexer, "reference", lambda *a: right(*a).bfloat16().float())
    found = (next(results(first_example(V32), "prefill", seed=seed)) for seed in range(8))
    assert any(result.status == "failed" for result in found)


KERNELS = {
    "right": lambda q, keys, weights: (q, keys, weights),
    "unweighted": lambda q, keys, weights: (q, keys),
    "a row short": lambda q, keys, w: (q, keys._replace(lengths=keys.lengths - 1), w),
    "wrong in decode": lambda q, keys, w: (q if keys.prefills else -q, keys, w),
    "reads padding": lambda q, keys, w: (q + 0 * q[-1], keys, w),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_an_indexers_kernel_is_held_to_its_scores(name, results, monkeypatch):
    pytest.importorskip("triton")
    right = LightningIndexer.kernel

    def kernel(layer, q, keys, weights, scores):
        right(layer, *KERNELS[name](q, keys, weights), scores.zero_())

    monkeypatch.setattr(LightningIndexer, "kernel", kernel)
    monkeypatch.delattr(Rotate, "kernel")
    found = next(results(first_example(V32), "kernels"))
    assert found.status == ("passed" if name == "right" else "failed"), found
    assert name == "right" or "indexer.choose does not compute" in found.reason


@pytest.mark.slow
def test_a_near_tie_between_keys_may_fall_either_way(results, monkeypatch):
    """Here the reference gives the closest call of all to the runner-up, in its last block."""
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as theirs

    right, margins = theirs.select_topk_indices, []

    def flip_closest(scores, budget, deterministic):
        if scores.shape[-1] <= budget:
            return right(scores, budget, deterministic)
        values, places = (found[..., -2:] for found in scores.topk(budget + 1))
        gaps = (values[..., :1] - values[..., 1:]).nan_to_num(torch.inf)
        gaps = gaps.masked_fill(gaps < 1e-4, torch.inf)
        margins.append(gaps.min().item())
        swapped = torch.where(gaps == gaps.min(), values.flip(-1), values)
        return right(scores.scatter(-1, places, swapped), budget, deterministic)

    monkeypatch.setattr(theirs, "select_topk_indices", flip_closest)
    architecture = first_example(V32)
    sizes = {"num_hidden_layers": 1, "index_n_heads": 16}
    architecture = replace(architecture, examples=[architecture.examples[0] | sizes])
    found = next(results(architecture, "prefill"))
    assert found.status == "failed" and found.verdict is not None, found
    monkeypatch.setattr(router_ties, "MARGIN", min(margins) * (16 * 12) ** 0.5 * 1.01)
    (found,) = results(architecture, "prefill")
    assert found.status == "passed" and "1 ties between experts or keys" in found.notes[0], found
