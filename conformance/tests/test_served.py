"""Drafts' logits, a plugin's own kernels, and FP8 activations."""

from dataclasses import replace

import pytest
import torch

import archzoo
from archzoo import Op, testing
from archzoo.kernels.reference import backend
from archzoo.registry.plugins import _plugins
from archzoo_conformance import structure
from archzoo_conformance.comparison import PLAIN
from wrong_plugins import ignoring, rebuilt


def eagle():
    return testing.installed("eagle3")[0]["eagle3"]


def setting(name, value):
    return lambda draft: rebuilt(draft, lambda model, c: setattr(model, name, value(model)))


DRAFTS = {
    "reads a block too early": setting("target_layers", lambda _: lambda n: (1, n // 2, n - 3)),
    "carries the normed stream": setting("carry", lambda model: model.norm.forward),
    "takes d2t for the ids": lambda draft: replace(
        draft, token_ids=lambda c, stored: stored["d2t"].read() * 0 + torch.arange(61)
    ),
}


def test_a_right_draft_passes_in_every_dtype(command):
    words = "--plugin", "eagle3", "--device", "cpu", "--backend", "torch", "--check", "draft"
    ran = command("check", *words, "--json")
    found = ran.json["subjects"][0]["results"]
    assert ran.status == 0 and [result["status"] for result in found] == ["passed"] * 18


@pytest.mark.parametrize("name", DRAFTS)
def test_a_wrong_draft_fails(name, results, monkeypatch):
    monkeypatch.setitem(_plugins.provided, "eagle3", [wrong := DRAFTS[name](eagle())])
    found = next(results(wrong, "draft"))
    assert found.status == "failed" and found.verdict.value > 0.1
    assert ("carry()" in str(found.notes)) == ("carries" in name)


@pytest.mark.slow
def test_a_draft_that_ignores_a_key_fails(results, monkeypatch):
    monkeypatch.setitem(_plugins.provided, "eagle3", [wrong := ignoring(eagle(), "norm_output")])
    assert [r.key for r in results(wrong, "keys") if r.status == "failed"] == ["norm_output"]


def test_a_draft_without_a_reference_is_no_pass(results):
    found = list(results(replace(eagle(), reference=None)))
    assert {(r.status, r.reason) for r in found} == {("skipped", "the draft names no reference")}


def swapped(model):
    """The state before the embedding."""
    return lambda embedded, state: model.blocks[0](
        model.proj(model.state_norm(state).concat(model.embed_norm(embedded)))
    )


MTP_LAYERS = {
    "reads the stream before the final norm": setting("reads_normed", lambda _: False),
    "carries the stream before its norm": setting("carry", lambda _: lambda h: h),
    "joins its inputs in the other order": setting("step", swapped),
}


@pytest.mark.sample("reads the stream before the final norm-glm4_moe")
@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_5_text"])
@pytest.mark.parametrize("fault", MTP_LAYERS)
def test_a_wrong_mtp_layer_fails(name, fault, results):
    family = archzoo.architectures()[name]
    assert next(results(family, "draft")).status == "passed"
    found = next(results(replace(family, mtp=MTP_LAYERS[fault](family.mtp)), "draft"))
    assert found.status == "failed" and found.verdict.value > 0.1
    assert ("carry()" in str(found.notes)) == ("carries" in fault)


def test_an_mtp_layer_that_transformers_lacks_needs_a_reference(results):
    family = archzoo.architectures()["qwen3_5_text"]
    found = next(results(replace(family, mtp=replace(family.mtp, reference=None)), "draft"))
    assert found.status == "skipped" and "names none" in found.reason


@pytest.fixture
def with_kernel(family):
    """GPT-2 whose last norm is an `Op`. `launch(x, y, eps)` is its kernel."""

    def make(launch):
        class Normalise(Op):
            def __init__(self, norm):
                super().__init__()
                self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

            def reference(self, x):
                return torch.layer_norm(x, x.shape[1:], self.weight, self.bias, self.eps)

            def kernel(self, x):
                launch(x, y := torch.empty_like(x), self.eps)
                return y * self.weight + self.bias

        def swap(model, config):
            model.blocks[1].mlp_norm = Normalise(model.blocks[1].mlp_norm)

        example = {"vocab_size": 97, "n_embd": 48, "n_layer": 2, "n_head": 4}
        return rebuilt(family("gpt2", examples=[example]), swap)

    return make


@pytest.fixture(scope="module")
def launch():
    triton = pytest.importorskip("triton")
    global tl
    import triton.language as tl

    @triton.jit
    def normalise(xs, ys, eps, count, width, block: tl.constexpr):
        places, inside = tl.program_id(0) * width + tl.arange(0, block), tl.arange(0, block) < width
        x = tl.load(xs + places, inside, 0.0).to(tl.float32)
        x = tl.where(inside, x - tl.sum(x) / count, 0.0)
        tl.store(ys + places, x / tl.sqrt(tl.sum(x * x) / count + eps), inside)

    return lambda x, y, eps, count=48: normalise[(len(x),)](x, y, eps, count, 48, 64)


KERNELS = {
    "right": (lambda run, x, y, eps: run(x, y, eps), None),
    "counts the padding": (lambda run, x, y, eps: run(x, y, eps, 64), "blocks.1.mlp_norm"),
    "wrong for one row alone": (lambda run, x, y, eps: run(x, y, eps + (len(x) == 1)), "mlp_norm"),
    "epsilon built in": (lambda run, x, y, eps: run(x, y, 1e-5), "blocks.1.mlp_norm"),
    "overwrites its input": (lambda run, x, y, eps: (run(x, y, eps), x.copy_(y)), "its input"),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sample("right", "counts the padding")
def test_a_kernel_is_held_to_its_torch_reference(name, launch, with_kernel, results):
    kernel, reason = KERNELS[name]
    first, *found = results(with_kernel(lambda *args: kernel(launch, *args)), "prefill", "kernels")
    assert first.status == "passed"
    if reason is None:
        assert [result.status for result in found] == ["passed"] * 3, found
    else:
        assert reason in next(result for result in found if result.status == "failed").reason


@pytest.mark.slow
def test_of_layers_with_a_kernel_only_exact_repeats_are_not_interpreted(
    launch, with_kernel, results
):
    def twice(eps):
        def copy(model, config):
            model.blocks[0].mlp_norm = type(model.blocks[1].mlp_norm)(model.blocks[0].mlp_norm)
            model.blocks[0].mlp_norm.eps = eps

        calls.clear()
        built_in = with_kernel(lambda x, y, _: (calls.append(len(x)), launch(x, y, 1e-5)))
        return next(results(rebuilt(built_in, copy), "kernels")), len(calls)

    calls = []
    (alike, once), (apart, both) = twice(1e-5), twice(0.1)
    assert alike.status == "passed" and both == 2 * once
    assert apart.status == "failed" and "blocks.0.mlp_norm" in apart.reason


def test_layers_with_other_functions_or_inputs_are_no_repeats():
    def layer(act):
        made = Op()
        made.act = act
        return made

    gelu, silu = torch.nn.functional.gelu, torch.nn.functional.silu
    inputs = {layer(gelu): 64, layer(silu): 128, (repeat := layer(silu)): 64, layer(silu): 64}
    assert structure.repeats(inputs) == [repeat]


@pytest.mark.gpu
def test_a_kernel_is_checked_on_a_gpu_in_every_dtype(launch, with_kernel, results):
    dtypes = torch.float32, torch.bfloat16, torch.float16
    targets = [PLAIN._replace(device=torch.device("cuda", 0), dtype=dtype) for dtype in dtypes]

    def statuses(count):
        architecture = with_kernel(lambda *args: launch(*args, count))
        return {result.status for result in results(architecture, "kernels", targets=targets)}

    assert (statuses(48), statuses(64)) == ({"passed"}, {"failed"})


@pytest.mark.parametrize(
    ("edit", "status"), [(lambda x: x, "passed"), (lambda x: x.to(torch.float8_e5m2), "failed")]
)
def test_fp8_activations_may_be_no_coarser_than_e4m3(edit, status, family, results, monkeypatch):
    def rounding(x, group):
        return x if group is None else edit(right(x, group)).to(x.dtype)

    right = backend.through_fp8
    monkeypatch.setattr(backend, "through_fp8", rounding)
    *weights, found = results(family("llama"), "quantised")
    assert {result.status for result in weights} == {"passed"}
    assert found.status == status and found.verdict.value > 0.01


def test_an_architecture_with_neither_gets_no_such_result(family, results):
    assert list(results(family("llama"), "draft", "kernels", "wrapper")) == []
