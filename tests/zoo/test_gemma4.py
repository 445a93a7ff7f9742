"""Gemma 4 against transformers: shared KV, KV of two shapes, and per-layer embeddings."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import archzoo
from archzoo import testing
from archzoo.api.parallel import stages_of
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.engine.kv_cache.page_tables import PageTables
from zoo import kit

SLIDING, FULL = "sliding_attention", "full_attention"
UNIFIED = kit.SIZES | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "num_kv_shared_layers": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "sliding_window": 7,
    "tie_word_embeddings": False,
}
PER_LAYER = UNIFIED | {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}


def saved(folder, model_type="gemma4_text", **changes):
    keys = PER_LAYER if model_type == "gemma4_text" else UNIFIED
    reference = kit.randomized(kit.build(model_type, **keys | changes))
    for index, layer in enumerate(reference.model.layers):
        layer.layer_scalar.fill_(1.25 - index / 8)
        layer.self_attn.q_norm.weight.mul_(0.25)  # scores have no scale of their own
    reference.save_pretrained(folder)
    return reference


def built(model_type, keys):
    return testing.blueprint(archzoo.architectures()[model_type], keys).module


def streams(reference, tokens):
    """The input of each block."""
    output = reference(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    return torch.cat(output.hidden_states[:-1])


def test_heads_of_512(tmp_path):
    kit.assert_matches(tmp_path, saved(tmp_path, head_dim=256, global_head_dim=512))


@pytest.mark.parametrize("head_dim", [8, 6, 32])
def test_a_request_longer_than_the_cache_gets_the_right_logits(tmp_path, head_dim):
    """Pages that a window has left serve layers of the other shape."""
    reference = saved(tmp_path, head_dim=head_dim)
    model, tokens = kit.load(tmp_path, max_length=256, cache_tokens=128), kit.ids(180)
    testing.poison_cache(model)
    expected = kit.forward(reference, tokens)
    kit.assert_close(model.logits([tokens])[0], expected)
    # These do not fit side by side, so one is preempted.
    first, second = kit.decoded(model, (tokens, 120), (tokens[:170], 7))
    kit.assert_close(first, expected[119:-1])
    kit.assert_close(second, expected[6:169])


def test_windows_save_memory_and_readers_take_none():
    """By default, 25 layers of 4 heads of 256 have a window, and 5 of 4 heads of 512 have none."""
    length, whole = 131072, 2 * 2 * 4 * (25 * 256 + 5 * 512)
    plan = CachePlan(built("gemma4_text", {}), torch.bfloat16, length)
    pages = PageTables(0, 64, plan.windows).footprint(length)
    assert plan.slot_bytes * len(plan.windows) < 1.2 * whole
    assert plan.nbytes(pages * 64, 0) < 0.31 * whole * length  # the full layers' share is 0.29
    shared = built("gemma4_text", {"num_kv_shared_layers": 18})
    caches = CachePlan(shared, torch.bfloat16, length).allocate(1, 0, torch.device("meta"))
    assert set(caches) == {block.attn for block in shared.blocks[:12]}


def test_attention_patterns_of_layers_that_read_anothers_keys(tmp_path):
    reference, tokens = saved(tmp_path), kit.ids()
    expected = torch.cat(reference(torch.tensor([tokens]), output_attentions=True).attentions)
    model = kit.load(tmp_path, max_batch_tokens=16)
    kit.assert_close(model.activations([tokens], "attention_pattern", [4, 5])[0], expected[4:])


def test_an_edit_before_the_first_block_leaves_the_per_layer_inputs_alone(tmp_path):
    reference, tokens = saved(tmp_path), kit.ids()
    reference.model.layers[0].register_forward_pre_hook(lambda _, args: (-args[0], *args[1:]))
    model = kit.load(tmp_path)
    with model.intercept(0, lambda h, span: -h):
        kit.assert_close(model.logits([tokens])[0], kit.forward(reference, tokens))


def test_it_drafts_for_itself(tmp_path):
    reference, tokens = saved(tmp_path), kit.ids(9)
    expected = reference.generate(torch.tensor([tokens]), max_new_tokens=30, do_sample=False)
    [completion] = kit.load(tmp_path, draft=tmp_path).generate([tokens], 30, ignore_eos=True)
    assert completion.token_ids == expected[0, 9:].tolist()


def test_unused_keys_and_values_in_a_checkpoint_are_left_unread(tmp_path):
    reference = saved(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in "k_proj", "v_proj", "k_norm":
        own = f"model.layers.0.self_attn.{name}.weight"
        tensors[own.replace(".0.", ".4.")] = tensors[own]
    kit.write(tmp_path, json.loads((tmp_path / "config.json").read_text()), tensors)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


def test_a_range_of_blocks_may_not_begin_between_layers_that_share_kv(tmp_path):
    reference, tokens = saved(tmp_path, "gemma4_unified_text"), kit.ids()
    model, inputs = kit.load(tmp_path), streams(reference, tokens)
    kit.assert_close(model.hidden_states([tokens], [5])[0][0], inputs[5])
    kit.assert_close(model.logits([inputs[2]], from_block=2)[0], kit.forward(reference, tokens))
    for first, cause in (3, "block 4 reads the KV cache of block 2"), (5, "block 5 reads .* 3"):
        with pytest.raises(archzoo.Unsupported, match=f"cannot start at block {first}: {cause}"):
            model.logits([inputs[first]], from_block=first)


def test_per_layer_embeddings_need_the_token_ids(tmp_path):
    reference, tokens = saved(tmp_path), kit.ids()
    model, inputs = kit.load(tmp_path), streams(reference, tokens)
    with pytest.raises(archzoo.Unsupported, match="reads token ids past its embedding"):
        model.logits([inputs[0]])
    with pytest.raises(archzoo.Unsupported, match="block 1: it needs values that are computed"):
        model.logits([inputs[1]], from_block=1)
    kit.assert_close(model.hidden_states([tokens], [0, 3])[0], inputs[[0, 3]])


def test_stages_keep_layers_that_share_kv_together(tmp_path):
    module = built("gemma4_text", PER_LAYER)
    assert stages_of(module, 2) == [range(2), range(2, 6)]
    assert stages_of(module, 3) == [range(1), range(1, 2), range(2, 6)]
    kit.write(tmp_path, PER_LAYER | {"model_type": "gemma4_text"})
    with pytest.raises(archzoo.BadRequest, match=r"block 4 reads .* of block 2; use at most 3"):
        kit.load(tmp_path, pipeline_parallel=4)


def on_stages(folder):
    with kit.load(folder, pipeline_parallel=2) as model:
        found = model.hidden_states([kit.ids()], [0, 1, 2, 5])[0]
        with model.intercept(1, lambda h, span: -h):
            return found, model.logits([kit.ids()])[0]


@pytest.mark.slow
def test_per_layer_inputs_cross_stages_under_hooks(tmp_path, local_ranks):
    reference = saved(tmp_path)
    inputs = streams(reference, kit.ids())[[0, 1, 2, 5]]
    reference.model.layers[1].register_forward_pre_hook(lambda _, args: (-args[0], *args[1:]))
    for found, logits in local_ranks.run(on_stages, tmp_path, count=2):
        kit.assert_close(found, inputs)
        kit.assert_close(logits, kit.forward(reference, kit.ids()))


def ropes(full=None, sliding=None):
    plain = {"rope_type": "default", "rope_theta": 100.0}
    return {"rope_parameters": {FULL: plain | (full or {}), SLIDING: plain | (sliding or {})}}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 30}, "num_kv_shared_layers=30"),
        ({"num_kv_shared_layers": 25}, "num_kv_shared_layers=25 leaves block 5"),
        ({"global_head_dim": 514}, "head_dim is 514; it can be 1 to 512"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        ({"rope_parameters": {"rope_theta": 100.0}}, "rope_parameters needs"),
        ({"rope_scaling": ropes()["rope_parameters"]}, "rope_scaling"),
        (ropes(full={"partial_rotary_factor": 0.5}), "partial_rotary_factor needs"),
        (ropes(sliding={"rope_type": "proportional"}), "no proportional RoPE"),
    ],
)
def test_refused(tmp_path, keys, cause):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{cause}"):
        archzoo.load(kit.write(tmp_path, {"model_type": "gemma4_text"} | keys))


def test_an_adapter_may_not_add_tokens_that_the_per_layer_table_lacks(tmp_path):
    reference, adapter = saved(tmp_path), tmp_path / "adapter"
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(reference, config).requires_grad_(False)
    adapted.save_pretrained(adapter)
    model, file = kit.load(tmp_path), adapter / "adapter_model.safetensors"
    model.set_adapter(adapter)
    kit.assert_close(model.logits([kit.ids()])[0], kit.forward(adapted, kit.ids()))
    rows = {f"{side}_embeddings": torch.ones(2, 64) for side in ("input", "output")}
    save_file(load_file(file) | rows, file)
    with pytest.raises(archzoo.BadCheckpoint, match="the adapter adds tokens"):
        model.set_adapter(adapter)
