"""Windowed layers hold only their window, and what they give back serves longer requests."""

import pytest
import torch

import archzoo
from archzoo.engine.kv_cache.layout import CachePlan
from engine_watch import PAGE, steps_of
from zoo import kit

SLIDING, FULL = "sliding_attention", "full_attention"


def save(folder, layer_types, window):
    reference = kit.build(
        "qwen2",
        **kit.SIZES | {"num_hidden_layers": len(layer_types), "max_position_embeddings": 40_000},
        use_sliding_window=True,
        sliding_window=window,
        layer_types=layer_types,
    )
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize("window", [3, 40])
@pytest.mark.parametrize(
    "layer_types", [[SLIDING, SLIDING], [SLIDING, FULL], [SLIDING, SLIDING, FULL, SLIDING, SLIDING]]
)
def test_a_request_longer_than_the_cache_gets_the_right_logits(load, tmp_path, layer_types, window):
    reference = save(tmp_path, layer_types, window)
    model, tokens = load(tmp_path, cache_tokens=128), kit.ids(180)
    assert model._engine.capacity >= 180
    expected = kit.forward(reference, tokens)
    kit.assert_close(model.logits([tokens])[0], expected)
    # These do not fit side by side, so one is preempted.
    first, second = kit.decoded(model, (tokens, 120), (tokens[:170], 7))
    kit.assert_close(first, expected[119:-1])
    kit.assert_close(second, expected[6:169])


def test_a_prefix_is_reused_as_long_as_its_last_window_is_in_the_cache(load, tmp_path):
    reference = save(tmp_path, [SLIDING, FULL], 20)
    model, tokens = load(tmp_path, cache_tokens=160, max_batch_tokens=PAGE), kit.ids(200)
    model.generate([tokens[:195]], 1)
    with steps_of(model) as rows:
        [again] = kit.decoded(model, (tokens, 199))
    assert rows == [199 - 192]
    kit.assert_close(again, kit.forward(reference, tokens)[198:199])
    # The full layer still has these pages, but the window's have been used for others.
    with steps_of(model) as rows:
        [early] = kit.decoded(model, (tokens[:41], 40))
    assert sum(rows) == 40
    kit.assert_close(early, kit.forward(reference, tokens)[39:40])


def test_a_request_that_the_full_layers_cannot_hold_is_refused(load, tmp_path):
    save(tmp_path, [SLIDING, FULL], 20)
    with pytest.raises(archzoo.ArchzooError, match="the KV cache holds 208"):
        load(tmp_path, cache_tokens=128).logits([kit.ids(209)])


@pytest.mark.parametrize(
    "full, sliding, tables, buffers",
    [(12, 12, 2, 12), (10, 52, 5, 13), (27, 1, 8, 4), (5, 0, 1, 5)],
)
def test_layers_are_grouped_with_little_waste(full, sliding, tables, buffers):
    qwen = archzoo.architectures()["qwen2"]
    types = [FULL] * full + [SLIDING] * sliding
    sizes = kit.SIZES | {"num_hidden_layers": len(types), "use_sliding_window": True}
    module = qwen._build(qwen.config._parse(sizes | {"layer_types": types}))
    plan = CachePlan(module, torch.float32, 40_000)
    caches = plan.allocate(PAGE, 0, torch.device("cpu")).values()
    assert len(plan.windows) == tables
    assert len({cache.keys.data_ptr() for cache in caches}) == buffers
    assert len({(cache.table, cache.keys.data_ptr()) for cache in caches}) == len(types)
