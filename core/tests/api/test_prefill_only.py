"""Scores, hidden states, embeddings and top log-probabilities, against transformers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import archzoo
import tiny_models
from archzoo import ArchzooError, Sampling
from archzoo.engine.runner import hooks
from archzoo.testing import module_of
from engine_watch import PAGE, steps_of
from tiny_models import VOCAB, assert_greedy, close, editing_weights, logits_of, streams_of, tokens

PROMPTS = [tokens(length, seed=length) for length in (37, 1, 2, 16, 17)]
CRAMPED = pytest.mark.parametrize(
    "options", [{}, {"max_batch_tokens": 5, "cache_tokens": 3 * PAGE}], ids=["roomy", "cramped"]
)


@CRAMPED
@pytest.mark.parametrize("start", [1, [20, 1, 2, 15, 16]], ids=str)
def test_scores(load, reference, options, start):
    model = load(**options)
    for _ in "cold", "from the prefix cache":
        results = model.score(PROMPTS, start, top_k=3)
        for ids, first, scores in zip(PROMPTS, np.broadcast_to(start, 5), results, strict=True):
            rows = logits_of(reference, ids).log_softmax(-1)[first - 1 : -1]
            close(scores.logprobs, rows[range(len(rows)), ids[first:]])
            close(scores.top.logprobs, rows.topk(3).values)
            assert torch.equal(scores.top.token_ids, rows.topk(3).indices)
            assert scores.is_greedy is (rows.argmax(-1).tolist() == ids[first:])


def test_only_a_greedy_continuation_is_greedy_and_its_context_is_computed_once(load):
    model, context = load(), tokens(2 * PAGE + 1)
    new = model.generate([context], 3, ignore_eos=True)[0].token_ids
    with steps_of(model) as rows:
        right, wrong = model.score([context + new, [*context, *new[:2], new[2] ^ 1]], len(context))
    assert (right.is_greedy, wrong.is_greedy, right.top) == (True, False, None)
    assert rows == [6]
    assert model.score([]) == []


def test_scoring_holds_only_a_slab_of_logits(load, reference, monkeypatch):
    monkeypatch.setattr(hooks, "MAX_HELD_LOGITS", 7 * VOCAB)
    model, sizes = load(), []
    with module_of(model).head.register_forward_hook(lambda _, x, y: sizes.append(len(y))):
        results = model.score(PROMPTS)
    assert sizes == [7] * 9 + [5]
    for ids, scores in zip(PROMPTS, results, strict=True):
        rows = logits_of(reference, ids).log_softmax(-1)
        close(scores.logprobs, rows[range(len(ids) - 1), ids[1:]])


def test_a_16_bit_model_is_scored_by_an_fp32_head(checkpoint, reference):
    with archzoo.load(checkpoint, "cpu", "bfloat16") as model:
        ids = tokens(20)
        [scores] = model.score([ids], start=19)
        normed = model.embed([ids[:-1]], normalize=False)[0]
    close(scores.logprobs[0], (reference.lm_head.weight @ normed).log_softmax(-1)[ids[-1]])


def test_scores_go_by_the_rotary_of_the_whole_prompt(load, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    reference = tiny_models.save(tmp_path, rope_parameters=rope, max_position_embeddings=24)
    ids = tokens(30)
    expected = logits_of(reference, ids).log_softmax(-1)[range(29), ids[1:]]
    close(load(tmp_path, max_length=64).score([ids])[0].logprobs, expected)


@CRAMPED
def test_hidden_states_and_embeddings(load, reference, options):
    model, streams = load(**options), [streams_of(reference, ids) for ids in PROMPTS]
    for layers in [2, 0, 2], [0], [1], None:
        for ours, theirs in zip(model.hidden_states(PROMPTS, layers), streams, strict=True):
            close(ours, theirs[layers or slice(None)])
    normed = [reference.model.norm(stream[-1]) for stream in streams]
    for _ in "cold", "from the prefix cache":
        close(model.embed(PROMPTS), F.normalize(torch.stack([h[-1] for h in normed])))
        close(model.embed(PROMPTS, "mean", False), torch.stack([h.mean(0) for h in normed]))
    assert model.embed([]).shape == (0, 32)


@pytest.mark.filterwarnings("ignore:no plugin knows")
@pytest.mark.parametrize("model_type", ["llama", "gptj"])
def test_a_checkpoint_without_a_head(load, tmp_path, model_type):
    extra = {"rotary_dim": 4} if model_type == "gptj" else {}
    backbone = tiny_models.build(model_type, tie_word_embeddings=False, **extra).base_model
    backbone.save_pretrained(tmp_path)
    model, ids = load(tmp_path), tokens(9)
    close(model.embed([ids], normalize=False), backbone(torch.tensor([ids]))[0][:, -1])
    model.update_weights(backbone.state_dict())
    for call in model.generate, model.logits, model.score:
        with pytest.raises(ArchzooError, match="saved without"):
            call([ids])
    with pytest.raises(ArchzooError, match="saved without"):
        model.update_weights({"lm_head.weight": torch.zeros(VOCAB, 32)})


def test_a_causal_model_that_lost_its_head_is_still_refused(folder):
    with editing_weights(folder) as tensors:
        del tensors["lm_head.weight"]
    with pytest.raises(ArchzooError, match="missing tensors: lm_head"):
        archzoo.load(folder, "cpu")


@CRAMPED
def test_top_logprobs_are_the_models_own_whatever_the_options(load, reference, options):
    wild = {"temperature": 2.0, "top_k": 5, "logit_bias": {7: 3.0}, "seed": 0, "ignore_eos": True}
    samplings = [Sampling(max_new_tokens=9, top_logprobs=k, **wild) for k in (4, 1, 0)]
    *asked, unasked = load(**options).generate(PROMPTS[2:], sampling=samplings)
    assert unasked.logprobs is None and unasked.top_logprobs is None
    for k, done in zip((4, 1), asked, strict=True):
        rows = logits_of(reference, done.prompt_token_ids + done.token_ids)[-10:-1].log_softmax(-1)
        close(torch.tensor(done.logprobs), rows[range(9), done.token_ids])
        assert [list(top) for top in done.top_logprobs] == rows.topk(k).indices.tolist()
        close(torch.tensor([list(top.values()) for top in done.top_logprobs]), rows.topk(k).values)


def test_a_number_of_logprobs_asks_for_that_many_of_the_likeliest():
    assert Sampling(logprobs=5) == Sampling(logprobs=True, top_logprobs=5)
    assert Sampling(logprobs=0) == Sampling(logprobs=True) != Sampling(logprobs=False)


def test_overflow_is_never_a_score_or_an_embedding(load, folder):
    with editing_weights(folder) as tensors:
        tensors["model.layers.0.mlp.down_proj.weight"] *= 1e6
    model = load(folder, dtype="float16")
    for call in model.score, model.embed:
        with pytest.raises(ArchzooError, match="not finite"):
            call([[3, 4]])


@pytest.mark.parametrize(
    "method, options, message",
    [
        ("score", {"start": 0}, "start of prompt 0 is 0.*from 1 to 3"),
        ("score", {"start": [1, 3]}, "start of prompt 1 is 3.*from 1 to 2"),
        ("score", {"start": [1]}, "1 entries for 2 prompts"),
        ("score", {"start": 1.0}, "start must be a list"),
        ("score", {"start": True}, "is True"),
        ("score", {"top_k": VOCAB + 1}, "top_k is 321.*0 to 320"),
        ("hidden_states", {"layers": [3]}, "layer is 3.*0 to 2"),
        ("hidden_states", {"layers": [-1]}, "layer is -1"),
        ("hidden_states", {"layers": []}, "layers is empty"),
        ("hidden_states", {"from_block": 1}, "prompt 0 must be a stream"),
        ("embed", {"pooling": "cls"}, "'cls' is unknown"),
        ("generate", {"top_logprobs": VOCAB + 1}, "top_logprobs is 321"),
    ],
)
def test_bad_arguments(load, reference, method, options, message):
    model = load()
    with steps_of(model) as rows, pytest.raises(ArchzooError, match=message):
        getattr(model, method)([[3, 4, 5], [3, 4]], **options)
    assert not rows
    assert_greedy(model.generate([[3]], 2)[0], reference)


@pytest.mark.parametrize("method", ["score", "hidden_states", "embed"])
@pytest.mark.parametrize(
    "prompt, message", [([], "empty"), ([VOCAB], "id 320"), ([3] * 257, "max_length is 256")]
)
def test_bad_prompts(model, method, prompt, message):
    with pytest.raises(ArchzooError, match=f"prompt 1 .*{message}"):
        getattr(model, method)([[3], prompt])


def test_score_and_embed_take_conversations(model):
    talk = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "well"}]
    ids = model.tokenizer.encode("user: hello<end>assistant: well<end>")
    assert torch.equal(model.score(talk)[0].logprobs, model.score([ids])[0].logprobs)
    assert torch.equal(model.embed([talk], "mean"), model.embed([ids], "mean"))
    asking = {"add_generation_prompt": True, "speaker": "judge"}
    longer = ids + model.tokenizer.encode("judge:", add_special_tokens=False)
    assert torch.equal(model.embed(talk, template_options=asking), model.embed([longer]))
    with pytest.raises(ArchzooError, match="template_options need a conversation"):
        model.score("hello", template_options=asking)
