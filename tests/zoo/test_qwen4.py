"""Qwen4 against transformers: its n-gram table and hash, and its residual streams."""

import json

import pytest
import torch
from safetensors.torch import load_file

import archzoo
from archzoo import testing
from archzoo.kernels.specs import Packed
from tensor_ranks import Threads, everywhere
from zoo import kit
from zoo.test_native import build

HASH = "model.layers.0.ple.ple_embedding"
END = 96
TOKENS = [END, *kit.ids(9), END, 4, END, END, 7, 8, *kit.ids(20, 1)]


def saved(folder, **changes):
    reference = build("qwen4_moe_text", **changes)
    reference.save_pretrained(folder)
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    return reference, json.loads((folder / "config.json").read_text()), tensors


def test_ngrams_stop_at_the_end_token_in_any_chunk(tmp_path):
    expected = kit.forward(saved(tmp_path, ngram_size=5)[0], TOKENS)
    model = kit.load(tmp_path, max_batch_tokens=3)
    kit.assert_close(model.logits([TOKENS])[0], expected)
    kit.assert_close(kit.decoded(model, (TOKENS, 1))[0], expected[:-1])


@pytest.mark.slow
def test_the_tables_shards_share_one_fp8_scale(tmp_path):
    reference, config, tensors = saved(tmp_path)
    table = reference.get_parameter(f"{HASH}.ngram_embedding.weight")
    table.copy_((table * 64).to(torch.float8_e4m3fn).float() / 64)
    for name in (name for name in tensors if ".shard_" in name):
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
    tensors[f"{HASH}.ngram_embedding.weight_scale"] = torch.tensor([1 / 64]).bfloat16()
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    kit.write(tmp_path, config | {"quantization_config": fp8}, tensors)
    kit.assert_gives(tmp_path, expected := kit.forward(reference, kit.ids()))
    assert isinstance(testing.module_of(kit.load(tmp_path)).blocks[0].ngrams.table.weight, Packed)
    split = everywhere(Threads(), 2, tmp_path, lambda model: model.logits([kit.ids()])[0])
    kit.assert_close(split, expected)


def test_the_table_loads_however_its_rows_are_cut(tmp_path):
    reference, config, tensors = saved(tmp_path)
    table = torch.cat([tensors.pop(f"{HASH}.ngram_embedding.shard_{s}.weight") for s in range(4)])
    runs = table.tensor_split([1, 7, 100, 101, 500])
    tensors |= {f"{HASH}.ngram_embedding.shard_{s}.weight": run for s, run in enumerate(runs)}
    model = kit.load(kit.write(tmp_path, config, tensors))
    assert torch.equal(model.get_weight(f"{HASH}.ngram_embedding.shard_2.weight"), runs[2])
    model.update_weights(tensors)
    kit.assert_close(model.logits([TOKENS])[0], kit.forward(reference, TOKENS))
    del tensors[f"{HASH}.ngram_embedding.shard_5.weight"]
    with pytest.raises(archzoo.BadCheckpoint, match=r"shard_0.weight is \[1, 8\] but should be"):
        kit.load(kit.write(tmp_path, config, tensors))


def test_integers_out_of_range_are_refused(tmp_path):
    _, config, tensors = saved(tmp_path)
    model = kit.load(tmp_path)
    for name, wrong in {
        f"{HASH}.ngram_heads_offsets": torch.full((8,), 10**6),
        f"{HASH}.ngram_heads_vocab_sizes": torch.zeros(8, dtype=torch.int64),
        f"{HASH}.layer_multipliers": torch.ones(3),
    }.items():
        with pytest.raises(archzoo.BadRequest, match=f"{name} must hold integers in range"):
            model.update_weights({name: wrong})
        (folder := tmp_path / name).mkdir()
        with pytest.raises(archzoo.BadCheckpoint, match=f"{name} must hold integers in range"):
            kit.load(kit.write(folder, config, tensors | {name: wrong}))


def test_hidden_states_are_all_the_streams(tmp_path):
    reference = saved(tmp_path)[0]
    output = reference(torch.tensor([TOKENS]), output_hidden_states=True, use_cache=False)
    model = kit.load(tmp_path)
    [found] = model.hidden_states([TOKENS], [0, 1])
    kit.assert_close(found, torch.cat(output.hidden_states[:2]))
    kit.assert_close(model.logits([found[1]], from_block=1)[0], output.logits[0])
    kit.assert_close(model.embed([TOKENS], normalize=False)[0], output.hidden_states[-1][0, -1])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"hc_count": 1}, "hc_count"),
        ({"indexer_budget": 2047}, "the ratio must divide the budget"),
        ({"indexer_n_heads": None}, "must all be given"),
        ({"hidden_act": "gelu"}, "needs an output_gate_type"),
        ({"ple_layer_ids": [1]}, "needs an eos_token_id"),
        ({"ple_layer_ids": [41], "eos_token_id": 1}, "ple_layer_ids must lie in 1 to 40"),
        ({"ple_layer_ids": [1], "eos_token_id": 1, "ple_embed_dim": 100}, "divide ple_embed_dim"),
        ({"ple_layer_ids": [1], "eos_token_id": 1, "ple_conv_kernel_size": 1}, "kernel_size=1"),
    ],
)
def test_refused(tmp_path, keys, cause):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{cause}"):
        archzoo.load(kit.write(tmp_path, {"model_type": "qwen4_moe_text"} | keys))
