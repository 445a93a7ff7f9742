"""What trainers and interpretability use, through the kernels and under CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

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


def piecewise(model):
    graphs = model._engine.runner.graphs.captured.values()
    return [[piece.graph for piece in pieces] for pieces in graphs if len(pieces) > 1]


@pytest.mark.parametrize("name", ["llama", "qwen2_moe", "qwen3_next"])
def test_steering_keeps_graphs_and_each_call_gets_its_own_function(tmp_path, name):
    reference = test_activations.saved(tmp_path, name)
    layers, prompts = reference.model.layers, test_activations.PROMPTS
    with load(tmp_path) as model:
        for scale in 0.5, -2.0:  # the second replays the graphs of the first
            seen = []

            def steer(h, span=None, scale=scale, seen=seen):
                seen += [(span.sequence, span.start)] if span else []
                return h + scale * torch.linspace(-1, 1, h.shape[-1], device=h.device)

            with model.intercept(1, steer), model.intercept(0, lambda h, span: h.mul_(1.5)):
                completions = model.generate(prompts, 6, ignore_eos=True, logprobs=True)
            with (
                layers[1].register_forward_pre_hook(lambda _, x, f=steer: (f(x[0]), *x[1:])),
                layers[0].register_forward_pre_hook(lambda _, x: (x[0] * 1.5, *x[1:])),
            ):
                for completion in completions:
                    assert_greedy(completion, reference)
            assert [start for index, start in seen if index == 0] == [0, *range(37, 42)]
            assert [len(pieces) for pieces in piecewise(model)] == [3]
        for completion in model.generate(prompts, 6, ignore_eos=True, logprobs=True):
            assert_greedy(completion, reference)


def test_an_intercept_that_raises_between_graphs_fails_alone_and_old_graphs_go(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("archzoo.engine.runner.cuda_graphs.MAX_PIECEWISE", 2)
    reference = test_activations.saved(tmp_path, "llama")
    with load(tmp_path) as model:
        kept = []
        for block in 0, 1, 0, 2:
            with model.intercept(block, lambda h, span: None):
                assert_greedy(model.generate([[4, 5]], 5, ignore_eos=True)[0], reference)
            kept.append(piecewise(model))
        assert len(kept[-1]) == 2 and kept[0][0] in kept[-1]
        with ThreadPoolExecutor(1) as thread:
            other = thread.submit(model.generate, [[4, 5]], 200, ignore_eos=True, logprobs=True)
            for _ in range(10):
                failing = model.intercept(0, lambda h, span: h * (1 / (span.start - 4)))
                with failing, pytest.raises(ZeroDivisionError):
                    model.generate([[4, 5]], 5, ignore_eos=True)
        assert_greedy(other.result()[0], reference)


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
