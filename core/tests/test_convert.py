"""`archzoo convert`, with transformers as the reader of what it writes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import archzoo
import tiny_models
from archzoo.checkpoint import writer
from peft_adapters import train
from tiny_models import assert_logits_match, edit_json, editing_weights


@pytest.fixture
def convert(run):
    def convert(*arguments, status=0):
        ended, out, err = run("convert", *arguments)
        assert ended == status, err
        return out + err

    return convert


def assert_transformers_reads(folder, reference):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)
    return model


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_trainers_folder_becomes_plain_shards(convert, folder, reference, model, tmp_path):
    state = {f"module.{k.removeprefix('model.')}": v for k, v in reference.state_dict().items()}
    state["module.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    torch.save({"model": state}, folder / "last.pt")
    (folder / "model.safetensors").unlink()
    for name in "optimizer.pt", "notes.json", "train.py":
        (folder / name).write_text("left behind")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding="utf-16")
    before, out = contents(folder), tmp_path / "new" / "out"
    assert "21 tensors" in convert(folder, out, "--max-shard-size", "50KB")
    assert contents(folder) == before and os.listdir(out.parent) == ["out"]
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 2
    others = {name for name in os.listdir(out) if not name.startswith("model")}
    assert others == {
        f"{x}.json" for x in ("config", "generation_config", "tokenizer", "tokenizer_config")
    }
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert_transformers_reads(out, reference)
    assert archzoo.load(out, "cpu").generate("hello", 4) == model.generate("hello", 4)


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_tied_weights_stay_tied(convert, tmp_path, dropped):
    reference = tiny_models.save(tmp_path / "in", tie_word_embeddings=True)
    state = {name: tensor for name, tensor in reference.state_dict().items() if name != dropped}
    torch.save(state, tmp_path / "in" / "pytorch_model.bin")
    convert(tmp_path / "in" / "pytorch_model.bin", tmp_path / "out")
    assert "lm_head.weight" not in load_file(tmp_path / "out" / "model.safetensors")
    model = assert_transformers_reads(tmp_path / "out", reference)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_tie_that_the_weights_belie_is_undone(convert, folder, reference, tmp_path):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    convert(folder, tmp_path / "out")
    assert not assert_transformers_reads(tmp_path / "out", reference).config.tie_word_embeddings


def test_scales_follow_their_weights(convert, folder, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with editing_weights(folder) as tensors:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.tensor(1 / 64)
        expected = dict(tensors)
        tensors.update({key.removeprefix("model."): tensors.pop(key) for key in expected})
    assert "quantised" in convert(folder, tmp_path / "out", "--dtype", "bf16", status=2)
    convert(folder, tmp_path / "out")
    written = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(written, expected, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_in_the_folder_comes_along(convert, folder, reference, tmp_path):
    from transformers import AutoModelForCausalLM

    adapted, out = train(folder, reference, modules_to_save=["lm_head"]), tmp_path / "out"
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(folder))
    assert "50 tensors" in convert(folder, out)
    convert(folder / "model.safetensors", tmp_path / "base")
    shutil.rmtree(folder)
    model = archzoo.load(out, "cpu")
    assert_logits_match(model, adapted)
    assert_logits_match(model, AutoModelForCausalLM.from_pretrained(out).requires_grad_(False))
    model.set_adapter(None)
    assert_logits_match(model, reference)
    assert_logits_match(archzoo.load(tmp_path / "base", "cpu"), reference)


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_alone_stays_an_adapter(convert, folder, reference, tmp_path):
    source, out = tmp_path / "lora", tmp_path / "far" / "out"
    adapted = train(source, reference)
    tensors = load_file(source / "adapter_model.safetensors")
    torch.save(tensors, source / "adapter_model.bin")
    (source / "adapter_model.safetensors").unlink()
    edit_json(source / "adapter_config.json", base_model_name_or_path=f"../{folder.name}")
    convert(source, out)
    written = load_file(out / "adapter_model.safetensors")
    torch.testing.assert_close(written, tensors, atol=0, rtol=0)
    assert_logits_match(archzoo.load(out, "cpu"), adapted)


def test_templates_tokenizers_and_embedding_modules_come_along(convert, folder, tmp_path):
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize", "4_Router")]
    files = {
        "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
        "tekken.json": b"{}",
        "modules.json": json.dumps(modules).encode(),
        "config_sentence_transformers.json": b"{}",
        "sentence_bert_config.json": b"{}",
        "1_Pooling/config.json": b"{}",
        "2_Dense/model.safetensors": b"\xff\x00",
        "4_Router/router_config.json": b'{"types": {"query_0_Dense": "Dense"}}',
        "4_Router/query_0_Dense/config.json": b"{}",
    }
    for name, content in (files | {"checkpoint-10/config.json": b"{}"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    convert(folder, out := tmp_path / "out")
    assert {name: (out / name).read_bytes() for name in files} == files
    assert not (out / "checkpoint-10").exists()
    (folder / "modules.json").write_text('[{"path": "../out"}]')
    assert "outside the checkpoint" in convert(folder, tmp_path / "other", status=2)


def test_the_weights_that_the_config_names_get_the_usual_name(convert, folder, reference, tmp_path):
    (folder / "model.safetensors").rename(folder / "policy.safetensors")
    edit_json(folder / "config.json", transformers_weights="policy.safetensors")
    convert(folder, tmp_path / "out")
    assert_transformers_reads(tmp_path / "out", reference)


def test_a_folder_of_format_1_loads_whole():
    """0.1.0 wrote it, from a tied Llama with `--dtype bfloat16 --max-shard-size 1500`."""
    from transformers import AutoModelForCausalLM

    folder = Path(__file__).parent / "converted_format_1"
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").requires_grad_(False)
    with archzoo.load(folder, "cpu") as model:
        for name, weight in reference.named_parameters():
            assert torch.equal(model.get_weight(name), weight)
        [answer] = model.chat([{"role": "user", "content": "a d"}], 1)
        assert answer.prompt_token_ids == [2, 4, 7, 1, 3]
        assert_logits_match(model, reference, answer.prompt_token_ids)


def test_a_dtype(convert, folder, reference, tmp_path):
    convert(folder, tmp_path / "out", "--dtype", "bfloat16")
    expected = {name: tensor.bfloat16() for name, tensor in reference.state_dict().items()}
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), expected)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"
    with editing_weights(folder) as tensors:
        tensors["model.norm.weight"][0] = 1e6
    assert "too large" in convert(folder, tmp_path / "half", "--dtype", "float16", status=2)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(
    convert, folder, tmp_path, monkeypatch
):
    (tmp_path / "link").symlink_to(folder)
    before, out = contents(tmp_path), tmp_path / "out"
    for dest in folder, tmp_path / "link", folder / "config.json", tmp_path, folder / "a" / "..":
        assert "already exists" in convert(folder, dest, status=2)
    assert "cannot write" in convert(folder, folder / "config.json" / "out", status=2)
    assert "not a size" in convert(folder, out, "--max-shard-size", "big", status=2)

    def faulty(tensors, *rest):
        save_file(tensors | {"model.norm.weight": torch.zeros(32)}, *rest)

    monkeypatch.setattr(writer, "save_file", faulty)
    assert "model.norm.weight did not read back" in convert(folder, out, status=2)
    monkeypatch.setattr(writer, "save_file", lambda *_: signal.raise_signal(signal.SIGTERM))
    convert(folder, out, status=130)
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends itself SIGKILL")
def test_after_a_kill_there_is_no_dest_and_the_next_run_clears_up(
    convert, folder, reference, tmp_path
):
    script = (
        "import os; from archzoo import convert; from archzoo.cli.main import main\n"
        "convert._copy_file = lambda *_: os.kill(os.getpid(), 9)\nmain()"
    )
    killed = subprocess.run([sys.executable, "-c", script, "convert", folder, tmp_path / "out"])
    assert killed.returncode == -9 and not (tmp_path / "out").exists()
    (tmp_path / "out").mkdir()
    convert(folder, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]
    assert_transformers_reads(tmp_path / "out", reference)
