"""Reward models and classifiers, against transformers' `...ForSequenceClassification` classes."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import archzoo
from archzoo.checkpoint.source import Source
from archzoo.convert import convert
from tiny_models import close, edit_json
from zoo import kit
from zoo.test_native import PUBLISHED, build

PAD = 7
PROMPTS = [kit.ids(33), [9], [*kit.ids(17, 1), PAD, PAD], [PAD, 4, PAD, 5], [PAD] * 3]
FAMILIES = [
    name
    for name in PUBLISHED
    if name in transformers.CONFIG_MAPPING
    and transformers.CONFIG_MAPPING[name] in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
]


def classifier(causal, labels):
    causal.config.num_labels = labels
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_config(causal.config, attn_implementation="eager", dtype=torch.float32)
    model.base_model.load_state_dict(causal.base_model.state_dict())
    head = model.score if hasattr(model, "score") else model.classifier
    torch.nn.init.normal_(head.weight, std=0.2, generator=torch.Generator().manual_seed(0))
    return model.eval().requires_grad_(False)


def expected(reference, prompts=PROMPTS):
    return torch.cat([reference(torch.tensor([ids]), use_cache=False).logits for ids in prompts])


def saved(folder, name="llama", labels=1, **config):
    reference = classifier(build(name, **{"pad_token_id": PAD} | config), labels)
    reference.save_pretrained(folder)
    return reference


@pytest.mark.sample("llama", "gpt2", "qwen3_next", "ctrl")
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "modernbert-decoder"])
def test_every_family_that_transformers_can_classify_with(tmp_path, name):
    reference = saved(tmp_path, name, labels=1 + len(name) % 3)
    with kit.load(tmp_path, max_batch_tokens=12) as model:
        for _ in range(2):  # then from the prefix cache
            close(model.classify(PROMPTS), expected(reference))


def test_a_classifier_of_several_layers_is_refused(tmp_path):
    build("modernbert-decoder").save_pretrained(tmp_path / "base")
    reference = saved(tmp_path / "whole", "modernbert-decoder")
    settings = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_proj"])
    get_peft_model(reference, settings).save_pretrained(tmp_path / "adapter")
    for folder, adapter in ("whole", None), ("base", tmp_path / "adapter"):
        with pytest.raises(archzoo.Unsupported, match="has several layers"):
            kit.load(tmp_path / folder, adapter=adapter)


def test_without_a_pad_token_and_from_input_embeddings(tmp_path):
    reference = saved(tmp_path, labels=2, pad_token_id=None)
    with kit.load(tmp_path) as model:
        close(model.classify(PROMPTS), expected(reference))
        vectors = model.get_weight("model.embed_tokens.weight")[PROMPTS[2]]
        close(model.classify([vectors]), expected(reference, PROMPTS[2:3]))
        assert model.classify([]).shape == (0, 2)
        with pytest.raises(archzoo.Unsupported, match="needs the model's head"):
            model.generate(PROMPTS)


def test_updates_and_convert_keep_the_classifier(tmp_path):
    reference = saved(tmp_path / "saved")
    convert(Source(tmp_path / "saved"), tmp_path / "converted", None, "auto", 1 << 30)
    with kit.load(tmp_path / "converted") as model:
        close(model.classify(PROMPTS), expected(reference))
        for weight in reference.parameters():
            weight.mul_(0.9)
        model.update_weights(reference.state_dict())
        close(model.classify(PROMPTS), expected(reference))


@pytest.mark.parametrize("name, module", [("llama", "q_proj"), ("ctrl", "Wq")])
def test_a_reward_model_that_is_an_adapter_on_a_language_model(tmp_path, name, module):
    causal = build(name, pad_token_id=PAD)
    causal.save_pretrained(tmp_path / "base")
    settings = LoraConfig(
        task_type="SEQ_CLS", r=4, target_modules=[module], init_lora_weights=False
    )
    reference = get_peft_model(classifier(causal, 1), settings).eval().requires_grad_(False)
    reference.save_pretrained(tmp_path / "adapter")
    with kit.load(tmp_path / "base", adapter=tmp_path / "adapter") as model:
        close(model.classify(PROMPTS), expected(reference))
        model.set_adapter(None)
        with pytest.raises(archzoo.Unsupported, match="classify needs a "):
            model.classify(PROMPTS)
    refused = pytest.raises(archzoo.Unsupported, match="brings a classifier; pass it to load")
    with kit.load(tmp_path / "base") as model, refused:
        model.set_adapter(tmp_path / "adapter")


@pytest.mark.parametrize(
    "edit, message",
    [
        ({"num_labels": 3}, r"score.weight is \[1, 64\] but should be \[3, 64\]"),
        ({"num_labels": "one"}, "num_labels or id2label gives 'one' labels"),
        ({"architectures": ["LlamaForCausalLM"]}, "nothing uses: score.weight"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, edit, message):
    saved(tmp_path)
    edit_json(tmp_path / "config.json", **edit)
    with pytest.raises(archzoo.BadCheckpoint, match=message):
        kit.load(tmp_path)


def classify_on_ranks(folder, options):
    with kit.load(folder, **options) as model:
        return model.classify(PROMPTS)


@pytest.mark.slow
def test_on_ranks(tmp_path, local_ranks):
    reference, options = saved(tmp_path, labels=3), {"tensor_parallel": 2, "pipeline_parallel": 2}
    for found in local_ranks.run(classify_on_ranks, tmp_path, options, count=4):
        close(found, expected(reference))
