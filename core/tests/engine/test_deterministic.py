"""With deterministic=True, nothing that runs beside a request changes one bit of its result."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import archzoo
import tiny_models
from archzoo.kernels.reference.batch_invariant import FixedShapes
from engine_watch import PAGE
from tiny_models import assert_logits_match, tokens

ODD = {"vocab_size": 323, "hidden_size": 72, "intermediate_size": 101}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "norm_topk_prob": True}
EXPERTS |= {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 37}
MODELS = {
    "llama": {},
    "qwen2_moe": EXPERTS,  # with a gate in the plugin's own torch code
    "gemma2": {"head_dim": 18, "sliding_window": 7, "query_pre_attn_scalar": 18},
    "granite": {"residual_multiplier": 0.3},
    "gpt2": {},
}


def results(model, prompts):
    """All that can be asked about the last prompt."""
    options = {"temperature": 1.0, "top_p": 0.9, "seed": 1, "top_logprobs": 2, "ignore_eos": True}
    return (
        model.generate(prompts, 14, **options)[-1],
        model.logits(prompts)[-1].tolist(),
        model.score(prompts, [len(ids) // 2 + 1 for ids in prompts])[-1].logprobs.tolist(),
        model.embed(prompts, "mean")[-1].tolist(),
    )


def assert_invariant(folder, dtype="float32", neighbour=25, **options):
    load = partial(archzoo.load, folder, "cpu", dtype, deterministic=True, max_length=64, **options)

    prompt, others = tokens(35), [tokens(length, length) for length in (1, 13, 19)]
    model = load(cache_tokens=1024)
    alone = results(model, [prompt])
    assert results(model, [*others, prompt[:20], prompt]) == alone
    cramped = load(cache_tokens=5 * PAGE, max_batch_tokens=7)
    assert results(cramped, [tokens(neighbour, 1), prompt]) == alone
    assert cramped.stats().preemptions
    return model, alone[0]


@pytest.mark.parametrize(
    "model_type, dtype",
    [*((name, "float32") for name in MODELS), ("qwen2_moe", "bfloat16"), ("llama", "float16")],
)
def test_batch_chunks_prefixes_and_preemption_change_no_bit(tmp_path, model_type, dtype):
    reference = tiny_models.save(tmp_path, model_type=model_type, **ODD, **MODELS[model_type])
    neighbour = 41 if model_type == "gemma2" else 25  # its windows leave more room
    model, sampled = assert_invariant(tmp_path, dtype, neighbour)
    [scores] = model.score([sampled.prompt_token_ids + sampled.token_ids], start=35)
    assert scores.logprobs.tolist() == sampled.logprobs, "decode and prefill differ"
    if dtype == "float32":
        assert_logits_match(model, reference)


def test_with_rotary_that_depends_on_length(tmp_path):
    tiny_models.save(tmp_path, rope_parameters=DYNAMIC, max_position_embeddings=24, **ODD)
    assert_invariant(tmp_path)


def test_with_quantised_weights_and_cache(checkpoint):
    assert_invariant(checkpoint, quantize="fp8", kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    "function",
    [
        torch.cosh,
        torch.sigmoid,
        F.softplus,
        lambda x: F.silu(x, inplace=True),
        lambda x: x.tanh_(),
        lambda x: 2.5**x,
        lambda x: x.abs() ** torch.linspace(-1, 1, 37),
        lambda x: x.norm(3, dim=-1),
        lambda x: x.var(-1, keepdim=True),
        lambda x: torch.add(x, x.flip(1), alpha=0.3),
        lambda x: F.linear(x, torch.linspace(-1, 1, 37)[None], torch.ones(1)),
    ],
)
def test_a_plugins_torch_code_keeps_its_meaning_and_treats_rows_alike(function):
    x = torch.randn(70, 37, generator=torch.Generator().manual_seed(0))
    ours, plain = x.clone(), x.clone()
    with FixedShapes():
        together, apart = function(ours), [function(row.clone()) for row in x.split(1)]
    torch.testing.assert_close((together, ours), (function(plain), plain))
    assert torch.equal(together, torch.cat(apart))


def test_with_sizes_that_threads_share(tmp_path):
    tiny_models.save(tmp_path, hidden_size=256, intermediate_size=1100, num_hidden_layers=1)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with archzoo.load(tmp_path, "cpu", deterministic=True, cache_tokens=1024) as model:
            alone, beside = model.logits([tokens(3)]), model.logits([tokens(70, 1), tokens(3)])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(alone[0], beside[1])
