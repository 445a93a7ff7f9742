"""json_schema, regex, choices and grammar."""

import json
import re
from functools import partial
from typing import Literal

import pydantic
import pytest
import torch
from llguidance import LLExecutor, LLParserLimits

import archzoo
import draft_models
import tiny_models
from archzoo import BadRequest, Sampling, Unsupported
from archzoo.engine import grammar_trial
from engine_watch import under_way
from grammar_cases import PATTERN, SCHEMA, assert_best_allowed, assert_follows, samplings
from tiny_models import END_OF_TURN, EOS, assert_greedy, tokens


def test_each_kind_holds_in_one_batch_with_n_beside_a_free_request(load, reference):
    model, options = load(cache_tokens=4096), samplings(temperature=1.0, seed=0, n=3)
    prompts = [tokens(4, seed) for seed in range(5)]
    *held, free = model.generate(prompts, sampling=[*options, Sampling(max_new_tokens=20)])
    for index, completion in enumerate(held):
        assert_follows(completion, options[index // 3])
    assert len({completion.text for completion in held[:6]}) == 6
    assert_greedy(free, reference)


def test_each_token_is_the_best_allowed_under_preemption(load, reference):
    model = load(cache_tokens=64, max_batch_tokens=12)
    completions = model.generate([tokens(14, seed) for seed in range(5)], 40, regex=PATTERN)
    assert model.stats().preemptions
    for completion in completions:
        assert_best_allowed(completion, model.tokenizer, reference)


@pytest.mark.parametrize("threads", [False, True], ids=["in turn", "on threads"])
def test_a_draft_changes_nothing(checkpoint, reference, model, tmp_path, threads):
    draft_models.save_near(tmp_path, reference, tiny_models.byte_level())
    # This grammar cannot roll back, so its matcher must start again after a wrong guess.
    rigid = Sampling(grammar='start: word "!"\nword[max_tokens=12]: /[^!]+/')
    options = [*samplings(), *samplings(temperature=1.0, seed=1), rigid]
    options.append(Sampling(regex="[^!]{0,20}", min_new_tokens=9, logit_bias={EOS: 50}))
    prompts = [tokens(5, seed) for seed in range(len(options))]
    with archzoo.load(checkpoint, "cpu", draft=tmp_path, cache_tokens=4096) as drafting:
        if threads:
            drafting._builder.grammars._vocabulary(drafting._text)._executor = LLExecutor(2)
        completions = drafting.generate(prompts, sampling=options)
    assert completions == model.generate(prompts, sampling=options)
    assert 0 < draft_models.acceptance(completions) < 1


def test_a_pydantic_class_and_json_text_are_schemas(model):
    class Pet(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat", "dog"]

    class Home(pydantic.BaseModel, extra="forbid"):
        pet: Pet

    for schema in Home, json.dumps(Home.model_json_schema()):
        [completion] = model.chat([{"role": "user", "content": "a"}], json_schema=schema)
        Home.model_validate_json(completion.content)


def test_text_that_spells_a_special_token_is_text(model):
    for options in {"choices": ["日<end>"]}, {"regex": "日<end>"}, {"grammar": 'start: "日<end>"'}:
        assert "".join(model.stream("a", **options)) == "日<end>"


def test_whitespace_is_bounded(model):
    blanks = model.tokenizer.encode(" \n\t\r", add_special_tokens=False)
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    for favoured in blanks, blanks[1:]:
        [completion] = model.generate(
            "a", json_schema=schema, logit_bias=dict.fromkeys(favoured, 50)
        )
        assert json.loads(completion.text) == [1, 1]
    assert max(map(len, re.findall(r"\s+", completion.text))) == 17


def test_the_end_waits_for_the_grammar_and_for_min_new_tokens(load):
    model = load()

    def said(end=EOS, **options):
        [completion] = model.generate("a", logit_bias={end: 50}, **options)
        return len(completion.text), completion.stop_reason

    assert said(regex="[0-9]{2,}") == (2, EOS)
    assert said(regex="[0-9]{2,}", min_new_tokens=5) == (5, EOS)
    assert said(regex="[0-9]{2,3}", min_new_tokens=5) == (3, EOS)
    assert said(END_OF_TURN, regex="[0-9]{2,}", stop_token_ids=[END_OF_TURN]) == (2, END_OF_TURN)
    assert said(regex="[0-9]{2,}", ignore_eos=True, max_new_tokens=6) == (2, None)
    assert said(regex="[0-9]{70}") == (70, EOS)


def test_a_logits_processor_cannot_lift_a_grammar(model):
    flat = lambda _, logits: torch.zeros_like(logits)  # noqa: E731
    [completion] = model.generate("a", choices=["yes"], logits_processor=flat)
    assert completion.text == "yes"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema: .*uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
        ({"json_schema": {"const": {1, 2}}}, "not JSON serializable"),
        ({"json_schema": [1]}, "a dict, or a pydantic class"),
        ({"regex": "(a"}, "regex: .*unclosed group"),
        ({"regex": "\ud800"}, "regex"),
        ({"regex": r"[^\s\S]"}, "no token can continue"),
        ({"choices": []}, "choices"),
        ({"choices": "ab"}, "choices"),
        ({"grammar": 'start: "a" b'}, 'grammar: at 1.*unknown name: "b"'),
        ({"regex": "a", "choices": ["a"]}, "only one of regex and choices"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_reason(model, options, message):
    with pytest.raises(BadRequest, match=message):
        model.generate("a", **options)


def chain(length, first='"a"'):
    """The grammar that takes the most stack for its size."""
    rules = "".join(f"r{i}:{'[' * 25}r{i + 1}{']' * 25}\n" for i in range(length))
    return {"grammar": f'start: {first} r0\n{rules}r{length}: "b"'}


def references(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"json_schema": {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": "a"}}}}


@pytest.mark.slow
def test_a_grammar_that_would_overflow_the_stack_is_refused(model):
    for options in chain(1000), chain(1000, "<end>"), references(7000):
        with pytest.raises(BadRequest, match="nest too deep"):
            model.generate("a", **options)
    assert model.generate("a", **references(300))[0].text.strip() == '"a"'
    untried = chain(grammar_trial.SAFE_LENGTH // 66)
    assert model.generate("a", 1, **untried)[0].text == "a"


def test_a_grammar_that_takes_too_long_to_compile_is_refused(model, monkeypatch):
    monkeypatch.setattr(grammar_trial, "TRIAL_SECONDS", 0.3)
    with pytest.raises(BadRequest, match=r"regex: compiling it takes more than 0\.3 seconds"):
        model.generate("a", regex="a?" * 100_000)


def test_a_grammar_that_fails_midway_ends_its_own_call_alone(load, reference):
    model = load()
    many = " | ".join(f'"b" rule{i}' for i in range(2500))
    rules = "\n".join(f'rule{i}: "c" | "c" rule{i} "{i}"' for i in range(2500))
    with under_way(model, [tokens(5)], max_new_tokens=30, json_schema=SCHEMA) as ([other], step):
        with pytest.raises(BadRequest, match=r"cannot follow the grammar: .*items"):
            model.generate("a", grammar=f'start: "0" "1" "2" many\nmany: {many}\n{rules}')
        while not other.done:
            step()
    [alone] = model.generate([tokens(5)], 30, json_schema=SCHEMA)
    assert other.error is None and other.tokens[5:].tolist() == alone.token_ids


@pytest.mark.parametrize("threads", [1, 3])
def test_sequences_do_not_use_up_each_others_lexer_states(load, model, monkeypatch, threads):
    """Each of these needs about 60 states, nearly all of them new."""
    options = {"regex": "[ab]*a[ab]{14}", "temperature": 50.0, "seed": 0, "min_new_tokens": 30}
    prompts = [tokens(3, seed) for seed in range(12)]
    expected = model.generate(prompts, 30, **options)
    assert len({completion.text for completion in expected}) == 12
    monkeypatch.setattr("llguidance.LLParserLimits", partial(LLParserLimits, max_lexer_states=150))
    limited = load()
    vocabulary = limited._builder.grammars._vocabulary(limited._text)
    vocabulary.threads, vocabulary._executor = threads, LLExecutor(threads)
    for _ in range(2):  # the second call gets the grammar that the first has left
        assert limited.generate(prompts, 30, **options) == expected


def test_sentencepiece_and_a_tokenizer_wider_than_the_head(tmp_path):
    tokenizer = tiny_models.sentencepiece()
    tokenizer.add_tokens([f"extra{i}" for i in range(64)])
    tiny_models.save(tmp_path, tokenizer)
    options = samplings(temperature=1.0, seed=0)
    with archzoo.load(tmp_path, "cpu", cache_tokens=2048) as model:
        for pair in zip(model.generate(["a"] * 4, sampling=options), options, strict=True):
            assert_follows(*pair)


def test_it_needs_a_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    with archzoo.load(folder, "cpu") as model, pytest.raises(Unsupported, match="a tokenizer"):
        model.generate([[5]], regex="a")
