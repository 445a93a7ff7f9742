"""`activations` and `intercept(part=...)`, against hooks on transformers' own modules."""

import asyncio
import os
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

import archzoo
from archzoo.layers import MLP, Attention, Embedding, Experts, Head, Router, RowLinear
from engine_watch import steps_of, under_way
from tiny_models import assert_greedy, close
from zoo import kit
from zoo.routed import DEEPSEEK
from zoo.test_gpt_oss import KEYS as GPT_OSS
from zoo.test_native import build

PROMPTS = [kit.ids(37), [9], kit.ids(18, 1)]
FAMILIES = "llama", "gemma2", "gpt_oss", "deepseek_v3", "qwen2_moe", "qwen3_next", "lfm2"
CRAMPED = {"max_batch_tokens": 10, "cache_tokens": 64}


def saved(folder, name):
    own = {"deepseek_v3": DEEPSEEK, "gpt_oss": GPT_OSS}
    reference = kit.build(name, **own[name]) if name in own else build(name)
    reference.save_pretrained(folder)
    return reference


def sublayers(reference, part):
    names = ("mlp", "feed_forward") if part == "mlp" else ("self_attn", "linear_attn", "conv")
    layers = reference.model.layers
    return [next(getattr(layer, n) for n in names if hasattr(layer, n)) for layer in layers]


def outputs(reference, modules, ids):
    seen = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda *call: seen.append(call[-1])))
        kit.forward(reference, ids)
    return seen


def first(output):
    return output[0] if isinstance(output, tuple) else output


def assert_activations(model, reference):
    for part in "attention", "mlp":
        for ids, ours in zip(PROMPTS, model.activations(PROMPTS, part), strict=True):
            theirs = outputs(reference, sublayers(reference, part), ids)
            close(ours, torch.cat([first(output) for output in theirs]))
    softmaxes = [layer.self_attn for layer in reference.model.layers if hasattr(layer, "self_attn")]
    for ids, ours in zip(PROMPTS, model.activations(PROMPTS, "attention_pattern"), strict=True):
        close(ours, torch.cat([pattern for _, pattern in outputs(reference, softmaxes, ids)]))
    experts = [mlp.experts for mlp in sublayers(reference, "mlp") if hasattr(mlp, "experts")]
    if experts:
        routed = []
        with ExitStack() as hooks:
            for module in experts:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, x: routed.append(x)))
            kit.forward(reference, PROMPTS[0])
        weights, order = torch.stack([x[2] for x in routed]).sort(descending=True)
        chosen = torch.stack([x[1] for x in routed]).gather(2, order)
        assert torch.equal(model.activations(PROMPTS, "experts")[0].cpu(), chosen)
        close(model.activations(PROMPTS, "expert_weights")[0], weights)


def assert_edits(model, reference):
    def edit(h, span=None):
        return h * 0.5 + torch.linspace(-1, 1, h.shape[-1], device=h.device)

    def hook(module, inputs, output):
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

    for block, part in (0, "attention"), (1, "mlp"):
        theirs = sublayers(reference, part)[block].register_forward_hook(hook)
        with model.intercept(block, edit, part=part), theirs:
            for completion in model.generate(PROMPTS, 4, ignore_eos=True, logprobs=True):
                assert_greedy(completion, reference)
            [ours] = model.activations(PROMPTS[2:], part, block)
            close(ours, first(outputs(reference, sublayers(reference, part), PROMPTS[2])[block]))
    close(model.logits(PROMPTS)[0], kit.forward(reference, PROMPTS[0]))


@pytest.mark.sample("gpt_oss", "deepseek_v3", "qwen3_next")
@pytest.mark.parametrize("name", FAMILIES)
def test_parts_and_edits_are_transformers_own(tmp_path, name):
    reference = saved(tmp_path, name)
    with kit.load(tmp_path, **CRAMPED) as model:
        model.generate(PROMPTS, 1)  # what is in the prefix cache must be computed again
        assert_activations(model, reference)
        assert_edits(model, reference)


def on_ranks(folder, name, options):
    reference = saved(folder / str(os.getpid()), name)
    with kit.load(folder, **CRAMPED | options) as model:
        if "pipeline_parallel" in options:
            with pytest.raises(archzoo.Unsupported, match="with pipeline_parallel, a block's mlp"):
                model.activations(PROMPTS, "mlp")
        else:
            assert_activations(model, reference)
            assert_edits(model, reference)
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, kind", [("gpt_oss", "tensor"), ("deepseek_v3", "tensor"), ("llama", "pipeline")]
)
def test_on_ranks(tmp_path, local_ranks, name, kind):
    saved(tmp_path, name)
    assert all(local_ranks.run(on_ranks, tmp_path, name, {f"{kind}_parallel": 2}, count=2))


def deterministic_on_ranks(folder):
    with kit.load(folder, tensor_parallel=2, deterministic=True) as model:
        alone = model.generate(PROMPTS[2:], 3, logprobs=True)[0]
        with under_way(model, PROMPTS[2:], max_new_tokens=3, logprobs=True) as ([other], step):
            model.activations(PROMPTS, "mlp")
            while not other.done:
                step()
        refused = pytest.raises(archzoo.Unsupported, match="would change other requests' bits")
        with model.intercept(0, lambda h, _: h, part="mlp"), refused:
            model.generate(PROMPTS)
    return other.logprobs == alone.logprobs


@pytest.mark.slow
def test_hooks_inside_a_block_leave_other_requests_bits(tmp_path, local_ranks):
    saved(tmp_path, "qwen2_moe")
    assert all(local_ranks.run(deterministic_on_ranks, tmp_path, count=2))


@pytest.mark.sample("gpt_oss")
@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", "qwen2_moe"])
def test_on_one_cpu_a_hook_changes_no_bit(tmp_path, name):
    """So only kernels and ranks have to refuse generating under one."""
    saved(tmp_path, name)
    with kit.load(tmp_path, dtype="bfloat16", deterministic=True) as model:
        plain = model.generate(PROMPTS[2:], 2, logprobs=True)
        for part in "attention", "mlp":
            with model.intercept(0, lambda h, _: h, part=part):
                assert model.generate(PROMPTS[2:], 2, logprobs=True) == plain
        with under_way(model, [[5]], max_new_tokens=2), steps_of(model) as rows:
            model.activations([[6, 7]], "mlp")
        assert rows == [2, 1]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    reference = saved(folder := tmp_path_factory.mktemp("hybrid"), "lfm2")
    with kit.load(folder, max_length=1 << 20, cache_tokens=1 << 17) as model:
        yield model, reference


def test_layers_come_in_the_order_given(hybrid):
    [every], [chosen] = (hybrid[0].activations([[5, 6]], "mlp", x) for x in (None, [1, 0, 1]))
    assert torch.equal(chosen, every[[1, 0, 1]])


def test_an_intercept_follows_its_context(hybrid):
    model, reference = hybrid

    async def steered(started, done):
        with model.intercept(1, lambda h, _: h * 0, part="mlp"):
            started.set()
            await done.wait()
            return await asyncio.to_thread(model.logits, PROMPTS[2:])

    async def main():
        task = asyncio.create_task(steered(started := asyncio.Event(), done := asyncio.Event()))
        await started.wait()
        plain = model.logits(PROMPTS[2:])
        done.set()
        return plain, await task

    [plain], [edited] = asyncio.run(main())
    close(plain, kit.forward(reference, PROMPTS[2]))
    with sublayers(reference, "mlp")[1].register_forward_hook(lambda *call: call[-1] * 0):
        close(edited, kit.forward(reference, PROMPTS[2]))


def test_what_cannot_be_given_is_refused_and_the_model_goes_on(hybrid):
    model, reference = hybrid
    for arguments, message in [
        ((PROMPTS, "ffn"), "part is 'ffn'; it must be one of attention, mlp, attention_pattern"),
        ((PROMPTS, "mlp", 99), "a layer is 99; it must be an integer from 0 to"),
        ((PROMPTS, "mlp", []), "layers is empty"),
        ((PROMPTS, "experts"), "layer 0 has no experts; the layers that have are: none"),
        ((PROMPTS, "attention_pattern", 0), "layer 0 has no attention_pattern; the layers that"),
        (([[5] * 100_000] * 9, "attention_pattern"), "pass fewer or shorter prompts"),
    ]:
        with pytest.raises(archzoo.ArchzooError, match=message):
            model.activations(*arguments)
    wrong = model.intercept(0, print, part="experts")
    with pytest.raises(archzoo.BadRequest, match=r"one of attention, mlp$"), wrong:
        pass
    close(model.logits(PROMPTS)[0], kit.forward(reference, PROMPTS[0]))


FORWARDS = {
    "added": lambda h, a, b: h + (a(h) + b(h)) * 0.5,
    "scaled": lambda h, a, b: h + a(h) + b(h) * 0.5,
    "in turn": lambda h, a, b: (g := h + a(h)) + b(g),
    "unused": lambda h, a, b: h + a(h),
    "loose": lambda h, a, b: h + a(h) + b(h),
}


@pytest.mark.parametrize("how", FORWARDS)
def test_several_modules_are_one_mlp_only_if_the_block_adds_them(tmp_path, how):
    class Block(archzoo.Module):
        def __init__(self):
            super().__init__()
            self.attn, self.a = Attention(64, 4), MLP(64, 8)
            self.b = RowLinear(64, 64) if how == "loose" else MLP(64, 8)

        def forward(self, h):
            return FORWARDS[how](h + self.attn(h), self.a, self.b)

    class Odd(archzoo.CausalLM):
        def __init__(self, config):
            embed, head = Embedding(97, 64, scale=1000), Head(64, 97)
            super().__init__(embed=embed, blocks=[Block()], norm=None, head=head)

    block = {"attn.{q,k,v,o}": "{}", "{a,b}.up": "{}.up", "{a,b}.down": "{}.down", "b": "b"}
    weights = archzoo.WeightMap({"{embed,head}": "{}"}, blocks="{i}", block=block)
    plugin = replace(archzoo.architectures()["llama"], entry_class=Odd, weights=weights)
    with kit.load(kit.write(tmp_path, kit.SIZES), plugin=plugin, random_weights=True) as model:
        if how == "added":
            [states] = model.hidden_states(PROMPTS[:1])
            [[attention]], [[mlp]] = (
                model.activations(PROMPTS[:1], p) for p in ("attention", "mlp")
            )
            close(states[0] + attention + mlp * 0.5, states[1])
            assert mlp.abs().max() > 0.1
            return
        [alone] = model.generate(PROMPTS[2:], 20)
        with under_way(model, PROMPTS[2:], max_new_tokens=20) as ([other], step):
            with pytest.raises(
                archzoo.Unsupported, match=r"no one output|a last projection itself"
            ):
                model.activations(PROMPTS, "mlp")
            while not other.done:
                step()
        assert other.tokens[18:].tolist() == alone.token_ids


def test_a_module_that_blocks_share_is_refused(tmp_path):
    class Block(archzoo.Module):
        def __init__(self, mlp):
            super().__init__()
            self.attn, self.mlp = Attention(64, 4), mlp

        def forward(self, h):
            return h + self.attn(h) + self.mlp(h)

    class Shared(archzoo.CausalLM):
        def __init__(self, config):
            blocks = [Block(mlp := Experts(64, 8, Router(64, 4, 2))), Block(mlp)]
            super().__init__(embed=Embedding(97, 64), blocks=blocks, norm=None, head=Head(64, 97))

    names = {"{embed,head}": "{}", "blocks.0.mlp.{router,gate,up,down}": "{}"}
    weights = archzoo.WeightMap(names, blocks="{i}", block={"attn.{q,k,v,o}": "{}"})
    plugin = replace(archzoo.architectures()["llama"], entry_class=Shared, weights=weights)
    with kit.load(kit.write(tmp_path, kit.SIZES), plugin=plugin, random_weights=True) as model:
        for call in (
            model.intercept(0, print, part="mlp").__enter__,
            lambda: model.activations(PROMPTS, "mlp", 0),
            lambda: model.activations(PROMPTS, "experts"),
            lambda: model.generate(PROMPTS, routed_experts=True),
        ):
            with pytest.raises(archzoo.Unsupported, match="2 blocks share this"):
                call()
        assert model.activations(PROMPTS, "attention")[0].shape == (2, 37, 64)
