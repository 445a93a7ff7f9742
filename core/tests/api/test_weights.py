"""Changing and reading a loaded model's weights, and lending out the cache's memory."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import reduce

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

import archzoo
import tiny_models
from archzoo import ArchzooError
from archzoo.loader.bindings import Binding
from archzoo.testing import module_of
from engine_watch import under_way
from peft_adapters import train
from tiny_models import VOCAB, assert_greedy, assert_logits_match, tokens

GREEDY = {"ignore_eos": True, "logprobs": True}
KEYS, NORM = "model.layers.0.self_attn.k_proj.weight", "model.norm.weight"
EMBED = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def other():
    return tiny_models.build(seed=1).requires_grad_()


def test_an_update_is_in_place_and_no_prefix_survives_it(load, other):
    model = load()
    places = [weight.data_ptr() for weight in module_of(model).parameters()]
    model.generate([tokens(40)], 3)
    with torch.inference_mode():
        model.update_weights((f"module.{name}", w) for name, w in other.named_parameters())
    assert_greedy(model.generate([tokens(40)], 5, **GREEDY)[0], other)
    assert [weight.data_ptr() for weight in module_of(model).parameters()] == places


def compiled(model):
    return torch.compile(model, backend="eager")


def checkpointed(model):
    apply_activation_checkpointing(model, check_fn=lambda m: m in list(model.model.layers))
    return model


def with_a_value_head(model):
    heads = nn.ModuleDict({"summary": nn.Linear(32, 1)})
    return nn.ModuleDict({"pretrained_model": model, "v_head": heads})


def under(name):
    return lambda model: nn.ModuleDict({name: model})


@pytest.mark.parametrize(
    "wrappers",
    [
        [compiled, under("module")],
        [checkpointed, under("_fsdp_wrapped_module"), compiled],
        [with_a_value_head, under("module")],
    ],
    ids=["DDP", "FSDP", "value head"],
)
def test_a_trainers_names_whole_and_one_by_one(checkpoint, reference, other, wrappers):
    def named(model):
        return reduce(lambda m, wrap: wrap(m), wrappers, deepcopy(model)).named_parameters()

    model = archzoo.load(checkpoint, "cpu")
    model.update_weights(named(other))
    assert_logits_match(model, other)
    for pair in named(reference):
        model.update_weights([pair])
    assert_logits_match(model, reference)


@pytest.mark.parametrize("saved", [{}, {"modules_to_save": ["lm_head", "norm"]}], ids=len)
def test_a_live_peft_model_is_taken_once_merged(checkpoint, reference, other, tmp_path, saved):
    model, adapted = archzoo.load(checkpoint, "cpu"), train(tmp_path, other, **saved)
    with pytest.raises(ArchzooError, match=r"lora_A.*merge it"):
        model.update_weights(adapted.state_dict())
    assert_logits_match(model, reference)
    adapted.merge_adapter()
    model.update_weights({k: v for k, v in adapted.state_dict().items() if "lora_" not in k})
    assert_logits_match(model, adapted)


def test_part_of_a_fused_weight(load):
    model, changed = load(), tiny_models.build()
    changed.state_dict()[KEYS].neg_()
    model.update_weights({KEYS: changed.state_dict()[KEYS].bfloat16()})
    model.get_weight(KEYS).zero_()  # a copy
    assert_logits_match(model, changed)


def test_a_request_under_way_goes_on_under_the_new_weights(load, other):
    model = load()
    with under_way(model, [tokens(20)], max_new_tokens=9, **GREEDY) as ([seq], step):
        while len(seq.tokens) < 23:
            step()
        model.update_weights(other.state_dict())
        while not seq.done:
            step()
    ids = seq.tokens.tolist()
    assert tiny_models.logits_of(other, ids)[22:-1].argmax(-1).tolist() == ids[23:]


@pytest.mark.parametrize(
    "name, tensor, message",
    [
        ("model.nrom.weight", torch.ones(32), "nearest name is model.norm.weight"),
        (NORM, torch.ones(1), r"is \[1\] but should be \[32\]"),
        (NORM, torch.ones(32, dtype=torch.int8), "floats"),
        (NORM, torch.ones(32).to(torch.float8_e4m3fn), "floats"),
        (NORM, torch.ones(32, device="meta"), "meta"),
        (NORM, torch.ones(32).to_sparse(), "dense"),
        (NORM, torch.tensor([*[1.0] * 31, torch.nan]), "not finite"),
        (NORM, torch.full((32,), 1e300, dtype=torch.float64), "not finite in torch.float32"),
        (NORM, [1.0] * 32, "pairs"),
        (KEYS, torch.ones(16, 32), "twice"),
        (f"module.{KEYS}", torch.ones(16, 32), "twice"),
    ],
)
def test_a_bad_update_changes_nothing(model, reference, name, tensor, message):
    with pytest.raises(ArchzooError, match=message):
        model.update_weights([(KEYS, torch.zeros(16, 32)), (name, tensor)])
    assert_logits_match(model, reference)


def test_a_sender_that_reuses_its_buffer_is_refused(model, reference):
    buffer = torch.empty(32)
    names = NORM, "model.layers.0.input_layernorm.weight"
    with pytest.raises(ArchzooError, match="same memory"):
        model.update_weights((name, buffer.fill_(value)) for value, name in enumerate(names))
    assert_logits_match(model, reference)


def test_a_packed_weight_is_refused_by_name(checkpoint, other):
    with archzoo.load(checkpoint, "cpu", quantize="int8") as model:
        [before] = model.logits([tokens(9)])
        with pytest.raises(ArchzooError, match=r"layers\.0.*is quantised"):
            model.update_weights(other.state_dict())
        assert torch.equal(model.logits([tokens(9)])[0], before)
        model.update_weights({NORM: 2 * model.get_weight(NORM)})
        tiny_models.close(model.logits([tokens(9)])[0], 2 * before)


def test_ctrl_c_does_not_leave_half_an_update(load, other, monkeypatch):
    model, original, calls = load(), Binding.load, []

    def interrupted(binding, tensor):
        calls.append(binding)
        if len(calls) == 5:
            raise KeyboardInterrupt
        original(binding, tensor)

    monkeypatch.setattr(Binding, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.update_weights(other.state_dict())
    assert_logits_match(model, other)


def test_tied_weights_change_together(load, tmp_path):
    tiny_models.save(tmp_path, tie_word_embeddings=True)
    model, trained = load(tmp_path), tiny_models.build(seed=1, tie_word_embeddings=True)
    with pytest.raises(ArchzooError, match="tied, but they differ"):
        model.update_weights(trained.state_dict() | {"lm_head.weight": torch.zeros(VOCAB, 32)})
    for tensors in iter(trained.state_dict().items()), trained.named_parameters():
        model.update_weights(tensors)
        assert_logits_match(model, trained)


@pytest.mark.parametrize("tied", [False, True])
def test_a_draft_shares_the_embedding_and_the_head(load, reference, tmp_path, tied):
    expected = tiny_models.save(tmp_path, seed=1, tie_word_embeddings=tied)
    expected.model.embed_tokens, expected.lm_head = reference.model.embed_tokens, reference.lm_head
    target, draft = load(), load(tmp_path)
    draft.generate([tokens(40)], 1)
    embed, head = target.get_embed_and_head()
    with pytest.raises(ArchzooError, match=r"head must be \[320, 32\] of torch.float32 on cpu"):
        draft.set_embed_and_head(embed, head.half())
    draft.set_embed_and_head(embed, head)
    target.close()
    assert [x.data_ptr() for x in draft.get_embed_and_head()] == [embed.data_ptr(), head.data_ptr()]
    assert_greedy(draft.generate([tokens(40)], 5, **GREEDY)[0], expected)
    draft.update_weights({"lm_head.weight": torch.zeros(VOCAB, 32)})
    assert embed.any() and not head.any()


@pytest.mark.parametrize("writer", ["owner", "borrower", "optimizer"])
def test_a_write_to_a_shared_tensor_drops_every_prefix_cache(load, reference, writer):
    owner, borrower, third, closed = models = [load() for _ in range(4)]
    borrower.set_embed_and_head(*owner.get_embed_and_head())
    third.set_embed_and_head(*borrower.get_embed_and_head())
    closed.set_embed_and_head(*owner.get_embed_and_head())
    for model in models:
        model.generate([tokens(40)], 1)
    closed.close()
    expected = deepcopy(reference)
    table = expected.model.embed_tokens.weight.neg_()
    if writer == "optimizer":
        owner.get_embed_and_head()[0].neg_()
    else:
        (owner if writer == "owner" else borrower).update_weights({EMBED: table})
    for model in owner, borrower, third:
        assert_greedy(model.generate([tokens(40)], 3, **GREEDY)[0], expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_write_that_autograd_does_not_see_drops_the_prefix_cache(checkpoint, dtype):
    owner, borrower, fresh = (archzoo.load(checkpoint, "cpu", dtype) for _ in range(3))
    embed, head = owner.get_embed_and_head()
    borrower.set_embed_and_head(embed, head)
    ids, table = tokens(40), embed.data
    changes = table.neg_, lambda: table.copy_(table.roll(1, 0)), table[ids[0], :1].zero_
    for change in changes:
        for model in owner, borrower:
            model.generate([ids], 1)
        change()
        fresh.update_weights({EMBED: table})
        expected = fresh.generate([ids], 2, **GREEDY)
        assert [model.generate([ids], 2, **GREEDY) for model in (owner, borrower)] == [expected] * 2
    before = owner.stats().cached_prompt_tokens
    owner.generate([ids], 1)
    assert owner.stats().cached_prompt_tokens > before


def test_the_other_models_request_goes_on_under_the_new_tensor(load, reference):
    owner, borrower, expected = load(), load(), deepcopy(reference)
    with torch.inference_mode():
        tables = [table.clone() for table in owner.get_embed_and_head()]
    for model in owner, borrower:
        model.set_embed_and_head(*tables)
    with under_way(borrower, [tokens(20)], max_new_tokens=9, **GREEDY) as ([seq], step):
        while len(seq.tokens) < 23:
            step()
        owner.update_weights({EMBED: expected.model.embed_tokens.weight.neg_()})
        known = len(seq.tokens)
        while not seq.done:
            step()
    ids = seq.tokens.tolist()
    assert tiny_models.logits_of(expected, ids)[known - 1 : -1].argmax(-1).tolist() == ids[known:]


def test_threads_update_a_shared_tensor_through_both_models(checkpoint, reference):
    models = [archzoo.load(checkpoint, "cpu") for _ in range(2)]
    models[1].set_embed_and_head(*models[0].get_embed_and_head())
    table = reference.model.embed_tokens.weight

    def work(model):
        for sign in [-1, 1] * 10:
            model.update_weights({EMBED: sign * table})
            model.generate([tokens(40)], 1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, models))
    for model in models:
        assert_greedy(model.generate([tokens(40)], 3, **GREEDY)[0], reference)


def test_a_model_that_shares_its_tensors_is_still_freed(checkpoint, model):
    borrower = archzoo.load(checkpoint, "cpu")
    borrower.set_embed_and_head(*model.get_embed_and_head())
    norm = weakref.ref(module_of(borrower).norm.weight)
    borrower.close()
    assert norm() is None


def test_the_cache_is_released_and_taken_again(load, reference):
    model = load()
    [expected] = model.generate([tokens(40)], 9, ignore_eos=True)
    stream = model.stream(tokens(40), 9, ignore_eos=True)
    text = next(stream)
    memory = [weakref.ref(layer.keys) for layer in model._engine.runner.kv_cache.layers.values()]
    model.release_cache()
    model.release_cache()
    model.update_weights(reference.state_dict())
    assert [keys() for keys in memory] == [None, None] and not model._engine.runner.kv_cache.layers
    assert text + "".join(stream) == expected.text
