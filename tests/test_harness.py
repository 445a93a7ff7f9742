"""lm-evaluation-harness on small local tasks, through us and through its own `hf` model."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest

import archzoo
import tiny_models

lm_eval = pytest.importorskip("lm_eval", reason="needs the harness extra")
WORDS = ["hello", "well", "otter", "wall", "hell", "tide", "été", "日本"]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "num_fewshot": 2,
        "fewshot_split": "test",
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "long"},
    "until": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e", "ll"], "max_gen_toks": 30, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model that says only ASCII, with room for fewer tokens than some requests have."""
    folder, tokenizer = tmp_path_factory.mktemp("llama"), tiny_models.byte_level()
    tiny_models.save(folder, tokenizer, max_position_embeddings=64)
    with tiny_models.editing_weights(folder) as tensors:
        tensors["lm_head.weight"] /= 20
        tensors["lm_head.weight"][tokenizer.encode(" ".join(WORDS[:6])).ids[1:]] *= 100
    draw = random.Random(0)
    rows = [
        {
            "text": " ".join(draw.choices(WORDS, k=size)),
            "long": " ".join(draw.choices(WORDS, k=8 * size)),
            "choices": draw.sample(WORDS, 3),
            "label": size % 3,
        }
        for size in (1, 2, 3, 9, 1, 2)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "tasks").mkdir()
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    for name, task in TASKS.items():
        config = {"task": name, "doc_to_text": "text", **common, **task}
        (folder / "tasks" / f"{name}.yaml").write_text(json.dumps(config))
    return folder


def answers(name, folder, **options):
    from lm_eval.tasks import TaskManager

    results = lm_eval.simple_evaluate(
        model=name,
        model_args=f"pretrained={folder},dtype=float32",
        device="cpu",
        batch_size=1,
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=str(folder / "tasks"), include_defaults=False),
        bootstrap_iters=0,
        **options,
    )
    samples = results["samples"]
    return {task: [r for row in samples[task] for r in row["filtered_resps"]] for task in TASKS}


@pytest.mark.parametrize("chat", [False, True])
def test_the_harness_gets_the_answers_of_its_own_model(saved, chat, monkeypatch):
    import archzoo.harness  # noqa: F401

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    ours, theirs = (answers(name, saved, apply_chat_template=chat) for name in ("archzoo", "hf"))
    assert ours["until"] == theirs["until"] and len(set(ours["until"])) > 1
    assert ours["rolling"] == pytest.approx(theirs["rolling"], rel=1e-6)
    assert len(ours["choice"]) == 18
    for (logprob, greedy), expected in zip(ours["choice"], theirs["choice"], strict=True):
        assert (logprob, greedy) == (pytest.approx(expected[0], abs=1e-3), expected[1])


def test_what_cannot_be_honoured_is_refused(saved):
    from lm_eval.api.instance import Instance

    from archzoo.harness import ArchzooLM

    lm = ArchzooLM(archzoo.load(saved, "cpu"), max_gen_toks=5)
    for options, message in [
        ({"num_beams": 2}, "beams"),
        ({"max_gen_toks": 64}, "max_length is 64"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"stop_strings": ["a"]}, "stop_strings"),
    ]:
        with pytest.raises(archzoo.ArchzooError, match=message):
            lm.generate_until([Instance("generate_until", {}, ("a", options), 0)])
    with pytest.raises(archzoo.ArchzooError, match="continuation of 70 tokens"):
        lm.loglikelihood([Instance("loglikelihood", {}, ("a", "b" * 70), 0)])


THINKS = (
    "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}"
    "{% endfor %}{{ extra }}{% if enable_thinking is false %}<think></think>{% endif %}"
)
CONTEXTS = ["hello well", "<s>otter tide", "wall " * 20]


def assert_same(folder, task=None, **options):
    """On every kind of request. It gives the generated texts."""
    from lm_eval.models.huggingface import HFLM

    from archzoo.harness import ArchzooLM

    def requests(*each):
        return [SimpleNamespace(args=args, task_name="t") for args in each]

    def results(kind):
        lm = kind(str(folder), device="cpu", dtype="float32", **options)
        talk = [{"role": "system", "content": "brief"}, {"role": "user", "content": "hi"}]
        asked = {"until": ["~~", "<end>"], "max_gen_toks": 20, "do_sample": False} | (task or {})
        texts = lm.generate_until(requests(*((context, asked) for context in CONTEXTS)))
        scores = lm.loglikelihood_rolling(requests(*zip(CONTEXTS, strict=True)))
        if not options.get("enable_thinking"):
            pairs = requests(*((context, " hell") for context in [*CONTEXTS, ""]))
            scores += [score for score, _ in lm.loglikelihood(pairs)]
        return texts, lm.apply_chat_template(talk), scores

    (*ours, our_scores), (*theirs, their_scores) = map(results, (ArchzooLM, HFLM))
    assert ours == theirs
    assert our_scores == pytest.approx(their_scores, rel=1e-5)
    return ours[0]


@pytest.fixture
def own(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.fixture(scope="module")
def plain(saved):
    return assert_same(saved)


def token(text):
    return tiny_models.byte_level().token_to_id(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"repetition_penalty": 1.3, "do_sample": True, "temperature": 0.7, "typical_p": 0.5},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.1},
        {"max_new_tokens": 7},
        {"eos_token_id": [token(letter) for letter in "etao"], "min_new_tokens": 4},
        {"suppress_tokens": [token("e")], "bad_words_ids": [[token("t")]]},
        {"sequence_bias": [[[token("z")], 50.0]], "forced_eos_token_id": token("y")},
    ],
    ids=lambda config: next(iter(config)),
)
def test_the_checkpoints_generation_config_counts(own, plain, config):
    tiny_models.edit_json(own / "generation_config.json", **config)
    assert assert_same(own) != plain
    assert_same(own, {"repetition_penalty": 1.05, "until": ["l"]})


@pytest.mark.slow
@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_bos_token": True},
        {"add_bos_token": False},
        {"prefix_token_id": 9, "max_length": 40},
    ],
    ids=str,
)
def test_bos_and_the_prefix_token(own, adds_bos, options):
    if not adds_bos:
        tiny_models.edit_json(own / "tokenizer.json", post_processor=None)
    assert_same(own, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the chat template takes no system message")
@pytest.mark.parametrize(
    "options",
    [
        {"enable_thinking": False, "chat_template_args": {"extra": "x"}, "think_end_token": "e"},
        {"enable_thinking": True, "think_end_token": str(token("e"))},
    ],
    ids=["string", "id"],
)
def test_thinking_and_a_template_without_a_system_role(own, plain, options):
    tiny_models.edit_json(own / "tokenizer_config.json", chat_template=THINKS)
    assert assert_same(own, **options) != plain


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("add_bos_token", [None, True])
def test_truncation_to_the_tokenizers_length(own, plain, side, add_bos_token):
    tiny_models.edit_json(own / "tokenizer_config.json", model_max_length=4, truncation_side=side)
    assert assert_same(own, truncation=True, add_bos_token=add_bos_token) != plain


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the chat template takes no system message")
def test_a_template_that_passes_over_a_system_message(own):
    text = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}"
    tiny_models.edit_json(own / "tokenizer_config.json", chat_template=text)
    assert_same(own)


@pytest.mark.slow
@pytest.mark.parametrize("max_length", [None, 100])
def test_rope_scaling_leaves_the_windows_as_they_are(own, max_length):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    tiny_models.edit_json(own / "config.json", rope_parameters=yarn | {"rope_theta": 1e4})
    assert_same(own, max_length=max_length)


@pytest.mark.slow
def test_another_tokenizer(saved, plain, tmp_path):
    from transformers import PreTrainedTokenizerFast

    tiny_models.save_tokenizer(tmp_path, tiny_models.sentencepiece())
    for tokenizer in str(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path):
        assert assert_same(saved, {"until": ["d"]}, tokenizer=tokenizer) != plain


@pytest.mark.slow
def test_peft(tmp_path):
    peft = pytest.importorskip("peft")
    tokenizer, base = tiny_models.byte_level(), tmp_path / "base"
    model = tiny_models.save(base, tokenizer, vocab_size=tokenizer.get_vocab_size())
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    assert assert_same(base, peft=str(tmp_path / "adapter")) != assert_same(base)


def test_sampling_takes_its_defaults_from_the_checkpoint_then_from_transformers():
    from archzoo.harness.generation import sampling_for

    def sampled(**config):
        found = sampling_for({"do_sample": True, "temperature": 0.8}, config, 3, 9, 1, [], "cpu")
        return found.temperature, found.top_k, found.top_p

    assert sampled() == (0.8, 50, 1)
    assert sampled(temperature=0.6, top_k=20, top_p=0.9) == (0.8, 20, 0.9)
    with pytest.raises(archzoo.Unsupported, match=r"generation config sets typical_p=0\.5"):
        sampled(typical_p=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"delta": "a"},
        {"parallelize": True},
        {"load_in_4bit": True},
        {"enable_thinking": True},
        {"x": 1},
    ],
    ids=str,
)
def test_options_that_cannot_be_honoured_are_refused_before_loading(options):
    from archzoo.harness import ArchzooLM

    with pytest.raises(archzoo.ArchzooError, match=f"^{next(iter(options))}"):
        ArchzooLM("./absent", **options)
