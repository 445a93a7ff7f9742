"""EAGLE-3 checkpoints in both layouts, against the `speculators` package."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import archzoo
import draft_models
import tiny_models
from draft_models import insistent, poison, rounds_of
from tiny_models import edit_json, editing_weights

VOCAB, HIDDEN, BLOCKS = 40, 32, 7
KEPT = torch.arange(VOCAB) % 5 != 2
PROMPT = [7 * i % VOCAB for i in range(19)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return folder, tiny_models.save(folder, vocab_size=VOCAB, num_hidden_layers=BLOCKS)


def reference_draft(target, layer=None, own_embedding=False, **flags):
    from transformers import AutoConfig

    speculators = pytest.importorskip("speculators")
    sizes = tiny_models.SIZES | {"vocab_size": VOCAB, "num_hidden_layers": 1, "head_dim": 12}
    block = AutoConfig.for_model(**{"model_type": "llama"} | sizes | (layer or {}))
    block._attn_implementation = "eager"
    config = speculators.Eagle3SpeculatorConfig(
        transformer_layer_config=block,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[speculators.proposals.GreedyTokenProposalConfig()],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig(name_or_path=None, architectures=[]),
        ),
        **{"draft_vocab_size": int(KEPT.sum())} | flags,
    )
    draft = speculators.Eagle3DraftModel(config).requires_grad_(False).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in draft.parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5, generator=generator)
        else:
            weight.normal_(std=1.3 * weight.shape[1] ** -0.5, generator=generator)
    if not own_embedding:
        draft.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    draft.load_vocab_mappings(KEPT, KEPT.nonzero()[:, 0] - torch.arange(KEPT.sum()))
    return draft


def assert_drafts_alike(saved, folder, draft, depth=3):
    """Its training-time steps take the tokens that follow, so the proposed ones are appended."""
    model = poison(archzoo.load(saved[0], "cpu", draft=folder, draft_tokens=depth, cache_tokens=64))
    with insistent(model), rounds_of(model) as rounds:
        model.generate([PROMPT], 6)
        borrows = model._engine.loop.proposer.draft.module._borrows_embedding
    assert len(rounds[0].proposed) == depth
    layers = draft.config.eagle_aux_hidden_state_layer_ids or [2, BLOCKS // 2, BLOCKS - 3]
    for tokens, proposed, logits in rounds[:2]:
        ids, steps = torch.tensor([tokens + proposed]), []
        _, streams = draft_models.streams_of(saved[1], ids)
        states = torch.cat([streams[layer] for layer in layers], -1)[:, :-1]
        with draft.lm_head.register_forward_hook(lambda *call, to=steps: to.append(call[2])):
            draft(states, ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=len(proposed))
        expected = torch.full_like(logits, -torch.inf)
        kept = slice(None) if draft.t2d is None else draft.t2d
        expected[:, kept] = torch.stack([step[0, len(tokens) - 2] for step in steps])
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        assert proposed == expected.argmax(-1).tolist()
    return borrows


LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
CASES = {
    "plain": {},
    "normed residual": {"norm_before_residual": True, "own_embedding": True},
    "one norm before fc": {"norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [5, 0, 7]},
    "EAGLE 3.1": {"fc_norm": True, "norm_output": True, "draft_vocab_size": VOCAB},
    "four streams": {"fc_norm": True, "eagle_aux_hidden_state_layer_ids": [1, 2, 4, 6]},
    "two Qwen3 blocks": {"layer": {"model_type": "qwen3", "num_hidden_layers": 2}},
    "biases": {"layer": {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3}},
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_speculators_in_both_layouts(saved, tmp_path, case):
    draft = reference_draft(saved[1], **CASES[case])
    own = CASES[case].get("own_embedding", False)
    draft.save_pretrained(nested := tmp_path / "nested")
    assert assert_drafts_alike(saved, nested, draft) != own

    config = json.loads((nested / "config.json").read_text())
    flat = config["transformer_layer_config"] | {"draft_vocab_size": config["draft_vocab_size"]}
    flat |= {name: True for name, on in CASES[case].items() if on is True}
    qwen = flat["model_type"] == "qwen3"
    flat["architectures"] = ["Eagle3Qwen3ForCausalLM" if qwen else "LlamaForCausalLMEagle3"]
    if inputs := config["eagle_aux_hidden_state_layer_ids"]:
        flat["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [i - 1 for i in inputs]}
    renamed = {"layers.0": "midlayer", "fc_norm.0": "aux_norm_low", "fc_norm.2": "aux_norm_high"}
    tensors = {k: v for k, v in draft.state_dict().items() if own or "embed_tokens" not in k}
    for old, new in renamed.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    (folder := tmp_path / "flat").mkdir()
    edit_json(folder / "config.json", **flat)
    torch.save(tensors, folder / "pytorch_model.bin")
    assert assert_drafts_alike(saved, folder, draft) != own


def test_a_window_is_honoured(saved, tmp_path):
    """Only for one step: in training, later steps keep the first one's window."""
    window = {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["sliding_attention"]}
    draft = reference_draft(saved[1], {"model_type": "qwen3"} | window)
    draft.save_pretrained(tmp_path)
    assert_drafts_alike(saved, tmp_path, draft, depth=1)


@pytest.fixture(scope="module")
def plain(saved, tmp_path_factory):
    eagle = draft_models.Eagle(saved[1], KEPT.nonzero()[:, 0])
    return eagle.save(tmp_path_factory.mktemp("eagle"))


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "eagle")


def first_logits(target, draft):
    with archzoo.load(target, "cpu", draft=draft) as model, rounds_of(model) as rounds:
        model.generate([PROMPT], 3)
    return rounds[0].logits


def test_logit_scale_is_honoured(saved, plain, folder):
    edit_json(folder / "config.json", logit_scale=0.5)
    torch.testing.assert_close(first_logits(saved[0], folder) * 2, first_logits(saved[0], plain))


def test_a_draft_of_another_width_needs_an_embedding_of_its_own(saved, tmp_path):
    narrow = tiny_models.build(vocab_size=VOCAB, hidden_size=16)
    eagle = draft_models.Eagle(narrow, KEPT.nonzero()[:, 0])
    eagle.fc = torch.nn.Linear(3 * HIDDEN, 16, False)
    eagle.save(tmp_path, target_hidden_size=HIDDEN)
    tiny_models.refused(saved[0], "no embedding", "width 16", draft=tmp_path)
    with editing_weights(tmp_path) as tensors:
        tensors["embed_tokens.weight"] = eagle.table
    tokens = [*PROMPT, int(tiny_models.logits_of(saved[1], PROMPT)[-1].argmax())]
    expected = eagle.logits(saved[1], tokens, [0])
    torch.testing.assert_close(first_logits(saved[0], tmp_path), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}, "layers [1, 2, 8]"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, -1]}, "eagle_aux_hidden_state_layer_ids"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fc.weight"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 4]}}, "other streams"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm"),
        ({"fc_norm": True, "norm_before_fc": True}, "cannot both"),
        ({"norm_before_fc": True}, "input_norm.weight"),
        ({"target_hidden_size": 64}, "width 64"),
        ({"vocab_size": 48}, "48 tokens"),
        ({"transformer_layer_config": {"model_type": "gemma"}}, "gemma"),
        ({"transformer_layer_config": 3}, "must be an object"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(saved, folder, changes, words):
    edit_json(folder / "config.json", **changes)
    tiny_models.refused(saved[0], f"the draft {folder}", words, draft=folder)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors.pop("d2t"), "no tensor d2t"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight"),
        (lambda tensors: tensors["d2t"].add_(1), "below the target's 40"),
        (lambda tensors: tensors["d2t"][1].sub_(1), "distinct"),
        (lambda tensors: tensors.update(d2t=tensors["d2t"][:5]), "maps 5"),
        (lambda tensors: tensors.update(d2t=tensors["d2t"].float()), "integers"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(saved, folder, edit, words):
    edit_json(folder / "config.json", architectures=["Eagle3DraftModel"])
    with editing_weights(folder) as tensors:
        edit(tensors)
    tiny_models.refused(saved[0], words, draft=folder)


def test_a_draft_is_no_architecture(plain, tmp_path):
    catalog = archzoo.architectures()
    assert "eagle3" not in catalog and "eagle3" in [draft.model_type for draft in catalog.drafts]
    tiny_models.refused(plain, "is a draft (eagle3)", "draft=")
    tiny_models.refused(plain, "only drafts", plugin="eagle3")
    edit_json(tmp_path / "config.json", speculators_model_type="eagle3")
    save_file({}, tmp_path / "model.safetensors")
    tiny_models.refused(tmp_path, "is a draft (eagle3)")
