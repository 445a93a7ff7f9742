"""An adapter for each request, against PEFT."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

import archzoo
from archzoo import BadRequest, Sampling, Unsupported
from archzoo.api import lora
from archzoo.layers import MLP, ColumnLinear, Embedding, Head
from archzoo.testing import module_of
from engine_watch import steps_of, under_way
from peft_adapters import adapters_of, share_a_batch_on_ranks, train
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
    """The results of earlier calls, and their errors, keep no adapter in the layers."""
    model, live, places, errors = load(), train(tmp_path, reference), [], []
    for _ in range(3):
        for name, weight in live.named_parameters():
            weight += 0.02 * ("lora_" in name)
        model.add_adapter("policy", live)
        with pytest.raises(ZeroDivisionError) as error:
            model.generate([PROMPT], adapter="policy", logits_processor=lambda *_: 1 / 0)
        assert_greedy(model.generate([PROMPT], **GREEDY, adapter="policy")[0], live)
        places.append(module_of(model).blocks[0].mlp.down.lora.up)
        errors.append(error)
    assert places[0] is places[1] is places[2] and places[0].shape[1] == 16
    model.remove_adapter("policy")
    assert module_of(model).blocks[0].mlp.down.lora is None


def test_a_call_that_has_yet_to_start_keeps_its_adapter(load, trained, reference, tmp_path):
    model, (folder, references) = load(), trained
    model.add_adapter("a", folder / "a")
    calls = [model.as_completed([PROMPT], **GREEDY, adapter="a") for _ in range(3)]
    model.add_adapter("a", train(tmp_path, reference, lora_alpha=99))  # over the same memory
    assert_greedy(next(calls[0])[1], references["a"])
    model.remove_adapter("a")
    model.set_adapter(None)
    assert_greedy(next(calls[1])[1], references["a"])
    model.set_adapter(folder / "b")
    with pytest.raises(BadRequest, match="has given way to that of set_adapter"):
        next(calls[2])
    assert_logits_match(model, references["b"])
    assert not any(map(list, calls))


def test_ctrl_c_in_a_write_in_place_mixes_no_adapters(load, reference, tmp_path, monkeypatch):
    model = load()
    live = [train(tmp_path, reference, lora_alpha=alpha) for alpha in (6, 20, 100)]
    for name, adapter in zip("abaa", [*live[:2], live[0], live[0]], strict=True):
        model.add_adapter(name, adapter)
    written = module_of(model).blocks[0].mlp.down.lora.up

    def copy_(tensor, *arguments, copy_=torch.Tensor.copy_, **options):
        copy_(tensor, *arguments, **options)
        if tensor is written:
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(torch.Tensor, "copy_", copy_)
    with pytest.raises(KeyboardInterrupt):
        model.add_adapter("b", live[2])
    assert_share_a_batch(model, {"a": live[0], "b": live[2]})


def test_an_adapter_that_overflows_harms_no_other_request(checkpoint, reference, tmp_path):
    with archzoo.load(checkpoint, "cpu", "float16", cache_tokens=512) as model:
        [before] = model.logits([PROMPT])
        with pytest.raises(archzoo.BadCheckpoint, match=r"big is not finite in torch\.float16"):
            model.add_adapter("big", train(tmp_path, reference, lora_alpha=10**8))
        assert torch.equal(model.logits([PROMPT])[0], before)


def test_a_bad_adapter_does_not_wait_for_the_requests_under_way(load, tmp_path):
    model = load()
    train(tmp_path, kit.build("llama", **kit.SIZES | {"intermediate_size": 24}))
    with under_way(model, [PROMPT], **GREEDY) as ([seq], _):
        with pytest.raises(archzoo.BadCheckpoint, match="does not fit"):
            model.set_adapter(tmp_path)
        assert not seq.generated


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


def test_a_projection_after_the_blocks_is_refused(tmp_path):
    """It sees only each sequence's last row, which the rows' adapter ids do not fit."""
    llama = archzoo.architectures()["llama"]

    class Projected(archzoo.CausalLM):
        def __init__(self, config):
            embed, blocks, head = Embedding(97, 64), [MLP(64, 8)], Head(32, 97)
            super().__init__(embed=embed, blocks=blocks, norm=ColumnLinear(64, 32), head=head)

    weights = archzoo.WeightMap(
        {"{embed,norm,head}": "{}"}, blocks="{i}", block={"{up,down}": "{}"}
    )
    plugin = replace(llama, entry_class=Projected, weights=weights)
    theirs = torch.nn.ModuleDict({"norm": torch.nn.Linear(64, 32, bias=False)})
    live = get_peft_model(theirs, LoraConfig(target_modules=["norm"]))
    refused = pytest.raises(Unsupported, match=r"also changes norm\.weight; use set_adapter")
    with (
        kit.load(kit.write(tmp_path, kit.SIZES), plugin=plugin, random_weights=True) as model,
        refused,
    ):
        model.add_adapter("a", live)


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
        (lambda: model.remove_adapter(None), "no adapter is named None"),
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


@pytest.mark.slow
def test_on_ranks(checkpoint, tmp_path, local_ranks):
    options = {"tensor_parallel": 2, "pipeline_parallel": 2}
    assert all(local_ranks.run(share_a_batch_on_ranks, checkpoint, tmp_path, options, count=4))
