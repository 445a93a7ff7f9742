"""What may be passed as prompts, and how long they may be."""

import numpy as np
import pytest
import torch

import archzoo
import tiny_models
from archzoo import ArchzooError
from tiny_models import VOCAB, assert_logits_match, edit_json, tokens


def test_every_form_of_a_prompt_gives_the_same(model):
    [expected] = model.generate("hello", 4)
    ids = expected.prompt_token_ids
    for prompts in (
        ["hello"],
        iter(["hello"]),
        np.array(["hello"]),
        (tuple(ids),),
        torch.tensor([ids]),
        [torch.tensor(ids)],
        [np.array(ids, np.uint16)],
        [list(np.array(ids))],
    ):
        assert model.generate(prompts, 4) == [expected]
    assert model.generate([ids, "hello"], 4) == [expected] * 2
    assert "".join(model.stream(torch.tensor(ids), 4)) == expected.text


def test_nothing_to_do(model):
    assert model.generate([]) == model.logits([]) == model.chat([]) == []
    [completion] = model.generate("hello", 0, logprobs=True)
    assert (completion.text, completion.token_ids, completion.logprobs) == ("", [], [])
    assert list(model.stream("hello", 0)) == []


@pytest.mark.parametrize("method", ["generate", "logits"])
@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (None, "prompts must be a list"),
        (b"hello", "prompts must be a list"),
        ({"input_ids": [[3]]}, "prompts must be a list"),
        ([3, 4], r"one prompt of token ids is \[\["),
        (["a", None], "prompt 1"),
        (["a", []], "prompt 1 is empty"),
        (["a", ""], "prompt 1 is empty"),
        ([[3], [3, VOCAB]], f"prompt 1 has the token id {VOCAB}; .* to {VOCAB - 1}"),
        ([[-1]], "token id -1"),
        ([[2**32 + 3]], f"token id {2**32 + 3}"),
        ([[3.0]], "token id 3.0"),
        ([[3, True]], "token id True"),
        ([["a", "b"]], "token id 'a'"),
        ([[[3]]], r"token id \[3\]"),
        ([[torch.tensor([3, 4])]], "token id tensor"),
        ([[3] * 257], "257 tokens, but max_length is 256"),
        (["\ud800"], "not valid Unicode"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_prompt_is_refused(model, method, prompts, message):
    with pytest.raises(ArchzooError, match=message):
        getattr(model, method)(prompts, add_special_tokens=False)


@pytest.mark.parametrize(
    "conversations",
    ["hello", ["hello"], [[]], [{"role": "user"}], [{"role": "user", "content": None}], None],
    ids=str,
)
def test_a_bad_conversation_is_refused(model, conversations):
    with pytest.raises(ArchzooError, match="conversation"):
        model.chat(conversations)


def test_bad_template_options_are_refused(model):
    with pytest.raises(ArchzooError, match="template_options"):
        model.chat([{"role": "user", "content": "a"}], template_options="brief")
    with pytest.raises(ArchzooError, match="template_options"):
        model.stream("a", template_options={"speaker": "otter"})


def test_a_stream_is_refused_when_it_is_made_not_when_it_is_read(model):
    with pytest.raises(ArchzooError, match="n=2"):
        model.stream("a", n=2)
    with pytest.raises(ArchzooError, match="token id"):
        model.stream([VOCAB])


def test_generation_ends_at_max_length(checkpoint):
    model = archzoo.load(checkpoint, "cpu", max_length=20)
    completions = model.generate([tokens(17), tokens(20)], 10**12, ignore_eos=True)
    assert [(len(c.token_ids), c.finish_reason) for c in completions] == [
        (3, "length"),
        (0, "length"),
    ]
    assert model.logits([tokens(20)])[0].shape == (20, VOCAB)


def test_a_conversation_finishes_its_turn_unless_it_is_given_a_limit(model):
    talk, script = [{"role": "user", "content": "hi"}], [70] * 99 + [model.tokenizer.eos_token_id]
    [answer] = model.chat(talk, logits_processor=tiny_models.saying(script))
    assert (answer.token_ids, answer.finish_reason) == (script, "stop")
    assert "".join(model.stream(talk, logits_processor=tiny_models.saying(script))) == answer.text
    [endless] = model.chat(talk, logit_bias={70: 50.0})
    assert len(endless.prompt_token_ids + endless.token_ids) == model.max_length
    assert len(model.chat(talk, 9, logit_bias={70: 50.0})[0].token_ids) == 9
    assert len(model.generate("hi", logit_bias={70: 50.0})[0].token_ids) == 64


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"type": "yarn", "factor": 2.5}, 50),
        ({"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 10}, 20),
        ({"type": "dynamic", "factor": 2.0}, 40),
        ({"type": "linear", "factor": 2.0}, 20),
    ],
    ids=["yarn", "yarn without a length", "yarn already counted", "dynamic", "linear"],
)
def test_rope_scaling_added_by_hand_extends_max_length(folder, scaling, expected):
    from transformers import AutoModelForCausalLM

    changes = {"max_position_embeddings": 20, "rope_scaling": scaling, "rope_theta": 100.0}
    edit_json(folder / "config.json", drop=["rope_parameters"], **changes)
    model, reference = archzoo.load(folder, "cpu"), AutoModelForCausalLM.from_pretrained(folder)
    assert model.max_length == expected
    assert_logits_match(model, reference, tokens(expected))
