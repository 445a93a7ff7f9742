"""Two processes share one GPU, and run the Triton kernels."""

import pytest
import torch
from safetensors.torch import load_file

import archzoo
import rank_calls
import tiny_models
from archzoo.distributed.launcher import LocalRanks
from tensor_ranks import (
    AsMachines,
    assert_outputs,
    everywhere,
    in_any_batch,
    outputs,
    outputs_over_nccl,
    outputs_under_graphs,
)
from tiny_models import logits_of, tokens

pytestmark = pytest.mark.gpu
SIZES = {"vocab_size": 321, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
EXPERTS = {"model_type": "gpt_oss", "head_dim": 32, "num_local_experts": 4}
EXPERTS |= {"num_experts_per_tok": 3, "sliding_window": 8}
IDS = [*tokens(39), 320]
ON_GPU = {"device": "cuda:0", "dtype": "float32", "backend": "triton", "max_batch_tokens": 32}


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
    found = everywhere(ranks, 2, tmp_path, outputs, IDS, list(weights), **ON_GPU)
    assert_outputs(found, reference, IDS, weights, tolerance=1e-3)


@pytest.mark.parametrize(
    "config", [{"tie_word_embeddings": True}, EXPERTS], ids=["tied", "experts"]
)
def test_stages_replay_graphs(tmp_path, ranks, config):
    reference = tiny_models.save(tmp_path, **SIZES | config)
    split = {"tensor_parallel": 1, "pipeline_parallel": 2}
    found = everywhere(ranks, 2, tmp_path, outputs_under_graphs, IDS, **split, **ON_GPU)
    assert_outputs(found, reference, IDS, tolerance=1e-3)


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 2)])
def test_nccl_over_loopback(tmp_path, ranks, tensor, pipeline):
    reference = tiny_models.save(tmp_path, **SIZES)
    options = ON_GPU | {"tensor_parallel": tensor, "pipeline_parallel": pipeline}
    for _ in range(2):  # a closed model leaves nothing in the next one's way
        found = everywhere(AsMachines(ranks), 2, tmp_path, outputs_over_nccl, IDS, **options)
        assert_outputs(found, reference, IDS, tolerance=1e-3)


def test_a_rank_that_dies_does_not_leave_the_other_waiting_in_nccl(tmp_path):
    tiny_models.save(tmp_path, **SIZES)
    options = ON_GPU | {"source": tmp_path, "tensor_parallel": 2}
    with LocalRanks(2) as own, pytest.raises(archzoo.ArchzooError, match="rank 1 has died"):
        AsMachines(own).run(rank_calls.dies, options, count=2)
    assert torch.ones(3, device="cuda").sum() == 3


def test_packed_experts_by_expert(tmp_path, ranks):
    config = {"model_type": "mixtral", "intermediate_size": 96, "num_local_experts": 4}
    tiny_models.save(tmp_path, **SIZES | config)
    with archzoo.load(tmp_path, "cpu", quantize="int4-32") as model:
        alone = outputs(model, IDS)
    found = everywhere(ranks, 2, tmp_path, outputs, IDS, quantize="int4-32", **ON_GPU)
    torch.testing.assert_close(found, alone, atol=1e-3, rtol=0)


def test_deterministic_in_16_bits(tmp_path, ranks):
    wanted = logits_of(tiny_models.save(tmp_path, model_type="olmo2", **SIZES), IDS)
    options = ON_GPU | {"dtype": "bfloat16", "deterministic": True}
    alone, beside = everywhere(ranks, 2, tmp_path, in_any_batch, IDS, **options)
    assert torch.equal(alone, beside)
    assert (alone - wanted).norm() < 0.05 * wanted.norm()
