"""What trainers and interpretability use, through the kernels and under CUDA graphs."""

import pytest
import torch

import archzoo
from archzoo import Sampling
from peft_adapters import train
from tiny_models import assert_greedy, close
from zoo import test_activations, test_classifiers, test_rollouts

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def load(folder):
    return archzoo.load(folder, DEVICE, "float32", max_length=256, cache_tokens=2048)


@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v3", "qwen3_next"])
def test_parts_rollouts_and_released_weights(tmp_path, name):
    reference = test_activations.saved(tmp_path, name)
    with load(tmp_path) as model:
        test_activations.assert_activations(model, reference)
        test_activations.assert_edits(model, reference)
        test_rollouts.assert_processed(model, reference, test_rollouts.OPTIONS[:3])
        test_rollouts.assert_routed(model, reference, seed=0)
        test_rollouts.assert_released(model, reference)


def test_a_reward_model(tmp_path):
    reference = test_classifiers.saved(tmp_path)
    with load(tmp_path) as model:
        close(model.classify(test_classifiers.PROMPTS), test_classifiers.expected(reference))


def test_adapters_share_graphs_that_a_trainers_steps_keep(tmp_path):
    base = test_activations.saved(tmp_path, "llama")
    references = {
        None: base,
        "a": train(tmp_path / "a", base),
        "b": train(tmp_path / "b", base, r=9),
    }
    sampling = [Sampling(max_new_tokens=9, logprobs=True, adapter=name) for name in references]
    with load(tmp_path) as model:
        model.add_adapter("a", tmp_path / "a")
        for _ in range(2):
            for name, weight in references["b"].named_parameters():
                weight += 0.02 * torch.randn_like(weight) * ("lora_" in name)
            graphs = model._engine.runner.graphs
            model.add_adapter("b", references["b"])
            completions = model.generate([list(range(3, 80))] * 3, sampling=sampling)
            completions += model.generate([[5]], sampling=sampling[-1])
            for completion, name in zip(completions, [*references, "b"], strict=True):
                assert_greedy(completion, references[name])
        assert model._engine.runner.graphs is graphs and graphs.captured
