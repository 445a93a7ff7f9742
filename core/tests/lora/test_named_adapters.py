"""An adapter for each request, against PEFT."""

import os

import pytest
import torch

import archzoo
import tiny_models
from archzoo import BadRequest, Sampling, Unsupported
from archzoo.api import lora
from archzoo.testing import module_of
from engine_watch import steps_of, under_way
from peft_adapters import train
from tiny_models import assert_greedy, assert_logits_match, close, logits_of, tokens
from zoo import kit
from zoo.test_activations import saved

GREEDY = {"max_new_tokens": 6, "ignore_eos": True, "logprobs": True}
PROMPT = kit.ids(35)
TARGETS = {
    "llama": "all-linear",
    "qwen2_moe": ["q_proj", "k_proj", "shared_expert_gate"],
    "qwen3_next": r".*(_attn\.(\w+_proj|in_proj_\w+))",
}


def adapters_of(folder, base, targets="all-linear"):
    """With other ranks and targets."""
    return {
        None: base,
        "a": train(folder / "a", base, target_modules=targets),
        "b": train(folder / "b", base, target_modules=["v_proj", "o_proj"], r=20, use_rslora=True),
    }


def assert_share_a_batch(model, references):
    """All have one prompt, so the prefix cache must tell them apart."""
    for order in list(references), list(references)[::-1]:
        sampling = [Sampling(**GREEDY, adapter=name) for name in order]
        with steps_of(model) as rows:
            completions = model.generate([PROMPT] * len(order), sampling=sampling)
        assert len(order) in rows
        for name, completion in zip(order, completions, strict=True):
            assert_greedy(completion, references[name])
    assert len({tuple(completion.logprobs) for completion in completions}) == len(order)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, reference):
    return (folder := tmp_path_factory.mktemp("adapters")), adapters_of(folder, reference)


@pytest.mark.sample("qwen3_next")
@pytest.mark.parametrize("name", TARGETS)
def test_adapters_and_the_base_share_a_batch(tmp_path, name):
    references = adapters_of(tmp_path, saved(tmp_path / "base", name), TARGETS[name])
    with kit.load(tmp_path / "base", max_batch_tokens=24) as model:
        [before] = model.logits([PROMPT])
        model.add_adapter("a", tmp_path / "a")
        model.add_adapter("b", references["b"])
        assert_share_a_batch(model, references)
        assert model.stats().cached_prompt_tokens
        model.remove_adapter("a")
        close(model.logits([PROMPT], adapter="b")[0], logits_of(references["b"], PROMPT))
        model.remove_adapter("b")
        close(model.logits([PROMPT])[0], before)


def test_every_call_that_reads_takes_an_adapter(load, trained):
    model, (folder, references) = load(), trained
    model.add_adapter("a", folder / "a")
    theirs = references["a"](torch.tensor([PROMPT]), output_hidden_states=True)
    expected = theirs.logits[0, :-1].log_softmax(-1)[range(34), PROMPT[1:]]
    close(model.score([PROMPT], adapter="a")[0].logprobs, expected)
    close(model.hidden_states([PROMPT], 1, adapter="a")[0], theirs.hidden_states[1])
    close(model.embed([PROMPT], normalize=False, adapter="a"), theirs.hidden_states[2][:, -1])
    parts = [model.activations([PROMPT], p, 0, adapter="a")[0] for p in ("attention", "mlp")]
    close(sum(parts), theirs.hidden_states[1] - theirs.hidden_states[0])


@pytest.mark.parametrize("change", ["replace", "remove", "set"])
def test_a_request_keeps_the_adapter_that_it_started_with(load, trained, change):
    model, (folder, references) = load(), trained
    name = None if change == "set" else "own"
    put = model.set_adapter if change == "set" else lambda x: model.add_adapter(name, x)
    put(folder / "a")
    sampling = [Sampling(**GREEDY | {"max_new_tokens": n}, adapter=name) for n in (1, 20)]
    finished = model.as_completed([[5], PROMPT], sampling=sampling)
    next(finished)
    if change == "remove":
        model.remove_adapter(name)
        model.add_adapter("other", folder / "b")
    else:
        put(folder / "b"), put(references["b"] if name else folder / "b")
        assert_greedy(model.generate([PROMPT], **GREEDY, adapter=name)[0], references["b"])
    assert_greedy(next(finished)[1], references["a"])
    assert not list(finished)


def test_a_trainer_s_steps_are_written_in_place(load, reference, tmp_path):
    model, live, places = load(), train(tmp_path, reference), []
    for _ in range(5):
        for name, weight in live.named_parameters():
            weight += 0.02 * ("lora_" in name)
        model.add_adapter("policy", live)
        assert_greedy(model.generate([PROMPT], **GREEDY, adapter="policy")[0], live)
        places.append(module_of(model).blocks[0].mlp.down.lora.up)
    assert places[-1] is places[-2] is places[-3] and places[-1].shape[1] <= 3 * 16


def test_each_adapter_has_its_own_chat_template(load, tmp_path, reference):
    model, adapted = load(), train(tmp_path, reference)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    model.add_adapter("own", tmp_path)
    talk = [{"role": "user", "content": "hi"}]
    sampling = [Sampling(**GREEDY, adapter=name) for name in ("own", None)]
    own, plain = model.chat([talk, talk], sampling=sampling)
    assert model.tokenizer.decode(own.prompt_token_ids) == "hi!"
    assert model.tokenizer.decode(plain.prompt_token_ids) == "<s>user: hi<end>assistant:"
    assert_greedy(own, adapted)
    assert model.chat(talk, choices=["yes"], adapter="own")[0].text == "yes"
    with pytest.raises(BadRequest, match="prompt 1 is empty"):
        model.generate([[5], []], sampling=sampling)


@pytest.mark.parametrize(
    "options, what",
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["model.norm"]}, "model.norm.weight"),
        ({"target_modules": ["lm_head"]}, "lm_head.weight"),
    ],
)
def test_what_cannot_differ_by_row_is_refused(load, trained, reference, tmp_path, options, what):
    model, (folder, references) = load(), trained
    model.add_adapter("a", folder / "a")
    with pytest.raises(Unsupported, match=f"{what}.*use set_adapter"):
        model.add_adapter("a", train(tmp_path, reference, **options))
    assert_greedy(model.generate([PROMPT], **GREEDY, adapter="a")[0], references["a"])


def test_wrong_names_and_mixing_are_refused(load, trained, reference, monkeypatch):
    model, (folder, _) = load(), trained
    model.set_adapter(folder / "a")
    with pytest.raises(BadRequest, match="cannot be mixed with set_adapter"):
        model.add_adapter("a", folder / "a")
    model.set_adapter(None)
    model.add_adapter("a", folder / "a")
    monkeypatch.setattr(lora, "MAX_ADAPTERS", 1)
    for call, message in [
        (lambda: model.generate("x", adapter="b"), "no adapter is named 'b'; add_adapter added: a"),
        (lambda: model.score("xy", adapter=3), "no adapter is named 3"),
        (lambda: model.remove_adapter("b"), "no adapter is named 'b'"),
        (lambda: model.add_adapter("", folder / "a"), "an adapter's name is a text"),
        (
            lambda: model.add_adapter("b", reference),
            "a folder, a hub id or a PEFT model, not Llama",
        ),
        (lambda: model.add_adapter("b", folder / "b"), "at most 1 adapters"),
        (lambda: model.set_adapter(folder / "b"), "cannot be mixed with add_adapter"),
    ]:
        with pytest.raises(BadRequest, match=message):
            call()
    assert_logits_match(model, reference)


def test_under_a_draft_and_with_updated_or_released_weights(checkpoint, trained):
    folder, references = trained
    with archzoo.load(checkpoint, "cpu", cache_tokens=512, draft=checkpoint) as model:
        for name in "ab":
            model.add_adapter(name, folder / name)
        model.release_weights()
        model.update_weights(references[None].state_dict())
        for name, reference in references.items():
            assert_greedy(model.generate([PROMPT], **GREEDY, adapter=name)[0], reference)


def test_deterministic_results_do_not_depend_on_the_others_adapters(checkpoint, trained):
    with archzoo.load(checkpoint, "cpu", cache_tokens=512, deterministic=True) as model:
        for name in "ab":
            model.add_adapter(name, trained[0] / name)
        alone = model.generate([PROMPT], **GREEDY, adapter="a")
        model.release_cache()
        with under_way(model, [tokens(9)], max_new_tokens=30, adapter="b"):
            assert model.generate([PROMPT], **GREEDY, adapter="a") == alone


def on_ranks(checkpoint, folder, options):
    references = adapters_of(folder / str(os.getpid()), tiny_models.build())
    with archzoo.load(checkpoint, "cpu", cache_tokens=512, **options) as model:
        for name in "ab":
            model.add_adapter(name, references[name])
        sampling = [Sampling(**GREEDY, adapter=name) for name in references]
        completions = model.generate([PROMPT] * 3, sampling=sampling)
    for completion, reference in zip(completions, references.values(), strict=True):
        assert_greedy(completion, reference)
    return True


@pytest.mark.slow
def test_on_ranks(checkpoint, tmp_path, local_ranks):
    options = {"tensor_parallel": 2, "pipeline_parallel": 2}
    assert all(local_ranks.run(on_ranks, checkpoint, tmp_path, options, count=4))
