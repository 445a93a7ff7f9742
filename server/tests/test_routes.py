"""Each route, through the `openai` client."""

import math

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import archzoo
import tiny_models
from archzoo_server.logprobs import Vocabulary
from serving import NAME, TALK, serving
from tiny_models import END_OF_TURN, logits_of, tokens


def test_models(client):
    assert [entry.id for entry in client.models.list()] == [NAME]
    assert client.models.retrieve(NAME).max_model_len == 256
    with pytest.raises(openai.NotFoundError) as refused:
        client.models.retrieve("other")
    assert refused.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("asked", "options"),
    [
        ({"temperature": 0}, {}),
        ({"seed": 1, "n": 3}, {"temperature": 1, "seed": 1, "n": 3}),
        (
            {"temperature": 0, "logit_bias": {"40": 3}, "frequency_penalty": 1, "stop": None},
            {"logit_bias": {40: 3}, "frequency_penalty": 1},
        ),
        (
            {"seed": 2, "top_p": 0.5, "extra_body": {"top_k": 5, "repetition_penalty": 2}},
            {"seed": 2, "top_p": 0.5, "top_k": 5, "repetition_penalty": 2, "temperature": 1},
        ),
        (
            {"temperature": 0, "extra_body": {"chat_template_kwargs": {"speaker": "bot"}}},
            {"template_options": {"speaker": "bot"}},
        ),
    ],
    ids=["greedy", "n", "bias", "extras", "template"],
)
def test_chat_gives_what_python_gives_whole_and_streamed(client, model, asked, options):
    expected = model.chat(TALK, 12, **options)
    asked = {"model": NAME, "messages": TALK, **asked}
    whole = client.chat.completions.create(**asked, max_tokens=12)
    assert [(c.index, c.message.content, c.finish_reason) for c in whole.choices] == [
        (index, c.text, c.finish_reason) for index, c in enumerate(expected)
    ]
    assert whole.usage.prompt_tokens == len(expected[0].prompt_token_ids)
    assert whole.usage.completion_tokens == sum(len(c.token_ids) for c in expected)
    type(whole).model_validate(whole.to_dict())

    asked |= {"max_completion_tokens": 12, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**asked, stream=True)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]


def test_a_stream_ends_with_done(server):
    status, text = server.ask("/v1/completions", {"prompt": "a", "stream": True})
    assert status == 200 and text.endswith("}\n\ndata: [DONE]\n\n") and "usage" not in text


def test_chat_takes_parts_and_the_developer_role_and_stops(client, model):
    messages = [{"role": "system", "content": "be"}, *TALK]
    [expected] = model.chat(messages, 20)
    stop = next(c for c in expected.text[3:] if c.isascii() and c not in expected.text[:3])
    parts = [{"type": "text", "text": "hello"}]
    messages = [{"role": "developer", "content": "be"}, {"role": "user", "content": parts}]
    create = client.chat.completions.create
    [choice] = create(model=NAME, messages=messages, temperature=0, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text.split(stop)[0], "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_chat_logprobs_and_token_ids_are_the_references(client, reference, stream):
    asked = {"model": NAME, "messages": TALK, "max_tokens": 10, "seed": 0, "stream": stream}
    asked |= {"logprobs": True, "top_logprobs": 3, "extra_body": {"return_token_ids": True}}
    answer = client.chat.completions.create(**asked)
    found = [c.choices[0] for c in (answer if stream else [answer]) if c.choices[0].logprobs]
    ids, prompt = [t for c in found for t in c.token_ids], found[-1].prompt_token_ids
    entries = [entry for c in found for entry in c.logprobs.content]
    rows = logits_of(reference, prompt + ids)[len(prompt) - 1 : -1].log_softmax(-1)
    for entry, token, row in zip(entries, ids, rows, strict=True):
        ours = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
        assert ours == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=1e-4)


@pytest.mark.parametrize("kind", [tiny_models.byte_level, tiny_models.sentencepiece])
def test_the_bytes_of_tokens_join_to_the_text(kind):
    from transformers import PreTrainedTokenizerFast

    tokenizer, text = PreTrainedTokenizerFast(tokenizer_object=kind()), "hello wé日 本"
    vocabulary, ids = Vocabulary(tokenizer), tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(vocabulary.bytes, ids)).decode().lstrip() == text
    assert vocabulary.name(ids[-1]) == r"bytes:\xac"
    assert (vocabulary.name(END_OF_TURN), vocabulary.name(10**6)) == ("<end>", "")


@pytest.mark.parametrize("prompt", ["hi", ["hi", "ho"], [5, 6], [[5, 6], [7]]], ids=str)
def test_completions_take_every_form_of_prompt(client, model, prompt):
    expected = dict(model.as_completed(prompt, 16, temperature=1, seed=0, n=2))
    asked = {"model": NAME, "prompt": prompt, "seed": 0, "n": 2}
    whole = client.completions.create(**asked)
    streamed = dict.fromkeys(expected, "")
    for chunk in client.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    texts = {index: completion.text for index, completion in expected.items()}
    assert {choice.index: choice.text for choice in whole.choices} == streamed == texts
    assert whole.usage.prompt_tokens == sum(len(c.prompt_token_ids) for c in expected.values()) / 2


@pytest.mark.parametrize(("new", "top"), [(0, 0), (0, 2), (3, 1)])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(client, reference, new, top, stream):
    prompts = [tokens(9), tokens(1, 1)]
    asked = {"model": NAME, "prompt": prompts, "max_tokens": new, "echo": True, "logprobs": top}
    answer = client.completions.create(
        **asked, stream=stream, extra_body={"return_token_ids": True}
    )
    choices = [choice for chunk in (answer if stream else [answer]) for choice in chunk.choices]
    for index, prompt in enumerate(prompts):
        own = [choice for choice in choices if choice.index == index]
        ids = prompt + [token for choice in own for token in choice.token_ids]
        rows = logits_of(reference, ids)[:-1].log_softmax(-1)
        first, *logprobs = [p for choice in own for p in choice.logprobs.token_logprobs]
        none, *tops = [best for choice in own for best in choice.logprobs.top_logprobs]
        assert first is None and none is None
        expected = [row[token].item() for row, token in zip(rows, ids[1:], strict=True)]
        assert logprobs == pytest.approx(expected, abs=1e-4)
        best = rows.amax(-1).tolist() if top else expected
        assert [max(found.values()) for found in tops] == pytest.approx(best, abs=1e-4)


def test_echo_gives_the_text_and_each_tokens_offset(client, model):
    [x] = model.tokenizer.encode("x", add_special_tokens=False)
    asked = {"model": NAME, "prompt": "hello é!", "max_tokens": 2, "logit_bias": {str(x): 100}}
    [choice] = client.completions.create(**asked, echo=True, logprobs=0).choices
    assert choice.text == "hello é!xx"
    assert choice.logprobs.tokens == ["<s>", "hell", "o", " ", "é", "!", "x", "x"]
    assert choice.logprobs.text_offset == [0, 0, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(client, model, form):
    answer = client.embeddings.create(model=NAME, input=["hello", "a"], dimensions=32, **form)
    found = torch.tensor([entry.embedding for entry in answer.data])
    tiny_models.close(found, model.embed(["hello", "a"]))
    assert answer.usage.prompt_tokens == 3 + 2


def test_metrics_count_requests_and_tokens(server):
    def read():
        families = text_string_to_metric_families(server.ask("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = read()
    server.ask("/v1/completions", {"prompt": [5], "max_tokens": 7, "stream": True, "seed": 0})
    server.ask("/v1/completions", {})
    after = read()
    for key, gain in {
        ("archzoo_generated_tokens_total",): 7,
        ("archzoo_requests_total", "/v1/completions", "200"): 1,
        ("archzoo_requests_total", "/v1/completions", "400"): 1,
        ("archzoo_time_to_first_token_seconds_count", "/v1/completions"): 1,
    }.items():
        assert after[key] - before.get(key, 0) == gain
    assert after["archzoo_sequences_running",] == after["archzoo_requests_under_way",] == 0


def test_the_checkpoints_sampling_defaults_fill_what_a_request_leaves(tmp_path):
    tiny_models.save(tmp_path, tiny_models.byte_level())
    tiny_models.edit_json(tmp_path / "generation_config.json", do_sample=True, top_k=1)
    with archzoo.load(tmp_path, "cpu", cache_tokens=256) as model, serving(model) as server:
        [greedy], create = model.generate("a", 16), server.client.completions.create
        assert create(model=NAME, prompt="a").choices[0].text == greedy.text
        every = create(model=NAME, prompt="a", seed=0, extra_body={"top_k": -1})
        assert every.choices[0].text == model.generate("a", 16, temperature=1, seed=0)[0].text


@pytest.mark.slow
def test_the_api_model_of_lm_evaluation_harness(server, saved, reference):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    url = f"http://127.0.0.1:{server.port}/v1/completions"
    lm = LocalCompletionsAPI(url, "huggingface", model=NAME, tokenizer=str(saved[0]), batch_size=2)
    pairs = [("hello", " world"), ("a", " b")]
    found = lm.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    for (context, rest), (total, _) in zip(pairs, found, strict=True):
        start, ids = len(lm.tok_encode(context)), lm.tok_encode(context + rest)
        rows = logits_of(reference, ids).log_softmax(-1)
        expected = sum(rows[at - 1, ids[at]].item() for at in range(start, len(ids)))
        assert math.isclose(total, expected, abs_tol=1e-3)
    asked = Instance("generate_until", {}, ("hello", {"until": ["zz"], "max_gen_toks": 8}), 0)
    [expected] = server.model.generate([lm.tok_encode("hello")], 8)
    assert lm.generate_until([asked]) == [expected.text]
