"""lm-evaluation-harness on small local tasks, through us and through its own `hf` model."""

import json
import random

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
    ]:
        with pytest.raises(archzoo.ArchzooError, match=message):
            lm.generate_until([Instance("generate_until", {}, ("a", options), 0)])
    with pytest.raises(archzoo.ArchzooError, match="continuation of 70 tokens"):
        lm.loglikelihood([Instance("loglikelihood", {}, ("a", "b" * 70), 0)])
