"""What RL trainers ask of generation: processed log-probabilities, routing, and memory."""

from contextlib import ExitStack
from itertools import count

import pytest
import torch
import transformers

import archzoo
from archzoo import Sampling
from archzoo.testing import module_of
from tiny_models import assert_greedy, close
from zoo import kit
from zoo.test_activations import saved

PREFIX = kit.ids(33)
PROMPTS = [PREFIX + kit.ids(4, 1), [9], PREFIX + kit.ids(2, 2), PREFIX[:20]]
OPTIONS = [
    {"temperature": 0.7},
    {"temperature": 1.3, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.5},
    {"temperature": 0.5, "min_p": 0.1, "logit_bias": {5: 2.0}},
    {"top_k": 3, "logits_processor": lambda ids, logits: logits.flip(1)},
]


def processed(reference, completion, options):
    """[new tokens, vocab], by transformers' own processors."""
    steps = [
        transformers.SequenceBiasLogitsProcessor(
            [[[5], options.get("logit_bias", {}).get(5, 0.0)]]
        ),
        transformers.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0)),
        options.get("logits_processor", lambda ids, logits: logits),
    ]
    if "temperature" in options:
        steps += [
            transformers.TemperatureLogitsWarper(options["temperature"]),
            transformers.TopKLogitsWarper(options.get("top_k", 999)),
            transformers.TopPLogitsWarper(options.get("top_p", 1.0)),
            transformers.MinPLogitsWarper(options.get("min_p", 0.0)),
        ]
    ids, rows = completion.prompt_token_ids + completion.token_ids, []
    every = kit.forward(reference, ids)
    for length in range(len(completion.prompt_token_ids), len(ids)):
        logits = every[None, length - 1].clone()
        for step in steps:
            logits = step(torch.tensor([ids[:length]]), logits)
        rows.append(logits[0].log_softmax(-1))
    return torch.stack(rows)


def assert_processed(model, reference, chosen):
    same = {"max_new_tokens": 9, "seed": 0, "top_logprobs": 30}
    sampling = [Sampling(**same, **own, logprobs_mode="processed") for own in chosen]
    *ours, raw = model.generate(
        [*PROMPTS[: len(chosen)], [4]], sampling=[*sampling, Sampling(**same, temperature=0.1)]
    )
    for completion, options in zip([*ours, raw], [*chosen, {}], strict=True):
        theirs = processed(reference, completion, options)
        close(torch.tensor(completion.logprobs), theirs[range(9), completion.token_ids])
        for top, row in zip(completion.top_logprobs, theirs, strict=True):
            assert len(top) == min(30, row.isfinite().sum())
            close(torch.tensor(list(top.values())), row[list(top)])


def assert_routed(model, reference, **options):
    experts = [m for name, m in reference.named_modules() if name.endswith(".experts")]
    completions = model.generate(PROMPTS, 14, routed_experts=True, temperature=1.0, n=2, **options)
    for completion in completions:
        seen = []
        with ExitStack() as hooks:
            for module in experts:
                hook = module.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[1]))
                hooks.enter_context(hook)
            kit.forward(reference, completion.prompt_token_ids + completion.token_ids[:-1])
        theirs = torch.stack(seen, 1).sort().values
        assert torch.equal(completion.routed_experts.sort().values.long(), theirs)


@pytest.mark.parametrize("loop", ["sequential", "overlapped", "draft"])
def test_processed_logprobs_are_those_of_the_sampled_distribution(tmp_path, loop):
    reference = saved(tmp_path, "llama")
    with kit.load(tmp_path, draft=tmp_path if loop == "draft" else None) as model:
        model._engine.loop.overlap = loop == "overlapped"
        for chosen in OPTIONS[:1], OPTIONS[:3], OPTIONS:
            assert_processed(model, reference, chosen)


@pytest.mark.sample("gpt_oss-overlapped", "deepseek_v3-cramped", "qwen2_moe-draft")
@pytest.mark.parametrize("how", ["overlapped", "cramped", "draft"])
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "qwen2_moe", "qwen3_next"])
def test_each_tokens_experts_also_from_the_prefix_cache(tmp_path, name, how):
    reference = saved(tmp_path / "model", name)
    options = {"cache_tokens": 64, "max_batch_tokens": 11} if how == "cramped" else {}
    if how == "draft":
        saved(tmp_path / "draft", "llama")
        options = {"draft": tmp_path / "draft"}
    with kit.load(tmp_path / "model", **options) as model:
        model._engine.loop.overlap = True
        [plain, *_] = model.generate(PROMPTS, 1)  # the experts of these pages are not known
        before = model.stats().cached_prompt_tokens
        for seed in range(2):
            assert_routed(model, reference, seed=seed)
        stats = model.stats()
    assert plain.routed_experts is None and stats.cached_prompt_tokens > before
    assert stats.preemptions or how != "cramped"


def test_a_dense_model_has_no_routed_experts(tmp_path):
    saved(tmp_path, "llama")
    with kit.load(tmp_path) as model, pytest.raises(archzoo.Unsupported, match="needs a MoE model"):
        model.generate(PROMPTS, routed_experts=True)


def held(model):
    return sum(p.untyped_storage().nbytes() for p in module_of(model).parameters())


def assert_released(model, reference):
    whole, finished = held(model), model.as_completed([[5], PREFIX], sampling=UNEVEN)
    next(finished)
    for _ in range(2):
        model.release_weights()
        model.release_cache()
        assert held(model) == 0
    assert_greedy(next(finished)[1], reference)
    assert held(model) == whole
    model.release_weights()
    reference.model.norm.weight.mul_(0.5)
    model.update_weights({"model.norm.weight": reference.model.norm.weight})
    close(model.logits([PREFIX])[0], kit.forward(reference, PREFIX))


UNEVEN = [Sampling(max_new_tokens=count, logprobs=True) for count in (2, 9)]


@pytest.mark.sample("qwen3_next")
@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "qwen3_next"])
def test_released_weights_come_back_whole(tmp_path, name):
    reference = saved(tmp_path, name)
    with kit.load(tmp_path) as model:
        assert_released(model, reference)
        model.release_weights()


def test_shared_tables_stay_and_packed_weights_go(tmp_path):
    saved(tmp_path, "llama")
    with kit.load(tmp_path, quantize="int8") as model:
        [before], (embed, head) = model.logits([PREFIX]), model.get_embed_and_head()
        copy, codes = embed.clone(), module_of(model).blocks[0].mlp.down.weight.codes
        model.release_weights()
        model.release_cache()
        assert torch.equal(embed, copy) and held(model) == embed.nbytes + head.nbytes
        assert not codes.untyped_storage().nbytes()
        assert torch.equal(model.logits([PREFIX])[0], before)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_weights_that_came_back_in_part_can_be_released(tmp_path, monkeypatch, error):
    reference, moves = saved(tmp_path, "llama"), count()

    def resize_(storage, size, resize_=torch.UntypedStorage.resize_):
        if next(moves) == 5:
            resize_(storage, size if error is KeyboardInterrupt else 0)
            raise error
        resize_(storage, size)

    with kit.load(tmp_path) as model:
        model.release_weights()
        with monkeypatch.context() as patch, pytest.raises((archzoo.Unsupported, error)):
            patch.setattr(torch.UntypedStorage, "resize_", resize_)
            model.logits([PREFIX])
        assert held(model)
        model.release_weights()
        assert not held(model)
        close(model.logits([PREFIX])[0], kit.forward(reference, PREFIX))


def on_stages(folder, reference):
    with kit.load(folder, pipeline_parallel=2) as model:
        model.release_weights()
        close(model.get_weight("model.norm.weight"), reference.model.norm.weight)
        model.release_weights()  # only the last stage had taken its own back
        close(model.logits([PREFIX])[0], kit.forward(reference, PREFIX))
    return True


def on_ranks(folder, reference):
    with kit.load(folder, tensor_parallel=2) as model:
        assert_processed(model, reference, OPTIONS)
        assert_routed(model, reference, seed=0)
        assert_released(model, reference)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("run", [on_ranks, on_stages])
def test_on_ranks(tmp_path, local_ranks, run):
    assert all(local_ranks.run(run, tmp_path, saved(tmp_path, "qwen2_moe"), count=2))
