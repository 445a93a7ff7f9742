"""The suite's own test: wrong plugins and kernels, each caught in the right block and part."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from pydantic import create_model, model_validator

from archzoo import Stored, WeightMap
from archzoo.engine.kv_cache.page_hashes import PageHasher
from archzoo.engine.scheduler import Scheduler
from archzoo.kernels.reference import attention as torch_attention
from archzoo.kernels.reference import backend
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.layers import RopeSpec, Rotary
from archzoo_conformance.comparison import PLAIN

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 16}
GROWN = {"max_position_embeddings": 64}
FAMILIES = {
    "llama": ("llama", {}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "wide heads": ("llama", {"head_dim": 32}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": (
        "llama",
        GROWN | {"rope_scaling": {"rope_type": "yarn", "truncate": False, **ORIGINAL}},
    ),
    "dynamic": (
        "llama",
        {"max_position_embeddings": 20, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "longrope": (
        "phi3",
        GROWN
        | {
            "original_max_position_embeddings": 16,
            "rope_scaling": {"type": "longrope", "short_factor": [1] * 8, "long_factor": [4] * 8},
        },
    ),
    "window": ("mistral", {"sliding_window": 8}),
    "window off": ("qwen2", {"sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 24,
            "sliding_window": 8,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "olmo2": ("olmo2", {}),
    "olmoe": ("olmoe", {"num_experts": 6, "num_experts_per_tok": 2, "clip_qkv": 1.0}),
    "shared": (
        "qwen2_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 48,
        },
    ),
    "neox": ("gpt_neox", {"rotary_pct": 0.5}),
    "cohere": ("cohere", {"logit_scale": 0.25}),
    "granite": ("granite", {"residual_multiplier": 0.5, "attention_multiplier": 0.25}),
}


class Mutant(NamedTuple):
    family: str
    mutate: object
    """From the architecture and pytest's monkeypatch to the wrong architecture."""
    place: tuple | None
    """The block and part to blame."""
    check: str = "prefill"
    """The first check that must fail."""
    hint: str = ""


def built(edit):
    """The model, edited once it is built."""

    def mutate(architecture, patch):
        class Edited(architecture.entry_class):
            def __init__(self, config):
                super().__init__(config)
                edit(self)

        Edited.__name__ = architecture.entry_class.__name__
        return replace(architecture, entry_class=Edited)

    return mutate


def setting(path, value):
    """One attribute of the model set to a value, or to a function of its old value."""

    def edit(model):
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, name, value(getattr(module, name)) if callable(value) else value)

    return built(edit)


def turning(rotary=Rotary, **changes):
    """Block 1's rotary with other settings."""

    def edit(model):
        attention = model.blocks[1].attn
        attention.rotary = rotary(attention.rotary.spec.model_copy(update=changes))
        attention.rotary._fit(attention.head_dim)

    return built(edit)


def scoring(**changes):
    return setting("blocks.1.attn.scoring", lambda old: replace(old, **changes))


def mapped(entries, ignore=()):
    """The weight map with some of a block's entries replaced."""

    def mutate(architecture, patch):
        def weights(config):
            old = architecture._weight_map(config)
            assert entries.keys() <= old.block.keys()
            return WeightMap(old.model, blocks=old.blocks, block=old.block | entries, ignore=ignore)

        return replace(architecture, weights=weights)

    return mutate


def both(*mutations):
    def mutate(architecture, patch):
        for mutation in mutations:
            architecture = mutation(architecture, patch)
        return architecture

    return mutate


def default(name, kind, value):
    def mutate(architecture, patch):
        config = create_model("Wrong", __base__=architecture.config, **{name: (kind, value)})
        return replace(architecture, config=config)

    return mutate


def unread(key):
    def mutate(architecture, patch):
        class Deaf(architecture.config):
            @model_validator(mode="wrap")
            @classmethod
            def drop(cls, raw, parse):
                return parse({name: value for name, value in raw.items() if name != key})

        return replace(architecture, config=Deaf)

    return mutate


def patched(owner, name, wrong):
    """Part of core replaced by `wrong(right, *arguments)`."""

    def mutate(architecture, patch):
        right = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: wrong(right, *args, **kwargs))
        return architecture

    return mutate


def attending(change):
    """An attention kernel that sees other `AttentionSpec`."""
    return patched(
        torch_attention,
        "attend",
        lambda right, q, heads, cache, batch: right(q, change(heads, batch), cache, batch),
    )


def forward(function):
    """Block 1 wired in another way."""
    return built(
        lambda model: setattr(model.blocks[1], "forward", function.__get__(model.blocks[1]))
    )


def pre_norm(block, h):
    h = h + block.attn(block.attn_norm(h))
    return h + block.mlp(block.mlp_norm(h))


def lose_shared_gate(model):
    shared = model.blocks[1].shared
    shared.forward = lambda x: shared.down(shared.gate_up(x))


def route_over_chosen(model):
    router = model.blocks[1].mlp.router
    router.choose = lambda logits, x: (logits.topk(2).indices, logits.topk(2).values.sigmoid())


class AlwaysLong(Rotary):
    def frequencies(self, positions, prompt_lengths):
        return self._long


class ByChunk(Rotary):
    def frequencies(self, positions, prompt_lengths):
        return super().frequencies(positions, (positions.max() + 1).expand_as(positions))


def heads_in_turn(right, q, heads, cache, batch):
    """Query head h reads key head h % keys, not h // group."""
    order = torch.arange(heads.heads).view(-1, heads.kv_heads).T.flatten()
    mixed = right(q[:, order], heads, cache, batch).view(q.shape)
    return mixed[:, order.argsort()].flatten(1)


def overwriting_norm(right, x, norm):
    return x.copy_(right(x, norm))


def fused_norm_without_eps(right, self, x, weight, bias=None, norm=None, *args, **kwargs):
    return right(self, x, weight, bias, norm and norm._replace(eps=0.0), *args, **kwargs)


def fused_add_without_scale(right, self, x, weight, bias, add):
    return right(self, x, weight, bias, add and add._replace(scale=1.0))


def chunk_forgets(right, *arguments):
    """A later chunk of a prompt cannot see the earlier ones."""
    group = right(*arguments)
    if group.positions.shape[1] > 1:
        group.causal[..., : group.positions[0, 0]] = -torch.inf
    return group


def padding_is_visible(right, *arguments):
    group = right(*arguments)
    return group._replace(causal=None) if len(group.positions) > 1 else group


def reads_past_the_end(right, *arguments):
    group = right(*arguments)
    if len(group.positions) > 1:  # masked, but NaN times zero is NaN
        group.slots[group.causal[:, 0, 0].isinf()] += 1
    return group


def key_without_history(right, self, request, index):
    return request.tokens[index * self.page_size :][: self.page_size].tobytes()


def resumes_without_recomputing(right, self, request):
    opened = right(self, request)
    if request.length > request.prompt_length:  # it was preempted
        request.computed = request.length - 1
    return opened


def second_best(right, self, logits, draw, truncate, out):
    forced = logits.isinf().any()
    right(self, logits, draw, truncate, out) if forced else out.copy_(logits.topk(2).indices[:, 1])


ATTENTION, MLP, NORM, RESIDUAL = ((1, part) for part in ("attention", "mlp", "norm", "residual"))
FIRST = 0, "attention"
MUTANTS = {
    # Rotary
    "interleaved for half": Mutant("llama", turning(interleaved=True), ATTENTION, hint="rotary"),
    "half for interleaved": Mutant("cohere", turning(interleaved=False), ATTENTION, hint="rotary"),
    "base doubled": Mutant("llama", turning(theta=200.0), ATTENTION, hint="rotary"),
    "no rotary": Mutant("llama", setting("blocks.1.attn.rotary", None), ATTENTION, hint="rotary"),
    "partial rotary ignored": Mutant("neox", turning(partial=1.0), ATTENTION, hint="rotary"),
    "scaling on some layers only": Mutant("linear", turning(kind="default"), ATTENTION),
    "YaRN always rounded": Mutant("yarn", turning(truncate=True), ATTENTION),
    "YaRN's gain dropped": Mutant("yarn", turning(attention_factor=1.0), ATTENTION),
    "dynamic scaling ignored": Mutant("dynamic", turning(kind="default"), ATTENTION),
    "LongRoPE always long": Mutant("longrope", turning(AlwaysLong), None, "decode"),
    "LongRoPE keeps stale keys": Mutant(
        "longrope", patched(PageHasher, "must_recompute", lambda *_: False), None, "decode"
    ),
    "length taken from the chunk": Mutant("dynamic", turning(ByChunk), ATTENTION, "chunked"),
    "frequencies in 16 bits": Mutant(
        "llama",
        patched(TorchBackend, "rotation", lambda f, s, p, w, g: f(s, p, w.bfloat16().float(), g)),
        FIRST,
    ),
    # Attention
    "window one too wide": Mutant(
        "window", setting("blocks.1.attn.window", 9), ATTENTION, hint="until position 8:"
    ),
    "window one too narrow": Mutant(
        "window", setting("blocks.1.attn.window", 7), ATTENTION, hint="until position 7:"
    ),
    "window though switched off": Mutant(
        "window off", setting("blocks.1.attn.window", 8), ATTENTION, hint="window"
    ),
    "window never reaches the kernel": Mutant(
        "window", attending(lambda heads, _: replace(heads, window=None)), FIRST, hint="window"
    ),
    "soft cap dropped": Mutant("gemma2", scoring(soft_cap=None), ATTENTION),
    "soft cap dropped in decoding": Mutant(
        "gemma2",
        attending(lambda heads, b: replace(heads, soft_cap=None) if b.shape.decodes else heads),
        FIRST,
        "decode",
    ),
    "query scalar ignored": Mutant("gemma2", scoring(scale=None), ATTENTION),
    "scale from the hidden size": Mutant("wide heads", scoring(scale=16**-0.5), ATTENTION),
    "QK norm's epsilon on the sum": Mutant(
        "olmo2", setting("blocks.0.attn.q_norm.eps", lambda eps: eps / 64), FIRST
    ),
    "QK norm subtracts the mean": Mutant(
        "qwen3", setting("blocks.1.attn.k_norm.centered", True), ATTENTION
    ),
    "clip dropped": Mutant("olmoe", setting("blocks.1.attn.clip", None), ATTENTION),
    "heads share keys in turn": Mutant(
        "llama", patched(torch_attention, "attend", heads_in_turn), FIRST
    ),
    # Weight maps
    "gate and up swapped": Mutant(
        "llama", mapped({"mlp.{gate,up,down}": "mlp.{up,gate,down}_proj"}), (0, "mlp")
    ),
    "k and v swapped": Mutant(
        "llama", mapped({"attn.{q,k,v,o}": "self_attn.{q,v,k,o}_proj"}), FIRST
    ),
    "norms swapped": Mutant(
        "llama",
        mapped({"attn_norm": "post_attention_layernorm", "mlp_norm": "input_layernorm"}),
        (0, "norm"),
    ),
    "per-head QKV read as thirds": Mutant(
        "neox", mapped({"attn.{q,k,v}": Stored("attention.query_key_value")}), FIRST
    ),
    "square matrix transposed": Mutant(
        "neox", mapped({"attn.o": Stored("attention.dense", transposed=True)}), FIRST
    ),
    "attention's bias dropped": Mutant(
        "biased",
        both(setting("blocks.1.attn.o.bias", None), mapped({}, ["*.bias"])),
        ATTENTION,
        hint="bias",
    ),
    "MLP's bias dropped": Mutant(
        "biased", both(setting("blocks.1.mlp.gate_up.bias", None), mapped({}, ["*.bias"])), MLP
    ),
    # Norms, activations, embedding and head
    "epsilon 1e-5 for 1e-6": Mutant(
        "llama", setting("blocks.0.attn_norm.eps", 1e-5), (0, "norm"), hint="epsilon"
    ),
    "epsilon fixed in a late norm": Mutant(
        "llama", setting("blocks.1.mlp_norm.eps", 1e-6), NORM, "keys", hint="epsilon"
    ),
    "gain without its 1 +": Mutant("gemma2", setting("blocks.1.mlp_out_norm.offset", 0.0), NORM),
    "RMSNorm for LayerNorm": Mutant("cohere", setting("norm.centered", False), (None, "norm")),
    "norm overwrites its input": Mutant(
        "llama", patched(backend, "normalize", overwriting_norm), (0, "residual")
    ),
    "exact GELU for tanh": Mutant(
        "gemma2", setting("blocks.1.mlp.gate_up.act", lambda a: a._replace(function="gelu")), MLP
    ),
    "embedding scale dropped": Mutant(
        "gemma2", setting("embed.scale", 1.0), (None, "embedding"), hint="0.125 times"
    ),
    "logit scale dropped": Mutant(
        "cohere", setting("head.scale", 1.0), (None, "head"), hint="4 times"
    ),
    "final soft cap dropped": Mutant("gemma2", setting("head.soft_cap", None), (None, "head")),
    # Wiring
    "norms before, not after": Mutant("olmo2", forward(pre_norm), RESIDUAL),
    "branches in turn, not parallel": Mutant("neox", forward(pre_norm), RESIDUAL),
    "residual multiplier dropped": Mutant("granite", forward(pre_norm), RESIDUAL),
    "output norms skipped": Mutant("gemma2", forward(pre_norm), NORM),
    "a block missing": Mutant(
        "llama",
        both(built(lambda model: model.blocks.pop(1)), mapped({}, ["*.layers.1.*"])),
        (1, "unknown"),
        hint="1 blocks",
    ),
    # Routing
    "routing renormalised": Mutant("olmoe", setting("blocks.1.mlp.router.normalize", True), MLP),
    "one expert too few": Mutant("olmoe", setting("blocks.1.mlp.router.top_k", 1), MLP),
    "sigmoid for softmax": Mutant("olmoe", built(route_over_chosen), MLP),
    "shared expert's gate dropped": Mutant("shared", built(lose_shared_gate), MLP),
    # Configs
    "wrong default base": Mutant(
        "llama", default("rope", RopeSpec, RopeSpec(theta=5e5)), FIRST, "defaults"
    ),
    "wrong default window": Mutant(
        "window", default("sliding_window", int | None, None), None, "defaults"
    ),
    "norm_topk_prob unread": Mutant("olmoe", unread("norm_topk_prob"), (0, "mlp"), "keys"),
    "rope_parameters unread": Mutant("llama", unread("rope_parameters"), FIRST, "keys"),
    # Fused kernels and the engine
    "fused norm drops epsilon": Mutant(
        "llama", patched(TorchBackend, "in_proj", fused_norm_without_eps), FIRST, "decode"
    ),
    "fused add drops its factor": Mutant(
        "granite",
        patched(TorchBackend, "out_proj", fused_add_without_scale),
        (0, "residual"),
        "decode",
    ),
    "sampler takes the second best": Mutant(
        "llama", patched(TorchBackend, "sample", second_best), None, "greedy"
    ),
    "a chunk forgets the earlier ones": Mutant(
        "llama", patched(torch_attention, "_group", chunk_forgets), FIRST, "chunked", "chunk"
    ),
    "padding is attended to": Mutant(
        "llama", patched(torch_attention, "_group", padding_is_visible), FIRST, "chunked"
    ),
    "unwritten cache is read": Mutant(
        "llama", patched(torch_attention, "_group", reads_past_the_end), FIRST, "chunked", "NaN"
    ),
    "preemption loses the keys": Mutant(
        "llama", patched(Scheduler, "_open", resumes_without_recomputing), FIRST, "ragged"
    ),
    "page key without history": Mutant(
        "llama", patched(PageHasher, "of", key_without_history), ATTENTION, "prefix"
    ),
}


@pytest.fixture
def first_failure(family, results, monkeypatch):
    def run(name, *only, **options):
        mutant = MUTANTS[name]
        wrong = mutant.mutate(family(*FAMILIES[mutant.family]), monkeypatch)
        return next(r for r in results(wrong, *only, **options) if r.status == "failed")

    return run


@pytest.mark.parametrize("name", MUTANTS)
@pytest.mark.sample(12)
def test_mutant_is_caught_and_placed(name, first_failure):
    mutant, found = MUTANTS[name], first_failure(name)
    assert found.check == mutant.check, found
    divergence = found.first_divergence
    assert (divergence and (divergence.block, divergence.part)) == mutant.place, found
    assert mutant.hint in ((divergence and divergence.hint) or ""), divergence


@pytest.mark.parametrize("name", FAMILIES)
def test_the_unmutated_families_pass(name, family, results):
    found = list(results(family(*FAMILIES[name]), "prefill", "decode"))
    assert [result.status for result in found] == ["passed", "passed"], found


def test_the_ragged_check_has_a_preempted_request_recompute(first_failure):
    assert first_failure("preemption loses the keys", "ragged").status == "failed"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "name", ["base doubled", "window one too wide", "routing renormalised", "logit scale dropped"]
)
def test_sixteen_bits_alone_catch_and_place_a_fault(name, dtype, first_failure):
    found = first_failure(name, "prefill", targets=[PLAIN._replace(dtype=dtype)]).first_divergence
    assert (found.block, found.part) == MUTANTS[name].place
