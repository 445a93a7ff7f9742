"""Two processes share one card over gloo, and run the Triton kernels."""

import pytest
import torch
from safetensors.torch import load_file

import archzoo
import tiny_models
from archzoo.engine.local_ranks import LocalRanks
from tensor_ranks import assert_outputs, everywhere, in_any_batch, outputs, outputs_under_graphs
from tiny_models import logits_of, tokens

pytestmark = pytest.mark.gpu
SIZES = {"vocab_size": 321, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
EXPERTS = {"model_type": "gpt_oss", "head_dim": 32, "num_local_experts": 4}
EXPERTS |= {"num_experts_per_tok": 3, "sliding_window": 8}
IDS = [*tokens(39), 320]
ON_CARD = {"device": "cuda:0", "dtype": "float32", "backend": "triton", "max_batch_tokens": 32}


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(2) as ranks:
        yield ranks


@pytest.mark.parametrize(
    "config",
    [
        {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
        {"model_type": "olmo2"},
        EXPERTS,
        EXPERTS | {"intermediate_size": 65, "experts_implementation": "eager"},
    ],
    ids=["dense", "olmo2", "experts by width", "experts by expert"],
)
def test_logits_and_decoding(tmp_path, ranks, config):
    reference = tiny_models.save(tmp_path, **SIZES | config)
    weights = load_file(tmp_path / "model.safetensors")
    found = everywhere(ranks, 2, tmp_path, outputs, IDS, list(weights), **ON_CARD)
    assert_outputs(found, reference, IDS, weights, tolerance=1e-3)


@pytest.mark.parametrize(
    "config", [{"tie_word_embeddings": True}, EXPERTS], ids=["tied", "experts"]
)
def test_stages_replay_graphs(tmp_path, ranks, config):
    reference = tiny_models.save(tmp_path, **SIZES | config)
    split = {"tensor_parallel": 1, "pipeline_parallel": 2}
    found = everywhere(ranks, 2, tmp_path, outputs_under_graphs, IDS, **split, **ON_CARD)
    assert_outputs(found, reference, IDS, tolerance=1e-3)


def test_packed_experts_by_expert(tmp_path, ranks):
    config = {"model_type": "mixtral", "intermediate_size": 96, "num_local_experts": 4}
    tiny_models.save(tmp_path, **SIZES | config)
    with archzoo.load(tmp_path, "cpu", quantize="int4-32") as model:
        alone = outputs(model, IDS)
    found = everywhere(ranks, 2, tmp_path, outputs, IDS, quantize="int4-32", **ON_CARD)
    torch.testing.assert_close(found, alone, atol=1e-3, rtol=0)


def test_deterministic_in_16_bits(tmp_path, ranks):
    wanted = logits_of(tiny_models.save(tmp_path, model_type="olmo2", **SIZES), IDS)
    options = ON_CARD | {"dtype": "bfloat16", "deterministic": True}
    alone, beside = everywhere(ranks, 2, tmp_path, in_any_batch, IDS, **options)
    assert torch.equal(alone, beside)
    assert (alone - wanted).norm() < 0.05 * wanted.norm()
