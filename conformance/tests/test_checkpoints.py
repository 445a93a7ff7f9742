"""`archzoo check MODEL`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import quantised_models
from archzoo import CausalLM
from archzoo.kernels.cpu import backend as cpu_backend
from archzoo.kernels.cpu.tiled import Tiled
from archzoo.kernels.reference import backend
from archzoo.quant import matrix
from archzoo_conformance import checkpoint as checking

OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({mark!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}


def results_of(ran):
    return {result["check"]: result for result in ran.json["subjects"][0]["results"]}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_right_checkpoint_passes(dtype, checkpoint, command):
    ran = command("check", checkpoint(), "--device", "cpu", "--dtype", dtype, "--json")
    assert (ran.status, ran.json["passed"], ran.json["first_divergence"]) == (0, True, None)
    assert list(results_of(ran)) == ["prefill", "decode"]
    for result in results_of(ran).values():
        verdict = result["verdict"]
        assert result["dtype"] == dtype
        assert result["reference"].startswith("LlamaForCausalLM (transformers 5.")
        assert result["measures"]["top1"] > 0.8 and result["measures"]["kl"] < 1e-3
        fixed = dtype == "float32"
        assert verdict["bound"] == (1e-4 if fixed else 1.5 * verdict["reference_error"])


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_trained_weights_pass(dtype, command):
    ran = command("check", "EleutherAI/pythia-14m", "--dtype", dtype)
    assert ran.status == 0 and "PASSED" in ran.out, ran.out


@pytest.mark.parametrize("loading", [[], ["--by-block"]], ids=["whole", "by block"])
@pytest.mark.parametrize(
    ("tensor", "block", "part"),
    [
        ("model.embed_tokens.weight", None, "embedding"),
        ("model.layers.2.post_attention_layernorm.weight", 2, "norm"),
        ("model.layers.1.self_attn.k_proj.weight", 1, "attention"),
        ("model.layers.2.mlp.up_proj.weight", 2, "mlp"),
        ("model.norm.weight", None, "norm"),
        ("lm_head.weight", None, "head"),
    ],
)
def test_a_spoilt_copy_fails_in_the_right_place(tensor, block, part, loading, checkpoint, command):
    copy = checkpoint("copy", edit=lambda model: model.get_parameter(tensor)[..., :8].mul_(1.05))
    ran = command("check", copy, "--reference", checkpoint(), "--tokens", 12, "--json", *loading)
    found = ran.json["first_divergence"]
    assert (ran.status, ran.json["passed"], found["block"], found["part"]) == (
        1,
        False,
        block,
        part,
    )


def test_an_early_fault_does_not_hide_a_later_one(checkpoint, command):
    def spoil(model):
        for block in 0, 2:
            model.model.layers[block].mlp.down_proj.weight.neg_()

    ran = command("check", checkpoint("copy", edit=spoil), "--reference", checkpoint(), "--json")
    errors = results_of(ran)["prefill"]["by_block"]["ours"]
    assert [error > 1e-4 for error in errors] == [False, True, False, True, False]


def test_a_copy_converted_to_another_family_passes(checkpoint, command):
    copy = checkpoint("copy")
    edit_config(copy, model_type="phi3", architectures=["Phi3ForCausalLM"])
    tensors = load_file(copy / "model.safetensors")
    for i in range(3):
        for owner, parts in ("self_attn", ["q", "k", "v"]), ("mlp", ["gate", "up"]):
            name = f"model.layers.{i}.{owner}.{{}}_proj.weight"
            packed = name.format("qkv" if owner == "self_attn" else "gate_up")
            tensors[packed] = torch.cat([tensors.pop(name.format(part)) for part in parts])
    save_file(tensors, copy / "model.safetensors")
    assert command("check", copy, "--reference", checkpoint()).status == 0


def test_a_narrowed_copy_is_held_to_the_rounded_original(checkpoint, command):
    ran = command(
        "check", checkpoint("copy", dtype=torch.bfloat16), "--reference", checkpoint(), "--json"
    )
    found = results_of(ran)
    assert ran.status == 0 and found["prefill"]["measures"]["max_error"] < 1e-4
    assert found["distance"]["status"] == "skipped"
    assert found["distance"]["measures"]["max_error"] > 1e-3


def test_a_lossy_copy_fails_only_past_the_given_bound(checkpoint, command):
    def coarsen(model):
        for parameter in model.parameters():
            parameter.mul_(64).round_().div_(64)

    words = "check", checkpoint("copy", edit=coarsen), "--reference", checkpoint(), "--json"
    loose = command(*words, "--max-kl", 1)
    distance = results_of(loose)["distance"]["measures"]["kl"]
    tight = command(*words, "--max-kl", distance / 2)
    assert (loose.status, tight.status, command(*words).status) == (0, 1, 1)
    assert [r["status"] for r in results_of(tight).values()] == ["passed", "passed", "failed"]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gemma2", {"hidden_size": 72, "head_dim": 16}),
        ("olmoe", EXPERTS),
        ("gptj", {"rotary_dim": 8}),
    ],
)
def test_block_by_block_gives_the_same_logits(model_type, config, checkpoint, command):
    folder = checkpoint(model_type=model_type, dtype=torch.bfloat16, **config)
    words = "check", folder, "--device", "cpu", "--tokens", 24, "--json"
    whole, by_block = command(*words), command(*words, "--by-block")
    assert by_block.status == 0 and by_block.json["settings"]["loading"] == "block by block"
    errors = (results_of(ran)["prefill"]["measures"]["max_error"] for ran in (whole, by_block))
    assert next(errors) == pytest.approx(next(errors), abs=1e-6)


def test_what_does_not_fit_holds_one_block_at_a_time(checkpoint, command, monkeypatch):
    held = set()

    def count(block, _):
        if type(block) is torch.nn.Linear and models_seen:
            layers = models_seen[-1].model.layers
            held.add(("reference", sum(x.mlp.up_proj.weight.itemsize > 2 for x in layers)))
        elif type(block).__name__ == "GatedMLP":
            weights = [x.mlp.down.weight for x in ours[-1].blocks]
            held.add(("ours", sum(w.is_contiguous() and not w.is_meta for w in weights)))
        elif isinstance(block, CausalLM):
            ours.append(block)
        elif type(block).__name__ == "LlamaForCausalLM":
            models_seen.append(block)

    models_seen, ours = [], []
    monkeypatch.setattr(checking, "_memory", lambda: 100_000)
    folder = checkpoint(dtype=torch.bfloat16)
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        assert command("check", folder, "--device", "cpu", "--tokens", 8).status == 0
    assert held - {("reference", 0)} == {("reference", 1), ("ours", 1)}


def test_text_goes_through_the_tokenizer(checkpoint, command):
    folder = checkpoint()
    assert "needs a tokenizer" in command("check", folder, "--text", "a b").err
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "?": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    ran = command("check", folder, "--text", "a b c a b", "--json")
    assert (ran.status, ran.json["settings"]["tokens"]) == (0, 5)
    assert "1 tokens cannot be checked" in command("check", folder, "--text", "a").err


def test_own_code_runs_only_when_trusted(
    checkpoint, command, family, registered, tmp_path, monkeypatch
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.syspath_prepend(tmp_path / "hf")
    folder, mark = checkpoint(), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(folder, model_type="own", auto_map=code)
    registered(family("llama", model_type="own"))
    refused = command("check", folder)
    assert refused.status == 2 and "--trust-remote-code" in refused.err and not mark.exists()
    trusted = command("check", folder, "--trust-remote-code")
    assert trusted.status == 0 and "own OwnForCausalLM" in trusted.out and mark.exists()


def test_bad_checkpoints_are_bad_input(checkpoint, command, tmp_path):
    good, quantised, cut = checkpoint(), checkpoint("quantised"), checkpoint("cut")
    edit_config(quantised, quantization_config={"quant_method": "gptq"})
    (cut / "model.safetensors").write_bytes((good / "model.safetensors").read_bytes()[:999])
    for words, message in [
        ([tmp_path / "absent"], "no such folder"),
        ([cut], "cut short"),
        ([quantised, "--reference", good], "bits"),
        ([good, "--reference", quantised], "quantised"),
        ([good, "--reference", checkpoint("other", vocab_size=50)], "vocabulary"),
        ([good, "--tokens", 10**9], "takes 2 to 2047"),
    ]:
        ran = command("check", *words, "--json")
        assert (ran.status, ran.out, ran.err.count("archzoo:")) == (2, "", 1), ran
        assert message in ran.err


@pytest.mark.parametrize(("model_type", "more"), [("llama", []), ("gpt2", ["--by-block"])])
def test_a_quantised_copy_is_judged_by_its_own_weights(
    checkpoint, command, monkeypatch, model_type, more
):
    original, copy = checkpoint(model_type=model_type), checkpoint("copy", model_type)
    config = {"quant_method": "awq", "group_size": 32}
    quantised_models.requantise(copy, config, lambda _, w: quantised_models.awq(w), model_type)
    words = "check", copy, "--reference", original, "--device", "cpu", "--tokens", 20, "--json"
    ran = command(*words, *more)
    distance = results_of(ran)["distance"]
    assert ran.status == 0 and distance["status"] == "skipped" and distance["measures"]["kl"] > 1e-4
    assert command(*words, "--max-kl", 1e-5).status == 1
    monkeypatch.setattr(matrix, "pair_nibbles", lambda codes: codes[..., 1::2] * 17)
    ran = command(*words)
    assert ran.status == 1 and ran.json["first_divergence"]["part"] == "attention"


@pytest.mark.parametrize(("model_type", "more"), [("qwen3", {}), ("glm", {"head_dim": 16})])
def test_rope_scaling_added_to_a_saved_config_keeps_the_base(model_type, more, checkpoint, command):
    rope = {"rope_type": "default", "rope_theta": 100.0}
    path = checkpoint(model_type=model_type, rope_parameters=rope, **more) / "config.json"
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rope_scaling": scaling}))
    ran = command("check", path.parent, "--device", "cpu", "--tokens", 12)
    assert ran.status == 0 and "it drops the RoPE base" in ran.out


def test_the_quantised_check_sees_a_layer_that_misreads_packed_weights(
    family, results, monkeypatch
):
    assert {result.status for result in results(family("llama"), "quantised")} == {"passed"}
    dense, direct = backend.dense, Tiled.product
    for code in backend, cpu_backend:
        monkeypatch.setattr(
            code, "dense", lambda w, dtype: dense(getattr(w, "codes", w), dtype).float()
        )
    # A CPU reads int8 without `dense`.
    monkeypatch.setattr(Tiled, "product", lambda weight, x: 2 * direct(weight, x))
    assert {result.status for result in results(family("llama"), "quantised")} == {"failed"}
