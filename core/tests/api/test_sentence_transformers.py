"""`embed` on a sentence-transformers folder: against the formulas, and against the library."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import archzoo
import tiny_models
from archzoo import ArchzooError, BadRequest
from tiny_models import close, edit_json, tokens

PROMPTS, TEXTS = [tokens(21), tokens(3, 1), tokens(1, 2)], ["Hello world", "é"]
MEAN = "Pooling", {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}
MODEL_CONFIG, TRANSFORMER_CONFIG = "config_sentence_transformers.json", "sentence_bert_config.json"
FORMULAS = {
    "cls_token": lambda h: h[0],
    "max_tokens": lambda h: h.max(0).values,
    "mean_tokens": lambda h: sum(h) / len(h),
    "mean_sqrt_len_tokens": lambda h: sum(h) / len(h) ** 0.5,
    "weightedmean_tokens": lambda h: (
        sum(i * x for i, x in enumerate(h, 1)) / sum(range(len(h) + 1))
    ),
    "lasttoken": lambda h: h[-1],
}


def add_modules(folder, *modules):
    """Each is a class's name, its config, and its weights if it has any."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, *weights) in enumerate(modules, 1):
        path = folder / f"{index}_{kind}"
        listed.append({"path": path.name, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            path.mkdir()
            edit_json(path / "config.json", **config)
        if weights:
            save_file(weights[0], path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def dense(inputs, outputs, **config):
    weights = {
        "linear.weight": torch.randn(outputs, inputs) / 5,
        "linear.bias": torch.randn(outputs),
    }
    return "Dense", {"in_features": inputs, "out_features": outputs, **config}, weights


def pooled(reference, formula, prompts=PROMPTS):
    return torch.stack([formula(reference.model(torch.tensor([ids]))[0][0]) for ids in prompts])


@pytest.mark.parametrize(
    "modes", [*([mode] for mode in FORMULAS), ["lasttoken", "max_tokens"]], ids=str
)
def test_each_pooling(folder, reference, modes):
    add_modules(folder, ("Pooling", {f"pooling_mode_{mode}": mode in modes for mode in FORMULAS}))
    model = archzoo.load(folder, "cpu", max_batch_tokens=8)
    expected = torch.cat([pooled(reference, FORMULAS[m]) for m in FORMULAS if m in modes], 1)
    close(model.embed(PROMPTS, normalize=False), expected)
    close(model.embed(PROMPTS), F.normalize(expected))


def test_the_layers_after_pooling_outlive_the_folder(folder, reference):
    first, second = dense(32, 12), dense(12, 7, activation_function="torch.nn.Identity")
    add_modules(folder, MEAN, first, ("Normalize", None), second, ("Normalize", None))
    (folder / "4_Dense/model.safetensors").unlink()
    torch.save(second[2], folder / "4_Dense/pytorch_model.bin")
    model = archzoo.load(folder, "cpu")
    shutil.rmtree(folder)
    mean = pooled(reference, FORMULAS["mean_tokens"])
    expected = F.linear(F.normalize(F.linear(mean, *first[2].values()).tanh()), *second[2].values())
    close(model.embed(PROMPTS), F.normalize(expected))
    close(model.embed(PROMPTS, normalize=False), expected)
    close(model.embed(PROMPTS, "mean", normalize=False), mean)
    assert model.embed([]).shape == (0, 7)


def test_prompts_go_before_texts_only(folder, reference):
    add_modules(folder, MEAN)
    edit_json(
        folder / MODEL_CONFIG, prompts={"query": "q: ", "document": ""}, default_prompt_name="query"
    )
    model, encode = archzoo.load(folder, "cpu"), tiny_models.byte_level().encode
    for name, text in (None, "q: a"), ("document", "a"):
        expected = pooled(reference, FORMULAS["mean_tokens"], [encode(text).ids])
        close(model.embed("a", normalize=False, prompt_name=name), expected)
        close(model.embed([encode(text).ids], normalize=False), expected)
    for prompts, options, words in [
        ("a", {"prompt_name": "passage"}, "'passage' is unknown.*document, query"),
        ("a", {"prompt_name": "query", "pooling": "mean"}, "prompt_name needs"),
        ([[3]], {"prompt_name": "query"}, "only before texts"),
    ]:
        with pytest.raises(BadRequest, match=words):
            model.embed(prompts, **options)


def test_an_adapter_brings_its_own_modules(checkpoint, reference, tmp_path):
    edit_json(
        tmp_path / "adapter_config.json",
        peft_type="LORA",
        r=1,
        lora_alpha=1,
        target_modules=["q_proj"],
    )
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    zeros = {name.format("A"): torch.zeros(1, 32), name.format("B"): torch.zeros(32, 1)}
    save_file(zeros, tmp_path / "adapter_model.safetensors")
    model = archzoo.load(checkpoint, "cpu", adapter=add_modules(tmp_path, MEAN))
    close(model.embed(PROMPTS, normalize=False), pooled(reference, FORMULAS["mean_tokens"]))
    model.set_adapter(None)
    close(model.embed(PROMPTS, normalize=False), pooled(reference, FORMULAS["lasttoken"]))


@pytest.mark.parametrize(
    ("modules", "file", "settings", "words"),
    [
        ([MEAN, ("LSTM", {})], None, {}, "LSTM"),
        ([dense(32, 4)], None, {}, "Dense"),
        ([("Pooling", None)], None, {}, "1_Pooling/config.json is missing"),
        ([("Pooling", {"pooling_mode": "latent"})], None, {}, "latent"),
        ([("Pooling", {"pooling_mode_attention": True})], None, {}, "pooling_mode_attention"),
        ([MEAN, dense(32, 4, activation_function="own.Tanh")], None, {}, "own.Tanh"),
        ([MEAN, dense(32, 4, module_input_name="token_embeddings")], None, {}, "token_embeddings"),
        ([MEAN, dense(31, 4)], None, {}, r"must hold.*\(4, 32\)"),
        ([MEAN, dense(32, 4)[:2]], None, {}, "model.safetensors is missing"),
        ([MEAN], TRANSFORMER_CONFIG, {"max_seq_length": 20}, "21 tokens.*max_seq_length"),
        ([MEAN], TRANSFORMER_CONFIG, {"config_args": {"is_causal": False}}, "is_causal"),
        ([MEAN], TRANSFORMER_CONFIG, {"transformer_task": "fill-mask"}, "fill-mask"),
        ([MEAN], "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "own.Model"),
        ([MEAN], "modules.json", None, "modules.json"),
    ],
    ids=range(14),
)
def test_what_cannot_be_followed_stops_only_embed(folder, model, modules, file, settings, words):
    add_modules(folder, *modules)
    if settings is None:
        (folder / file).write_text("[")
    elif file is not None:
        edit_json(folder / file, **settings)
    own = archzoo.load(folder, "cpu")
    with pytest.raises(ArchzooError, match=words):
        own.embed(PROMPTS)
    close(own.embed(PROMPTS, "last"), model.embed(PROMPTS))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:no plugin knows")
@pytest.mark.parametrize("as_chat", [False, True])
def test_a_folder_that_the_library_saved(folder, tmp_path, as_chat):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    settings = folder / "tokenizer_config.json"
    edit_json(settings, drop=[] if as_chat else ["chat_template"], pad_token="</s>")
    edit_json(settings, tokenizer_class="PreTrainedTokenizerFast")
    torch.manual_seed(0)
    norm = modules.LayerNorm(16)
    torch.nn.init.normal_(norm.norm.bias)
    stack = [
        modules.Transformer(str(folder), do_lower_case=True),
        modules.Pooling(32, ("weightedmean", "cls", "mean"), include_prompt=False),
        modules.Dense(96, 16, use_residual=True),
        modules.Dropout(),
        norm,
        modules.Dense(16, 16, False, torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    options = {"prompts": {"query": "q: "}, "truncate_dim": 9, "device": "cpu"}
    library.SentenceTransformer(modules=stack, **options).save(
        str(tmp_path / "saved"), create_model_card=False
    )
    theirs = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert ("message" in theirs[0].modality_config) == as_chat
    ours = archzoo.load(tmp_path / "saved", "cpu")
    for name in None, "query":
        expected = theirs.encode(TEXTS, prompt_name=name, normalize_embeddings=True)
        close(ours.embed(TEXTS, prompt_name=name), torch.from_numpy(expected))
