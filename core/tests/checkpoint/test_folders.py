"""Model folders as trainers, editors, other systems and copy tools leave them."""

import argparse
import gzip
import json
import os
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import archzoo
import tiny_models
from archzoo import ArchzooError, ArchzooWarning
from archzoo.checkpoint.source import Source
from archzoo.convert import convert
from archzoo.loader.tensors import open_tensors
from tiny_models import assert_logits_match, edit_json, editing_weights, refused

pytestmark = pytest.mark.filterwarnings("error::archzoo.ArchzooWarning")
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
KEYS = "model.layers.1.self_attn.k_proj.weight"
HELLO = [{"role": "user", "content": "héllo"}]


@pytest.fixture
def state(folder):
    """The folder's weights, which are taken out of it."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    (folder / SINGLE).unlink()
    return tensors


def save_shards(folder, state, save=save_file, pattern="model-{:05}-of-{:05}.safetensors", n=3):
    places = {name: pattern.format(i % n + 1, n) for i, name in enumerate(state)}
    for file in set(places.values()):
        save({name: state[name] for name in state if places[name] == file}, folder / file)
    return places


def loads(source, reference):
    assert_logits_match(archzoo.load(source, "cpu"), reference)


@pytest.mark.parametrize(
    ("name", "wrap", "options"),
    [
        ("pytorch_model.bin", lambda state: state, {}),
        ("pytorch_model.bin", lambda state: state, {"_use_new_zipfile_serialization": False}),
        ("model.pt", lambda state: {"model": state, "optimizer": {"lr": 0.1}, "step": 3}, {}),
        (
            "last.ckpt",
            lambda state: {"state_dict": {f"model.{k}": v for k, v in state.items()}},
            {},
        ),
        ("Tuned é.PTH", lambda state: {k: torch.nn.Parameter(v) for k, v in state.items()}, {}),
        ("model.pt", lambda state: {k: v.t().contiguous().t() for k, v in state.items()}, {}),
        ("model.pt", lambda state: state | {"lm_head._extra_state": torch.ones(1)}, {}),
    ],
    ids=["zip", "legacy", "trainer", "lightning", "parameters", "strided", "extra state"],
)
def test_pytorch_files(folder, state, reference, name, wrap, options):
    torch.save(wrap(state), folder / name, **options)
    for other in "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth":
        (folder / other).write_bytes(b"never opened")
    loads(folder, reference)
    loads(folder / name, reference)


def test_pytorch_shards_are_mapped_and_may_share_storage(folder, state, reference):
    sizes = [tensor.numel() for tensor in state.values()]
    flat = torch.cat([tensor.flatten() for tensor in state.values()]).split(sizes)
    views = {name: part.view_as(state[name]) for name, part in zip(state, flat, strict=True)}
    places = save_shards(folder, views, torch.save, "pytorch_model-{:05}-of-{:05}.bin")
    edit_json(folder / "pytorch_model.bin.index.json", weight_map=places)
    loads(folder, reference)
    if os.path.exists("/proc/self/maps"):
        with open_tensors(Source(folder)), open("/proc/self/maps") as maps:
            assert places[KEYS] in maps.read()


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("archive", [True, False])
def test_a_pickle_runs_no_code(folder, state, tmp_path, archive):
    objects = {"mkdir": MakesAFolder(tmp_path / "made"), "Namespace": argparse.Namespace(lr=1)}
    for name, value in objects.items():
        content = {"model": state, "args": value}
        torch.save(content, folder / "model.pt", _use_new_zipfile_serialization=archive)
        refused(folder, name, "could run code", "state_dict()")
    assert not (tmp_path / "made").exists()


def test_pytorch_files_that_hold_no_plain_weights(folder, state):
    path = folder / "pytorch_model.bin"
    for content in [1, 2], {"step": 3}, state[KEYS]:
        torch.save(content, path)
        refused(folder, "holds no state dict")
    for tensor in state[KEYS].to("meta"), state[KEYS].to_sparse():
        torch.save(state | {KEYS: tensor}, path)
        refused(folder, KEYS, "not a plain tensor")
    torch.save(state, path)
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    refused(folder, "compressed after it was saved")
    for size in 1, 100, -30:
        path.write_bytes(whole[:size])
        refused(folder, str(path), "cut short")


def test_safetensors_win_over_pytorch_files_unless_one_is_named(folder, reference):
    other = tiny_models.build(seed=1)
    torch.save(other.state_dict(), folder / "pytorch_model.bin")
    with pytest.warns(ArchzooWarning, match="leaving pytorch_model.bin"):
        loads(folder, reference)
    loads(folder / "pytorch_model.bin", other)


def test_a_named_file_is_not_taken_for_one_rank_of_its_neighbours(folder, state, reference):
    torch.save(tiny_models.build(seed=1).state_dict(), folder / "epoch-000.bin")
    torch.save(state, folder / "epoch-001.bin")
    loads(folder / "epoch-001.bin", reference)
    refused(folder, "hold different ones")


@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned/all.safetensors.index.json"])
def test_the_weights_that_the_config_names_win_as_in_transformers(folder, reference, name):
    from transformers import AutoModelForCausalLM

    tuned = tiny_models.build(seed=1).state_dict()
    if name.endswith(".json"):
        (folder / "tuned").mkdir()
        index = save_shards(folder, tuned, pattern="tuned/part-{}-{}.safetensors")
        edit_json(folder / name, weight_map=index, metadata={})
    else:
        save_file(tuned, folder / name)
    edit_json(folder / "config.json", transformers_weights=name)
    theirs = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    assert torch.equal(theirs.state_dict()[KEYS], tuned[KEYS])
    loads(folder, theirs)
    loads(folder / SINGLE, reference)
    convert(Source(folder), folder.with_name("copy"), None, "auto", 10**9)
    loads(folder.with_name("copy"), theirs)


@pytest.mark.parametrize(
    ("name", "words"),
    [("gone.safetensors", "remove that key"), ("../a.safetensors", "outside"), (3, "a file name")],
)
def test_a_config_that_names_no_usable_weights(folder, name, words):
    edit_json(folder / "config.json", transformers_weights=name)
    refused(folder, words)


def test_shards_without_their_index(folder, state, reference):
    places = save_shards(folder, state)
    loads(folder, reference)
    loads(folder / places[KEYS], reference)
    (folder / "consolidated.safetensors").write_bytes(b"never opened")
    with pytest.warns(ArchzooWarning, match="leaving consolidated"):
        loads(folder, reference)
    (folder / "consolidated.safetensors").unlink()
    for file in set(places.values()) - {places[KEYS]}:
        (folder / file).rename(folder / f"{file}.part")
        refused(folder, f"{file} is missing")
        (folder / f"{file}.part").rename(folder / file)
    save_file({KEYS: state[KEYS]}, folder / min(set(places.values()) - {places[KEYS]}))
    refused(folder, KEYS, "is in both")


def test_two_sets_of_shards_need_an_index_or_a_name(folder, state, reference):
    older = tiny_models.build(seed=1)
    old, new = save_shards(folder, older.state_dict(), n=2), save_shards(folder, state)
    refused(folder, "2 sets of weights", "00001-of-00002", "00001-of-00003")
    loads(folder / old[KEYS], older)
    edit_json(folder / INDEX, weight_map=new)
    with pytest.warns(ArchzooWarning, match="leaving model-00001-of-00002"):
        loads(folder, reference)
    loads(folder / INDEX, reference)


def test_an_index_written_on_windows_into_a_subfolder(folder, state, reference):
    (folder / "weights").mkdir()
    places = {k: f".\\weights\\{v}" for k, v in save_shards(folder / "weights", state).items()}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}), encoding="utf-16")
    loads(folder, reference)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("mp_rank_00_model_states.pt", "zero_to_fp32"),
        ("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "zero_to_fp32"),
        ("__0_0.distcp", "merge-weights"),
        ("model_world_size_8_rank_0.pt", "verl.model_merger"),
        ("model-rank-0-part-0.safetensors", "serving engine"),
        ("model.safetensors.crdownload", "model.safetensors.crdownload"),
        ("training_args.bin", "no model.safetensors"),
    ],
)
def test_files_that_are_no_weights_yet(folder, state, name, remedy):
    (folder / name).write_bytes(b"never opened")
    refused(folder, remedy)


@pytest.mark.parametrize("name", [SINGLE, "pytorch_model.bin", "config.json", "tokenizer.json"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"../../blobs/0123abcd", "cp -rL"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (gzip.compress(b"{}", mtime=0), "unpack"),
        (bytes(4096), "unfinished download"),
        (b"", "empty"),
        (None, "which is gone"),
    ],
    ids=["lfs", "link as text", "page", "gzip", "zeros", "empty", "dangling"],
)
def test_what_stands_in_for_a_file(folder, name, content, words):
    (folder / (SINGLE if name.endswith(".bin") else name)).unlink()
    if content is None:
        (folder / name).symlink_to("../../blobs/0123abcd")
    else:
        (folder / name).write_bytes(content)
    with pytest.raises(ArchzooError, match=f"{name} .*{words}"):
        archzoo.load(folder, "cpu").generate("hello")


def test_the_hub_caches_links_and_a_macs_litter(folder, state, reference, tmp_path):
    edit_json(folder / INDEX, weight_map=save_shards(folder, state))
    snapshot = tmp_path / "snapshots" / "0123"
    snapshot.mkdir(parents=True)
    for i, path in enumerate(list(folder.iterdir())):
        (snapshot / path.name).symlink_to(f"../../model/{path.rename(folder / str(i)).name}")
        (snapshot / f"._{path.name}").write_bytes(b"\0\5\x16\7")
    loads(snapshot, reference)
    refused(tmp_path, "no config.json", "subfolders: snapshots/0123")


def test_a_config_that_is_misnamed_or_deeper(folder):
    (folder / "config.json").rename(folder / "Config.json.txt")
    refused(folder, "no config.json", "Config.json.txt")
    (folder / "checkpoint-500").mkdir()
    (folder / "Config.json.txt").rename(folder / "checkpoint-500" / "config.json")
    refused(folder, "subfolders: checkpoint-500")
    refused(folder, "no subfolder 'checkpoint-600'", subfolder="checkpoint-600")


def test_every_path_into_a_verl_checkpoint_gives_its_merge_command(folder, state, tmp_path):
    actor = tmp_path / "global_step_5" / "actor"
    shutil.copytree(folder, actor / "huggingface")
    for rank in range(2):
        for kind in "model", "optim", "extra_state":
            (actor / f"{kind}_world_size_2_rank_{rank}.pt").write_bytes(b"never opened")
    command = f"verl.model_merger merge --backend fsdp --local_dir {actor} "
    sources = actor.parent, actor, actor / "huggingface", actor / "model_world_size_2_rank_0.pt"
    for source in sources:
        refused(source, command)
    shutil.copy(folder / "config.json", actor)  # where older versions put it
    for source in sources[1:]:
        refused(source, command)


def test_mistrals_native_format_is_named(folder, state):
    save_file({"tok_embeddings.weight": state[KEYS]}, folder / "consolidated.safetensors")
    edit_json(folder / "params.json", dim=32)
    refused(folder, "Mistral's", "convert_mistral_weights_to_hf.py")
    (folder / "config.json").unlink()
    for source in folder, folder / "consolidated.safetensors":
        refused(source, "Mistral's", "convert_mistral_weights_to_hf.py")


def test_an_mlx_save_loads_if_its_layout_is_the_same_and_is_named_if_not(folder, state, reference):
    save_file(state, folder / SINGLE, {"format": "mlx"})
    loads(folder, reference)
    state["model.layers.1.mlp.switch_mlp.up_proj.weight"] = state.pop(KEYS)
    save_file(state, folder / SINGLE, {"format": "mlx"})
    refused(folder, "saved by MLX", "converted from")
    for key in "quantization_config", "quantization":
        edit_json(folder / "config.json", **{key: {"group_size": 64, "bits": 4, "mode": "affine"}})
        refused(folder, "MLX", "--dequantize")


@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
@pytest.mark.parametrize("head", ["v_head.summary", "value_head"])
def test_a_value_head_beside_a_policy(folder, state, reference, prefix, head):
    critic = {f"{head}.weight": torch.ones(1, 32), f"{head}.bias": torch.ones(1)}
    save_file({prefix + name: tensor for name, tensor in state.items()} | critic, folder / SINGLE)
    save_file(critic, folder / "value_head.safetensors")
    loads(folder, reference)


@pytest.mark.parametrize(
    ("classes", "prefixed"),
    [(["LlamaForCausalLM"], False), (None, False), (["LlamaForCausalLM"], True)],
    ids=["causal", "no class", "sentence-transformers"],
)
def test_an_embedder_without_a_head_whatever_its_class(tmp_path, reference, classes, prefixed):
    reference.model.save_pretrained(tmp_path)
    if prefixed:
        with editing_weights(tmp_path) as tensors:
            tensors.update({f"model.{name}": tensors.pop(name) for name in list(tensors)})
        (tmp_path / "modules.json").write_text("[]")
    edit_json(tmp_path / "config.json", architectures=classes)
    convert(Source(tmp_path), tmp_path / "copy", None, "auto", 10**9)
    ids = tiny_models.tokens(9)
    expected = reference.model(torch.tensor([ids])).last_hidden_state[:, -1]
    for source in tmp_path, tmp_path / "copy":
        model = archzoo.load(source, "cpu")
        tiny_models.close(model.embed([ids], pooling="last", normalize=False), expected)
        with pytest.raises(ArchzooError, match="saved without"):
            model.generate([ids])


def test_an_empty_folder(tmp_path):
    refused(tmp_path, str(tmp_path), "no config.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_every_text_file_saved_by_a_windows_editor(folder, model, encoding):
    (folder / "chat_template.jinja").write_text(tiny_models.TEMPLATE + "\n")
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "</s>", "lstrip": False})
    for path in *folder.glob("*.json"), folder / "chat_template.jinja":
        path.write_text(path.read_text("utf-8"), encoding=encoding, newline="\r\n")
    edited = archzoo.load(folder, "cpu")
    assert edited.chat(HELLO, 4) == model.chat(HELLO, 4)
    assert edited.tokenizer.eos_token_id == tiny_models.EOS


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text.replace("{", "{ // mine", 1), "line 1 .* // mine"),
        (lambda text: text.rstrip("}\n") + ",}", "not valid JSON.* line"),
        (lambda text: text.replace('"', "\u201d"), "double quotes"),
        (lambda text: text.replace("false", "False"), "False"),
        (lambda text: "<<<<<<< HEAD\n" + text, "<<<<<<< HEAD"),
        (lambda text: text + text, "Extra data"),
        (lambda text: text.replace("silu", "s\udce9lu"), "save it as UTF-8"),
    ],
    ids=["comment", "comma", "quotes", "python", "conflict", "twice", "latin-1"],
)
def test_a_slip_of_the_hand_is_shown(folder, edit, words):
    path = folder / "config.json"
    path.write_bytes(edit(path.read_text()).encode(errors="surrogateescape"))
    with pytest.raises(ArchzooError, match=f"config.json .*{words}"):
        archzoo.load(folder, "cpu")


def test_a_key_given_twice(folder, reference):
    path = folder / "config.json"
    text = path.read_text()
    path.write_text(text.replace("{", '{"hidden_size": 32,', 1))
    loads(folder, reference)
    path.write_text(text.replace("{", '{"hidden_size": 64,', 1))
    with pytest.warns(ArchzooWarning, match="'hidden_size' twice; taking the last, 32"):
        loads(folder, reference)


@pytest.mark.parametrize("classes", [None, [], ["LLaMAForCausalLM"], ["LlamaModel"]], ids=str)
def test_class_names_that_are_absent_or_odd(folder, reference, classes):
    edit_json(folder / "config.json", architectures=classes)
    loads(folder, reference)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: "_forward_module." + name,
        lambda name: (
            "_fsdp_wrapped_module." + name.replace(".0.", ".0._checkpoint_wrapped_module.")
        ),
        lambda name: "model." + name,
        lambda name: "language_model." + name,
        lambda name: name.replace("model.", "model.language_model."),
    ],
    ids=["lightning", "fsdp", "twice", "multimodal", "multimodal v5"],
)
def test_more_prefixes(folder, state, reference, rename):
    save_file({rename(name): tensor for name, tensor in state.items()}, folder / SINGLE)
    loads(folder, reference)


def test_weights_that_zero_3_left_ungathered(folder):
    with editing_weights(folder) as tensors:
        tensors[KEYS] = torch.empty(0)
    refused(folder, KEYS, "ZeRO-3")


def test_embedding_rows_that_differ_from_the_config(folder):
    edit_json(folder / "config.json", vocab_size=300)
    refused(folder, "model.embed_tokens.weight is [320, 32] but should be [300, 32]")


def test_an_end_token_in_the_text_config(folder, model):
    first = model.generate([[3, 4]], 1)[0].token_ids
    edit_json(folder / "config.json", text_config={"eos_token_id": first})
    assert archzoo.load(folder, "cpu").generate([[3, 4]], 9)[0].token_ids == first


def test_a_template_in_a_processors_file(folder, model):
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    edit_json(folder / "chat_template.json", chat_template=tiny_models.TEMPLATE)
    assert archzoo.load(folder, "cpu").chat(HELLO, 2) == model.chat(HELLO, 2)


def test_a_template_cannot_reach_python(folder, tmp_path):
    made = tmp_path / "made"
    template = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(made)!r}) }}}}"
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ArchzooError, match="unsafe"):
        archzoo.load(folder, "cpu").chat(HELLO)
    assert not made.exists()


def test_tokenizer_settings_cannot_point_outside(folder, model, tmp_path):
    outside = str(tmp_path / "tokenizer.1.0.0.json")
    tiny_models.sentencepiece().save(outside)
    edit_json(
        folder / "tokenizer_config.json", tokenizer_file=outside, fast_tokenizer_files=[outside]
    )
    assert archzoo.load(folder, "cpu").chat(HELLO, 2) == model.chat(HELLO, 2)


def save_ranks(folder, state, ranks, pattern="pytorch_model-00001-TP-{:03}.safetensors"):
    """As Megatron cuts them; with more ranks than key-value heads, those are repeated."""
    save = save_file if pattern.endswith(".safetensors") else torch.save
    for rank in range(ranks):
        part = {}
        for name, tensor in state.items():
            pieces = min(ranks, 2) if "k_proj" in name or "v_proj" in name else ranks
            axis = int("o_proj" in name or "down_proj" in name or "w2" in name)
            whole = tensor.ndim == 1 or "gate.weight" in name
            piece = tensor if whole else tensor.chunk(pieces, axis)[rank * pieces // ranks]
            part[name] = piece.clone(memory_format=torch.contiguous_format)
        save(part, folder / pattern.format(rank))


@pytest.mark.parametrize("ranks", [2, 4])
def test_files_split_by_rank(folder, state, reference, ranks):
    common = {name: state.pop(name) for name in ("model.norm.weight", "lm_head.weight")}
    save_file(common, folder / "pytorch_model-00000-TP-common.safetensors")
    save_ranks(folder, state, ranks)
    loads(folder, reference)


def test_experts_split_by_rank_in_pytorch_files(tmp_path):
    reference = tiny_models.save(tmp_path, model_type="mixtral", num_local_experts=3)
    save_ranks(tmp_path, load_file(tmp_path / SINGLE), 2, "pytorch_model-00000-{:03}.bin")
    (tmp_path / SINGLE).unlink()
    loads(tmp_path, reference)


def test_ranks_that_are_missing_or_disagree(folder, state):
    save_ranks(folder, state, 4)
    paths = sorted(folder.glob("*-TP-*"))
    norm = {"model.norm.weight": torch.zeros(32)}
    save_file({k: v.clone() for k, v in load_file(paths[1]).items()} | norm, folder / "edited")
    shutil.move(folder / "edited", paths[1])
    refused(folder, "model.norm.weight", "different")
    paths[3].unlink()
    refused(folder, "3 slices", "missing")
    paths[1].unlink()
    refused(folder, "rank 1")


def test_a_fused_tensor_split_by_rank_is_not_guessed_at(tmp_path):
    tiny_models.save(tmp_path, model_type="phi3")
    save_ranks(tmp_path, load_file(tmp_path / SINGLE), 2)
    (tmp_path / SINGLE).unlink()
    refused(tmp_path, "packs several weights")
