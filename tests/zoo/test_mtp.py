"""`draft="mtp"` on checkpoints as they are published. Conformance checks the layer's logits."""

from dataclasses import replace
from itertools import cycle, takewhile

import pytest
import torch

import archzoo
import tiny_models
from archzoo import testing
from archzoo.kernels.specs import Packed
from archzoo_conformance import suite
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.draft_checkpoint import MtpCheckpoint
from archzoo_conformance.scenarios import Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint
from draft_models import acceptance, insistent, poison
from engine_watch import assert_idle, under_way
from tensor_ranks import Threads, everywhere
from zoo import kit

FAMILIES = [name for name, family in kit.shipped().items() if family.mtp]
HOT = {"temperature": 3.0, "seed": 0, "ignore_eos": True}
"""The noise that draft and target share decides most tokens, so any draft is often right."""
PROMPTS = [[token % 64 for token in kit.ids(length, length)] for length in (3, 20)]


def checkpoint(name, **changes):
    """config.json, the model's tensors and those of its MTP layer."""
    family = archzoo.architectures()[name]
    with (
        TinyCheckpoint(family, family.examples[0] | changes, 0) as tiny,
        MtpCheckpoint.of(tiny) as both,
    ):
        return (
            tiny.raw,
            tiny.tensors,
            {k: v for k, v in both.tensors.items() if k not in tiny.tensors},
        )


def proposed_from(folder, **options):
    with kit.load(folder, draft="mtp", **options) as model, testing.draft_logits(model) as rounds:
        model.generate(PROMPTS[:1], 6, ignore_eos=True)
    assert rounds
    return rounds


def assert_changes_nothing(folder, name, **options):
    config, model, layer = checkpoint(name)
    kit.write(folder, config, model | layer)
    options |= {"max_length": 64, "cache_tokens": 512}
    with (
        archzoo.load(folder, **options) as alone,
        insistent(poison(archzoo.load(folder, draft="mtp", **options))) as drafting,
    ):
        found = drafting.generate(PROMPTS, 20, **HOT)
        assert found == alone.generate(PROMPTS, 20, **HOT)
    assert 0.1 < acceptance(found) < 0.9


@pytest.mark.sample("deepseek_v3")
@pytest.mark.parametrize("name", FAMILIES)
def test_the_output_is_the_models_own(tmp_path, name):
    assert_changes_nothing(tmp_path, name, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_the_output_is_the_models_own_under_graphs(tmp_path, name):
    assert_changes_nothing(tmp_path, name, device="cuda", dtype="float32")


@pytest.mark.sample("inkling_text")
@pytest.mark.parametrize("name", ["inkling_text", "glm4_moe", "deepseek_v4"])
def test_proposals_are_right_after_overlapped_steps_and_from_the_prefix_cache(name):
    family = archzoo.architectures()[name]
    with TinyCheckpoint(family, family.examples[0], 0) as tiny, MtpCheckpoint.of(tiny) as both:
        model = both.load(PLAIN)
        loop, prompt = model._engine.loop, tiny.tokens(0, 21)
        loop.overlap = True
        for _ in range(2):
            with (
                testing.draft_logits(model) as rounds,
                under_way(model, [prompt], max_new_tokens=18) as ([seq], step),
            ):
                loop.backoff.enabled = True
                for credit in takewhile(lambda _, seq=seq: not seq.done, cycle([-9] * 4 + [9] * 3)):
                    loop.backoff._credit = credit
                    step()
            assert 2 < len(rounds) < 9
            for known, rows in list(rounds.items())[:3]:
                tokens = Tokens((*known, *rows[:-1].argmax(-1).tolist()), len(known))
                kit.assert_close(rows, both.oracle.logits(tokens))
        assert model.stats().cached_prompt_tokens == 16


def test_inkling_describes_its_layer_beside_the_language_models_section(tmp_path):
    config, model, layer = checkpoint("inkling_text")
    expected = proposed_from(kit.write(tmp_path, config, model | layer))
    text = {key: value for key, value in config.items() if "mtp" not in key and "chain" not in key}
    outer = {"model_type": "inkling_mm_model", "architectures": ["InklingForConditionalGeneration"]}
    outer["mtp_config"] = {"chain_hidden_post_norm": True, "local_layer_ids": [0, 2]}
    kit.assert_close(proposed_from(kit.write(tmp_path, outer | {"text_config": text})), expected)


@pytest.mark.slow
def test_inklings_layer_without_a_window_or_a_last_norm():
    family = archzoo.architectures()["inkling_text"]
    plain = {"chain_hidden_post_norm": False, "mtp_local_layer_ids": None}
    family = replace(family, examples=[family.examples[0] | plain])
    results = suite.run("inkling_text", family, suite.Options([PLAIN], only=["draft"]))
    first, second, *others = (result.status for result in results)
    assert first == second == "passed" and "failed" not in others


def test_deepseeks_copies_of_the_embedding_and_the_head_and_its_later_layers_stay_unread(tmp_path):
    config, model, layer = checkpoint("deepseek_v3", num_nextn_predict_layers=2)
    expected = proposed_from(kit.write(tmp_path, config, model | layer))
    more = kit.renamed(layer, {"layers.2.": "layers.3."})
    for name in "embed_tokens", "shared_head.head":
        more[f"model.layers.2.{name}.weight"] = torch.full((97, 64), torch.nan)
    kit.assert_close(proposed_from(kit.write(tmp_path, config, model | layer | more)), expected)


def test_the_layer_of_a_multimodal_checkpoint(tmp_path):
    config, model, layer = checkpoint("qwen3_5_text")
    expected = proposed_from(kit.write(tmp_path, config, model | layer))
    outer = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    model = kit.renamed(model, {"model.": "model.language_model."})
    model["model.visual.blocks.0.norm1.weight"] = torch.ones(4)
    kit.write(tmp_path, outer | {"text_config": config}, model | layer)
    kit.assert_close(proposed_from(tmp_path), expected)
    kit.write(tmp_path, outer | {"text_config": config}, model)
    tiny_models.refused(tmp_path, "draft='mtp'", "holds no MTP layer (mtp.*)", draft="mtp")


@pytest.mark.parametrize("packed", [True, False], ids=["in FP8", "left in 16 bits"])
def test_the_layer_of_a_quantised_checkpoint(tmp_path, packed):
    config, model, layer = checkpoint("glm4_moe")
    rounded, stored = model | layer, model | layer
    for name, weight in (model | layer if packed else model).items():
        if name.endswith("_proj.weight") and "eh_proj" not in name:
            scale = weight.float().abs().max() / 448
            stored[name] = (weight / scale).to(torch.float8_e4m3fn)
            stored[f"{name}_scale"], rounded[name] = scale, stored[name].float() * scale
    expected = proposed_from(kit.write(tmp_path, config, rounded))
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    kit.write(tmp_path, config | {"quantization_config": fp8}, stored)
    kit.assert_close(proposed_from(tmp_path), expected)
    with kit.load(tmp_path, draft="mtp") as loaded:
        [block] = loaded._engine.loop.proposer.draft.module.blocks
        assert isinstance(block.mlp.down.weight, Packed) == packed


def test_it_follows_the_models_head_and_embedding_when_they_change(tmp_path):
    config, model, layer = checkpoint("glm4_moe")
    changed = {
        name: model[name].flip(0) for name in ("lm_head.weight", "model.embed_tokens.weight")
    }
    expected = proposed_from(kit.write(tmp_path, config, model | layer | changed))
    with kit.load(kit.write(tmp_path, config, model | layer), draft="mtp") as loaded:
        loaded.release_weights()
        loaded.update_weights(changed)
        with testing.draft_logits(loaded) as rounds:
            loaded.generate(PROMPTS[:1], 6, ignore_eos=True)
    kit.assert_close(rounds, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text"])
def test_tensor_ranks_propose_what_one_process_does(tmp_path, name):
    def work(model):
        return [(c.token_ids, c.accepted_tokens) for c in model.generate(PROMPTS, 20, **HOT)]

    config, model, layer = checkpoint(name)
    with kit.load(kit.write(tmp_path, config, model | layer), draft="mtp") as loaded:
        alone = work(loaded)
    assert any(accepted for _, accepted in alone)
    assert everywhere(Threads(), 2, tmp_path, work, draft="mtp") == alone


def test_random_weights_need_only_the_config_also_where_it_states_fp8(tmp_path):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    family = archzoo.architectures()["glm4_moe"]
    config = family.examples[0] | sizes | {"model_type": "glm4_moe", "head_dim": 32}
    kit.write(tmp_path, config | {"quantization_config": fp8})
    with kit.load(tmp_path, draft="mtp", random_weights=True) as model:
        assert model.generate(PROMPTS, 6)[0].drafted_tokens


def test_a_layer_that_is_absent_or_does_not_fit_is_refused(tmp_path):
    config, model, layer = checkpoint("glm4_moe")
    faults = {
        "holds no MTP layer (layers.2.*)": {},
        "missing tensors: model.layers.2.hnorm": {
            k: v for k, v in layer.items() if "hnorm" not in k
        },
        "nothing uses: model.layers.2.eh_proj.bias": layer
        | {"model.layers.2.eh_proj.bias": torch.ones(64)},
    }
    for words, tensors in faults.items():
        tiny_models.refused(kit.write(tmp_path, config, model | tensors), words, draft="mtp")
    tiny_models.save(tmp_path / "llama")
    tiny_models.refused(tmp_path / "llama", "no MTP layer for llama", "ngram", draft="mtp")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "draft"), [("inkling_text", "mtp"), ("qwen3_5_text", "mtp"), ("qwen3_5_text", "ngram")]
)
def test_a_gpus_warm_up_runs_rounds_and_leaves_nothing_behind(tmp_path, name, draft):
    config, model, layer = checkpoint(name)
    kit.write(tmp_path, config, model | layer)
    with kit.load(tmp_path, draft=draft, draft_tokens=1, max_batch_tokens=16) as loaded:
        engine, rounds = loaded._engine, []
        engine.runner.observers.append(lambda rows: rounds.append(rows[-1].start))
        engine._on_device(lambda: engine.loop.warm_up(64))
        assert rounds.count(2) == 8  # a proposal's row, for 1 to 128 sequences
        found = loaded.generate(PROMPTS, 8, **HOT)
        assert_idle(loaded)
    assert found == kit.load(tmp_path).generate(PROMPTS, 8, **HOT)
