"""Models on several ranks, as real processes: the whole interface, stages, and what goes wrong."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import archzoo
import rank_calls as calls
import tiny_models
from archzoo.api.parallel import stages
from archzoo.distributed.launcher import LocalRanks


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Four blocks and a tied head, and an adapter for the first block and the last."""
    folder, adapter = tmp_path_factory.mktemp("deep"), tmp_path_factory.mktemp("adapter")
    sizes = {"num_hidden_layers": 4, "tie_word_embeddings": True}
    reference = tiny_models.save(folder, tiny_models.byte_level(), **sizes)
    generator = torch.Generator().manual_seed(0)
    factors = {
        f"base_model.model.model.layers.{block}.self_attn.q_proj.lora_{side}.weight": torch.randn(
            shape, generator=generator
        )
        for block in (0, 3)
        for side, shape in {"A": (2, 32), "B": (32, 2)}.items()
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 0.3, "target_modules": ["q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    return folder, reference, adapter


@pytest.fixture(scope="module")
def alone(saved):
    with torch.random.fork_rng([]):
        return calls.whole_interface({"source": saved[0]}, saved[2])


@pytest.fixture
def on(local_ranks, saved):
    def run(function, tensor, pipeline, *more, replicas=1, **options):
        options |= {"source": saved[0], "tensor_parallel": tensor, "pipeline_parallel": pipeline}
        with torch.random.fork_rng([]):
            return local_ranks.run(function, options, *more, count=tensor * pipeline * replicas)

    return run


def assert_alike(ours, theirs, tolerance, place=()):
    if isinstance(ours, dict):
        assert list(ours) == list(theirs), place
        for key in ours:
            assert_alike(ours[key], theirs[key], tolerance, (*place, key))
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs), place
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, tolerance, (*place, index))
    elif isinstance(ours, float | torch.Tensor):
        options = {"atol": tolerance, "rtol": 0, "check_device": False}
        torch.testing.assert_close(ours, theirs, **options, msg=lambda text: f"{place}: {text}")
    else:
        assert ours == theirs, place


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 2), (1, 3), (2, 1), (2, 2)])
def test_every_rank_gets_what_one_process_gets(on, saved, alone, tensor, pipeline):
    first, *others = on(calls.whole_interface, tensor, pipeline, saved[2])
    assert_alike(first, alone, 1e-4)
    for other in others:
        assert_alike(other, first, 0)
    for ids, logits in zip(calls.PROMPTS, first["logits"], strict=True):
        tiny_models.close(logits, tiny_models.logits_of(saved[1], ids))
    assert not torch.allclose(first["adapted"][0], first["plain again"][0], atol=0.01)


def test_stages_hold_their_own_blocks_and_are_kept_busy(on, saved):
    model = saved[1].model
    block, table, norm = (
        4 * sum(weight.numel() for weight in part.parameters())
        for part in (model.layers[0], model.embed_tokens, model.norm)
    )
    decoding, chunks, held, cached = zip(*on(calls.busy_stages, 1, 3), strict=True)
    assert held == (table + 2 * block, block, block + norm + table)
    assert cached == (2, 1, 1)
    assert chunks == (3, 3, 3)
    assert decoding[0].count(3) >= 0.8 * len(decoding[0])


def test_ranks_agree_on_the_smallest_cache_and_set_requests_aside_alike(on, saved):
    for capacity, small, large in on(calls.crowded, 1, 3):
        assert capacity == 96
        assert small == large
    for completion in small:
        tiny_models.assert_greedy(completion, saved[1])


def test_fp8_activations_with_a_stage_that_has_no_fp8_weight(local_ranks, tmp_path):
    tiny_models.save(tmp_path, num_hidden_layers=2)
    weights, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.down_proj.weight"
    weights |= {name: weights[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)}
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"source": tmp_path, "activation_dtype": "fp8"}
    expected = calls.prompt_logits(options)
    for ours in local_ranks.run(calls.prompt_logits, options | {"pipeline_parallel": 2}, count=2):
        assert_alike(ours, expected, 1e-4)


def test_a_larger_world_holds_replicas(on):
    results = on(calls.crowded, 1, 2, replicas=2)
    assert [capacity for capacity, _, _ in results] == [96, 96, 224, 224]
    assert all(small == results[0][1] for _, small, _ in results)


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 3), (2, 1)])
def test_a_slip_on_one_rank_is_an_error_on_all_and_changes_nothing(on, tensor, pipeline):
    words = ["int3", "same max_length", "same calls", "same calls", "9999", "mine", "mine"]
    words += ["should be [32]", "one call at a time"]
    for told, unchanged in on(calls.slips, tensor, pipeline):
        assert unchanged
        for message, word in zip(told, words, strict=True):
            assert word in message
            mine = "ArchzooError: rank", "ValueError: mine"
            assert message.startswith(mine if word == "mine" else "BadRequest")


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 2), (2, 1)])
def test_arguments_that_differ_are_an_error_on_all(on, saved, tmp_path, tensor, pipeline):
    tiny_models.save(tmp_path, seed=1, num_hidden_layers=4, tie_word_embeddings=True)
    words = ["checkpoint", "top_k", "prompts", "normalize", "layers", "vectors", "weights"]
    for told, unchanged in on(calls.disagreements, tensor, pipeline, tmp_path, saved[2]):
        assert unchanged
        for message, word in zip(told, [*words, "embed and head", "adapter"], strict=True):
            assert message.startswith("BadRequest") and f"with the same {word}" in message


def test_a_rank_that_is_slow_to_read_its_results_is_waited_for(on):
    assert on(calls.slow_reader, 1, 2) == [[0, 1], [0, 1]]


def test_an_error_inside_a_step_ends_the_model_on_every_rank(on):
    *others, (own, later) = on(calls.breaks, 2, 2)
    assert own.startswith("ZeroDivisionError")
    for message in later, *(message for told in others for message in told):
        assert message.startswith("EngineDead: rank 3 failed: ZeroDivisionError")


@pytest.mark.parametrize("loading", [False, True], ids=["generating", "loading"])
def test_a_killed_rank_is_named(saved, loading):
    options = {"source": saved[0], "pipeline_parallel": 2}
    with LocalRanks(2) as ranks:
        with pytest.raises(archzoo.EngineDead, match="rank 1 has died"):
            ranks.run(calls.dies, options, loading)
        assert not ranks.alive


def test_blocks_are_shared_out_evenly():
    assert stages(7, 3) == [range(3), range(3, 5), range(5, 7)]
    assert stages(2, 2) == [range(1), range(1, 2)]


def test_splits_that_cannot_work_are_refused(on, saved, local_ranks):
    tiny_models.refused(saved[0], "4 blocks", "1 to 4", pipeline_parallel=5)
    tiny_models.refused(saved[0], "torchrun --nproc-per-node 4", pipeline_parallel=4)
    tiny_models.refused(saved[0], "positive integer", pipeline_parallel=0)
    with pytest.raises(archzoo.ArchzooError, match="3 processes or a multiple of that, not 4"):
        local_ranks.run(calls.load, {"source": saved[0], "pipeline_parallel": 3})


@pytest.mark.sample("2-1")
@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 2), (2, 2)])
def test_the_other_ranks_follow_the_async_calls_of_the_first(on, saved, tensor, pipeline):
    (expected, _), _, plain = calls.led({"source": saved[0]})
    (led, unled, after), *others = on(calls.led, tensor, pipeline)
    found, (with_function, plain_call, steps) = led
    assert_alike(found, expected, 1e-4)
    assert found["left"] == [True, 0, 0] and "token id 1000000" in found["bad"]
    assert steps < (30 + 64 + 12 * 6) * pipeline  # the calls shared their steps
    assert with_function == "Unsupported" and "one call at a time" in plain_call
    assert "inside model.lead" in unled
    assert after == plain and others == [(None, unled, plain)] * len(others)
