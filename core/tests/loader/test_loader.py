import io
import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import archzoo
import tiny_models
from archzoo import ArchzooWarning, WeightMap
from archzoo_llama.llama import LLAMA
from tiny_models import assert_logits_match, edit_json, editing_weights, refused

INDEX = "model.safetensors.index.json"
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def sharded(reference, tmp_path):
    reference.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    return tmp_path / "sharded"


def shard_of(folder, name):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][name]


def test_every_way_to_name_a_local_checkpoint(folder, reference, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    files = folder / "config.json", folder / "model.safetensors"
    for source in folder, str(folder), "model", "model/", "~/model", *files:
        assert_logits_match(archzoo.load(source, "cpu"), reference)
    assert_logits_match(archzoo.load(".", "cpu", subfolder="model"), reference)


@pytest.mark.parametrize("source", [None, 3, "", b"x", "/no/such", "./none", "~nobody/x", "a\0b"])
def test_a_bad_source(source):
    refused(source)


def test_a_folder_that_lacks_a_file(folder):
    (folder / "model.safetensors").rename(folder / "tf_model.h5")
    refused(folder, "model.safetensors", "tf_model.h5")
    (folder / "config.json").unlink()
    refused(folder, "no config.json")
    edit_json(folder / "adapter_config.json", base_model_name_or_path="some/base", peft_type="LORA")
    refused(folder, "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("device", "tpu"),
        ("device", "meta"),
        ("device", "cuda:99"),
        ("device", None),
        ("dtype", "int8"),
        ("dtype", torch.float64),
        ("backend", "fastest"),
        ("backend", "flashinfer"),
        ("cache_tokens", 0),
        ("cache_tokens", 10**15),
        ("cache_tokens", 10**30),
        ("max_batch_tokens", 1.5),
        ("max_length", -1),
        ("max_length", 2**40),
        ("subfolder", 3),
        ("revision", 3),
    ],
)
def test_a_bad_option_is_named(checkpoint, option, value):
    refused(checkpoint, option, **{option: value})


def test_shards(sharded, reference):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert_logits_match(archzoo.load(sharded, "cpu"), reference)


def test_the_index_decides_between_copies(sharded, reference):
    for path in set(sharded.glob("*.safetensors")) - {shard_of(sharded, KEYS)}:
        save_file(load_file(path) | {KEYS: torch.zeros(16, 32)}, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    assert_logits_match(archzoo.load(sharded, "cpu"), reference)


def test_a_single_file_wins_over_shards_and_other_files_are_left(sharded, tmp_path):
    newer = tiny_models.save(tmp_path / "newer", seed=1)
    shutil.copy(tmp_path / "newer" / "model.safetensors", sharded)
    (sharded / "consolidated.safetensors").write_bytes(b"not read")
    with pytest.warns(ArchzooWarning, match="leaving consolidated.safetensors, model-00001"):
        assert_logits_match(archzoo.load(sharded, "cpu"), newer)


def test_a_broken_index(sharded):
    places = json.loads((sharded / INDEX).read_text())["weight_map"]
    edit_json(sharded / INDEX, weight_map=places | {"model.extra": places[KEYS]})
    refused(sharded, "model.extra", places[KEYS])
    for file in "../model.safetensors", str(sharded / places[KEYS]), "..\\model.safetensors":
        edit_json(sharded / INDEX, weight_map=places | {KEYS: file})
        refused(sharded, "outside the checkpoint")
    for file in "gone.safetensors", "", "a\0b", "x" * 5000:
        edit_json(sharded / INDEX, weight_map=places | {KEYS: file})
        refused(sharded, "missing")
    edit_json(sharded / INDEX, weight_map=[])
    refused(sharded, "weight_map")


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_file_cut_short(folder, size):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    refused(folder, str(path), "cut short")


def test_an_lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(folder, "git lfs pull")


def test_each_tensor_is_missed_by_name(folder, checkpoint):
    stored = load_file(checkpoint / "model.safetensors")
    for name in stored:
        save_file({k: v for k, v in stored.items() if k != name}, folder / "model.safetensors")
        refused(folder, f"missing tensors: {name}")


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.2.input_layernorm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "lm_head.bias",
    ],
)
def test_a_stray_tensor_is_named(folder, name):
    with editing_weights(folder) as tensors:
        tensors[name] = torch.ones(32)
    refused(folder, f"nothing uses: {name}")


def test_saved_buffers_and_what_the_map_ignores_are_left(folder, reference):
    with editing_weights(folder) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
        tensors["mtp.0.weight"] = torch.ones(4)
    refused(folder, "mtp.0.weight")
    old = LLAMA.weights
    weights = WeightMap(old.model, blocks=old.blocks, block=old.block, ignore=["mtp.*"])
    model = archzoo.load(folder, "cpu", plugin=replace(LLAMA, weights=weights))
    assert_logits_match(model, reference)


@pytest.mark.parametrize("shape", [(32, 16), (1, 32), (32,), (0,), (1, 16, 32)], ids=str)
def test_a_wrong_shape_is_never_broadcast(folder, shape):
    with editing_weights(folder) as tensors:
        tensors[KEYS] = torch.ones(shape)
    refused(folder, f"{KEYS} is {list(shape)} but should be [16, 32]")


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantised_tensor_is_never_cast(folder, dtype):
    with editing_weights(folder) as tensors:
        tensors[KEYS] = tensors[KEYS].to(dtype)
    refused(folder, "quantised", KEYS)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: re.sub(r"(layers\.\d\.)", r"\1_orig_mod.", name),
        lambda name: name.removeprefix("model."),
    ],
    ids=["wrapped", "compiled blocks", "backbone"],
)
def test_trainers_prefixes(folder, reference, rename):
    with editing_weights(folder) as tensors:
        tensors.update({rename(name): tensors.pop(name) for name in list(tensors)})
    assert_logits_match(archzoo.load(folder, "cpu"), reference)


def test_one_weight_under_two_names(folder):
    with editing_weights(folder) as tensors:
        tensors[f"module.{KEYS}"] = tensors[KEYS] + 1
    refused(folder, "twice", KEYS)


@pytest.mark.filterwarnings("error::archzoo.ArchzooWarning")
@pytest.mark.parametrize("kept", ["embedding", "head", "both"])
def test_a_tied_pair_shares_memory_however_it_is_stored(tmp_path, kept):
    reference = tiny_models.save(tmp_path, tie_word_embeddings=True)
    with editing_weights(tmp_path) as tensors:
        if kept != "embedding":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if kept == "head":
            del tensors["model.embed_tokens.weight"]
    model = archzoo.load(tmp_path, "cpu")
    assert_logits_match(model, reference)
    module = model._engine.runner.model
    assert module.head.weight.data_ptr() == module.embed.weight.data_ptr()


def test_a_tied_pair_that_differs_is_kept_apart(folder, reference):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.warns(ArchzooWarning, match="they differ"):
        assert_logits_match(archzoo.load(folder, "cpu"), reference)
    with editing_weights(folder) as tensors:
        del tensors["lm_head.weight"], tensors["model.embed_tokens.weight"]
    refused(folder, "missing tensors: model.embed_tokens.weight")


def test_the_dtype_is_float32_on_a_cpu_unless_given(folder, reference):
    edit_json(folder / "config.json", dtype="bfloat16")
    with editing_weights(folder) as tensors:
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})
    assert_logits_match(archzoo.load(folder, "cpu"), reference)
    for given in "bf16", "bfloat16", torch.bfloat16:
        model = archzoo.load(folder, "cpu", given)
        assert model.dtype == torch.bfloat16
        assert model.logits([[3]])[0].dtype == torch.float32


def test_the_model_does_not_depend_on_its_file_once_loaded(folder, reference):
    model = archzoo.load(folder, "cpu")
    path = folder / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_logits_match(model, reference)


def test_the_progress_bar_shows_on_a_terminal_alone(checkpoint, monkeypatch, capsys):
    archzoo.load(checkpoint, "cpu")
    assert capsys.readouterr() == ("", "")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal)
    archzoo.load(checkpoint, "cpu")
    assert "Loading weights" in terminal.getvalue()


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"attn.{q,k,o}": "self_attn.{}_proj"}, "where to find blocks.0.attn.v.weight"),
        ({"attn.{q,k,v,o}": "self_attn.{}_proj", "attn.k": "k"}, "blocks.0.attn.k.weight, "),
        ({"attn.{q,k,v,o}": "self_attn.{e}.{}_proj"}, "is no stack"),
    ],
    ids=["gap", "overlap", "experts"],
)
def test_a_map_must_fill_each_slice_once(checkpoint, block, words):
    old = LLAMA.weights
    rest = {ours: theirs for ours, theirs in old.block.items() if not ours.startswith("attn.")}
    weights = WeightMap(old.model, blocks=old.blocks, block=rest | block)
    refused(checkpoint, words, plugin=replace(LLAMA, weights=weights))
