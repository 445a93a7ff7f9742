"""Mistakes that a plain example hides. Each port passes its own example, and must still fail."""

import re
import sys
from dataclasses import replace
from typing import Literal

import pytest
import torch
import torch.nn.functional as F
from pydantic import create_model, model_validator
from torch import nn

import archzoo
from archzoo import Architecture, ArchzooError, CausalLM, Config, Module, WeightMap
from archzoo.layers import (
    CausalConv,
    ColumnLinear,
    Embedding,
    Head,
    PagedAttention,
    Recurrent,
    RMSNorm,
    RowLinear,
)
from archzoo_conformance import Plain, random_weights
from archzoo_conformance.checks import depth
from archzoo_conformance.keys.search import Search
from archzoo_conformance.results import Subject
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint
from wrong_plugins import ABSENT, defaulting, ignoring, plain, put, reading, rebuilt

pytestmark = pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")


class Mamba2Config(Config):
    vocab_size: int = 32768
    hidden_size: int = 4096
    num_hidden_layers: int = 64
    num_heads: int = 128
    head_dim: int = 64
    state_size: int = 128
    n_groups: int = 8
    conv_kernel: int = 4
    hidden_act: str = "silu"
    use_bias: bool = False
    use_conv_bias: bool = True
    layer_norm_epsilon: float = 1e-5
    time_step_limit: tuple[float, float] = (0.0, torch.inf)
    tie_word_embeddings: bool = False


class Scan(Recurrent):
    def __init__(self, c):
        super().__init__((c.num_heads, c.head_dim, c.state_size))
        self.c = c
        self.A_log, self.D, self.dt_bias = (nn.Parameter(torch.empty(c.num_heads)) for _ in "ADd")

    def scan(self, xbc, dt, z, state):
        c, rows = self.c, []
        x, b, out = xbc.split([z.shape[1], *[c.n_groups * c.state_size] * 2], 1)
        x = x.unflatten(1, (c.num_heads, -1))
        b, out = (
            t.unflatten(1, (c.n_groups, -1)).repeat_interleave(c.num_heads // c.n_groups, 1)
            for t in (b, out)
        )
        for t, step in enumerate(F.softplus(dt + self.dt_bias).clamp(*c.time_step_limit)):
            state = state * (-step * self.A_log.exp()).exp()[:, None, None]
            state = state + (step[:, None] * x[t])[..., None] * b[t, :, None]
            rows.append((state * out[t, :, None]).sum(-1) + self.D[:, None] * x[t])
        groups = (torch.stack(rows).flatten(1) * F.silu(z)).unflatten(1, (c.n_groups, -1))
        return F.rms_norm(groups, groups.shape[-1:], eps=c.layer_norm_epsilon).flatten(1), state


class Mamba2Block(Module):
    def __init__(self, c):
        super().__init__()
        inner = c.num_heads * c.head_dim
        self.widths = [inner, inner + 2 * c.n_groups * c.state_size, c.num_heads]
        self.norm = RMSNorm(c.hidden_size, c.layer_norm_epsilon)
        self.project = ColumnLinear(c.hidden_size, sum(self.widths), bias=c.use_bias)
        self.conv = CausalConv(
            self.widths[1], c.conv_kernel, bias=c.use_conv_bias, act=c.hidden_act
        )
        self.scan, self.gain = Scan(c), RMSNorm(inner, c.layer_norm_epsilon)
        self.out = RowLinear(inner, c.hidden_size, bias=c.use_bias)

    def forward(self, h):
        z, xbc, dt = map(h.like, self.project(self.norm(h)).tensor().split(self.widths, 1))
        return h + self.out(self.scan(self.conv(xbc), dt, z) * self.gain.weight)


class Mamba2ForCausalLM(CausalLM):
    def __init__(self, c):
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[Mamba2Block(c) for _ in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.layer_norm_epsilon),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def mamba2():
    sizes = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4}
    block = {"norm": "norm", "scan": "mixer"}
    block["{project,conv,gain,out}"] = "mixer.{in_proj,conv1d,norm,out_proj}"
    ends = {"embed": "backbone.embeddings", "norm": "backbone.norm_f", "head": "lm_head"}
    return Architecture(
        entry_class=Mamba2ForCausalLM,
        config=Mamba2Config,
        weights=WeightMap(ends, blocks="backbone.layers.{i}", block=block),
        model_type="mamba2",
        examples=[sizes | {"head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16}],
    )


class Sharing(Plain):
    """As in Gemma 4: every sixth layer is global and so is the last, and the last few layers take
    the keys and values of the last layer of their kind that has its own."""

    def blocks(self):
        return self.config["num_hidden_layers"]

    def embed(self, ids):
        self.stored = {}
        return self.weight("embed.weight")[ids]

    def block(self, h, index):
        count, name = self.blocks(), f"layers.{index}"
        x = F.rms_norm(h, h.shape[-1:], self.weight(f"{name}.norm.weight"), 1e-6)
        q, k, v = F.linear(x, self.weight(f"{name}.qkv.weight")).chunk(3, -1)
        is_global = index % 6 == 5 or index == count - 1
        if index < count - self.config.get("num_kv_shared_layers", 0):
            self.stored[is_global] = k, v
        ago = torch.arange(len(h))[:, None] - torch.arange(len(h))
        seen = (ago >= 0) & (is_global or ago < self.config.get("sliding_window", 512))
        mixed = F.scaled_dot_product_attention(q[None], *self.stored[is_global], attn_mask=seen)
        return h + F.linear(mixed[0], self.weight(f"{name}.out.weight"))

    def head(self, h):
        return F.linear(h, self.weight("head.weight"))


class SharingConfig(Config):
    num_hidden_layers: int
    sliding_window: int = 512
    num_kv_shared_layers: int = 0


class SharingBlock(Module):
    def __init__(self, window, earlier):
        super().__init__()
        self.norm, self.qkv = RMSNorm(32, 1e-6), ColumnLinear(32, 96)
        self.attend, self.out = PagedAttention(1, 32, window=window), RowLinear(32, 32)
        self.earlier = earlier

    def forward(self, h):
        q, self.kv = self.qkv(self.norm(h)).tensor().split([32, 64], 1)
        kv = self.earlier[0].kv if self.earlier else self.kv
        return h + self.out(self.attend(h.like(torch.cat([q, kv], 1))))


def sharing(source=-1, period=6, last_is_global=True):
    class SharingForCausalLM(CausalLM):
        def __init__(self, c):
            blocks, count = [], c.num_hidden_layers
            own = count - c.num_kv_shared_layers
            for i in range(count):
                is_global = (i + 1) % period == 0 or (last_is_global and i == count - 1)
                window = None if is_global else c.sliding_window
                alike = [block for block in blocks[:own] if block.attend.window == window]
                if i >= own and not alike:
                    raise ArchzooError("num_kv_shared_layers leaves no layer to share from")
                blocks.append(SharingBlock(window, [alike[source]] if i >= own else []))
            super().__init__(embed=Embedding(97, 32), blocks=blocks, norm=None, head=Head(32, 97))

    block = {"{norm,qkv,out}": "{}"}
    return Architecture(
        entry_class=SharingForCausalLM,
        config=SharingConfig,
        weights=WeightMap({"embed": "embed", "head": "head"}, blocks="layers.{i}", block=block),
        model_type="sharing",
        examples=[{"num_hidden_layers": 2}],
        reference="planted:Sharing",
    )


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "planted", sys.modules[__name__])


def shipped(name, **keys):
    architecture = plain(archzoo.architectures()[name])
    return replace(architecture, examples=[architecture.examples[0] | keys])


def with_field(architecture, **fields):
    return replace(architecture, config=create_model("Own", __base__=architecture.config, **fields))


def window_or_4096(model, c):
    for block in model.blocks:
        block.attn.window = c.sliding_window or 4096


def last_block_sees_all(model, c):
    model.blocks[-1].attn.window = None


def window_without_its_switch(model, c):
    for block in model.blocks:
        block.attn.window = c.sliding_window


def small_heads_only(model, c):
    if c.head_dim > 128:
        raise ArchzooError(f"head_dim is {c.head_dim}; it can be 1 to 128")


def no_reason_given(model, c):
    if c.scale_attn_by_inverse_layer_idx:
        raise ArchzooError("not supported")


def a_typo_behind_a_switch(model, c):
    if c.scale_attn_by_inverse_layer_idx:
        model.blocks[0].atn.scale = 1


def fixed_epsilon_behind_a_switch(model, c):
    if c.use_qk_norm:
        model.blocks[1].attn.k_norm.eps = 1e-5


def only_lower_limit(raw):
    return raw | {"time_step_limit": (raw.get("time_step_limit", [0.0])[0], torch.inf)}


def sliding_longer(config):
    """Right until the default depth ends, and far past any depth that is run."""

    def slides(c, i):
        return config.slides(c, i) or i == 28

    return type("Longer", (config,), {"slides": slides, "__module__": __name__})


def misreading(architecture, key, edit):
    return reading(architecture, lambda raw: raw | {key: edit(raw[key])} if key in raw else raw)


def layer_types_unread_if_switched_on(raw):
    return raw | {"layer_types": None} if raw.get("use_sliding_window") else raw


def narrow_only(model, c):
    if c.hidden_size > 1024:
        raise ArchzooError("hidden_size can be at most 1024")


def even_depths_and_a_late_window(model, c):
    if c.num_hidden_layers % 2:
        raise ArchzooError("num_hidden_layers must be even")
    for block in model.blocks[9:]:
        block.attn.window = 8


def a_crash_when_deep(model, c):
    model.gain = (1, 1, 1)[c.num_hidden_layers - 1]


def without_section(architecture):
    return replace(architecture, config=type("Flat", (architecture.config,), {"section": None}))


def overriding(architecture, **methods):
    config = architecture.config
    return replace(
        architecture, config=type("Wrong", (config,), {"__module__": __name__} | methods)
    )


def kv_of_the_first_of_its_kind(c, i, earlier):
    own = list(earlier)[: max(c.num_hidden_layers - c.num_kv_shared_layers, 0)]
    return super(type(c), c).attention(i, own[::-1])


def fixed_epsilon_in_the_mtp_layer(architecture):
    def edit(model, c):
        model.state_norm.eps = architecture.config.model_fields["rms_norm_eps"].default

    return replace(architecture, mtp=rebuilt(architecture.mtp, edit))


def first_of_a_list(value):
    return value[0] if isinstance(value, list) else value


def without_full_layers_attention_factor(raw):
    return put(raw, "rope_parameters.full_attention.attention_factor", ABSENT)


def one_expert_not_normalised(raw):
    return raw | {"norm_topk_prob": False} if raw.get("num_experts_per_tok") == 1 else raw


def no_window_by_default(architecture):
    """Right for the default 62 layers, and for any stated value."""
    wrong = with_field(architecture, max_window_layers=(int | None, None))
    return overriding(
        wrong, slides=lambda c, i: c.max_window_layers is not None and i >= c.max_window_layers
    )


def rank_rounded_down(raw):
    derived = raw.get("mamba_dt_rank", "auto") == "auto"
    return raw | {"mamba_dt_rank": raw.get("hidden_size", 4096) // 16} if derived else raw


def always_rounded_up(c):
    width, step = 2 * c.intermediate_size // 3, c.block_multiple_of
    return (width // step + 1) * step if c.block_auto_adjust_ff_dim else c.intermediate_size


def null_window_unread(raw):
    return raw | {"sliding_window": raw.get("sliding_window") or 4096}


TABLES = {
    kind: {"rope_type": "default", "rope_theta": 100.0}
    for kind in ("sliding_attention", "full_attention")
}
ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
ONE_GROUP = {"n_group": 1, "topk_group": 1}
MISTAKES = {
    "n_group and topk_group ignored": (
        lambda: ignoring(shipped("glm4_moe", **ONE_GROUP), *ONE_GROUP),
        "keys",
        "n_group=2",
    ),
    "topk_group ignored": (
        lambda: ignoring(shipped("glm4_moe", **ONE_GROUP), "topk_group"),
        "keys",
        "topk_group=2",
    ),
    "time_step_limit ignored": (lambda: ignoring(mamba2(), "time_step_limit"), "keys", "limit"),
    "half of time_step_limit ignored": (
        lambda: reading(mamba2(), only_lower_limit),
        "keys",
        "time_step_limit=[0.0, ",
    ),
    "a list ignored": (
        lambda: ignoring(shipped("qwen3_moe"), "mlp_only_layers"),
        "keys",
        "mlp_only_layers=[1]",
    ),
    "an integer ignored": (
        lambda: ignoring(shipped("smollm3"), "no_rope_layer_interval"),
        "keys",
        "no_rope_layer_interval=",
    ),
    "an integer behind a switch ignored": (
        lambda: ignoring(shipped("qwen2"), "max_window_layers"),
        "keys",
        "max_window_layers=",
    ),
    "a count of 0 taken for unset": (
        lambda: misreading(shipped("qwen2"), "max_window_layers", lambda count: count or 28),
        "depth",
        "max_window_layers=0",
    ),
    "only a list's first item read": (
        lambda: misreading(shipped("qwen3_moe"), "mlp_only_layers", lambda it: it and it[:1]),
        "depth",
        "mlp_only_layers=[1, 4, 9]",
    ),
    "a period that is right up to 2": (
        lambda: misreading(shipped("qwen3_moe"), "decoder_sparse_step", lambda n: min(n, 2)),
        "depth",
        "decoder_sparse_step=5",
    ),
    "a null window taken for the default": (
        lambda: misreading(shipped("mistral"), "sliding_window", lambda window: window or 4096),
        "depth",
        "sliding_window=null, past 4096 tokens",
    ),
    "a key that the example's sizes hide": (
        lambda: ignoring(shipped("baichuan"), "rope_theta", "rope_parameters.rope_theta"),
        "keys",
        "rope_theta",
    ),
    "a key that only the mended reference follows": (
        lambda: ignoring(shipped("gemma"), "use_bidirectional_attention"),
        "keys",
        "use_bidirectional_attention=true",
    ),
    "a late rule, where 13 blocks are refused": (
        lambda: rebuilt(shipped("llama"), even_depths_and_a_late_window),
        "depth",
        "12 blocks",
    ),
    "too small for its default sizes, with a twin": (
        lambda: rebuilt(shipped("internlm2"), narrow_only),
        "defaults",
        "refuses its default config",
    ),
    "a crash on other tensors, with a twin": (
        lambda: rebuilt(shipped("internlm2"), a_crash_when_deep),
        "keys",
        "IndexError",
    ),
    "a list refused with a switch off, and ignored with it on": (
        lambda: reading(shipped("qwen2_moe"), layer_types_unread_if_switched_on),
        "keys",
        "layer_types=",
    ),
    "a default window of 4096 for None": (
        lambda: with_field(shipped("mixtral"), sliding_window=(int | None, 4096)),
        "defaults",
        "window is 4096, not None",
    ),
    "a wrong default behind a switch": (
        lambda: with_field(shipped("qwen2"), max_window_layers=(int, 27)),
        "defaults",
        "max_window_layers=28 (without the key, it takes 27)",
    ),
    "a wrong default pattern behind a switch": (
        lambda: replace(qwen := shipped("qwen2_moe"), config=sliding_longer(qwen.config)),
        "defaults",
        "blocks.28.attn.window",
    ),
    "no default where the reference has a limit": (
        lambda: with_field(shipped("gpt_oss"), swiglu_limit=(float | None, None)),
        "defaults",
        "act is [1.702, True, None",
    ),
    "a window of 4096 wherever there is none": (
        lambda: rebuilt(shipped("mixtral"), window_or_4096),
        "depth",
        "past 4096 tokens",
    ),
    "every fifth layer by default": (
        lambda: defaulting(shipped("gemma3_text"), ["sliding_window_pattern"], 5),
        "defaults",
        "blocks.4.attn",
    ),
    "every fifth layer, with no key for it": (lambda: sharing(period=5), "depth", "13 blocks"),
    "KV shared from the first layer of a kind": (lambda: sharing(source=0), "depth", "13 blocks"),
    "the last layer's own rule missed": (
        lambda: sharing(last_is_global=False),
        "keys",
        "sliding_window=",
    ),
    "a rule for the last layer made up": (
        lambda: rebuilt(shipped("mistral"), last_block_sees_all),
        "keys",
        "sliding_window=",
    ),
    "a key followed though switched off": (
        lambda: rebuilt(shipped("qwen3_moe"), window_without_its_switch),
        "keys",
        "sliding_window=",
    ),
    "a constant built in behind a switch": (
        lambda: rebuilt(shipped("cohere"), fixed_epsilon_behind_a_switch),
        "depth",
        "switches",
    ),
    "too small for its default sizes": (
        lambda: rebuilt(shipped("gemma"), small_heads_only),
        "defaults",
        "refuses its family's default config",
    ),
    "a refusal that names nothing": (
        lambda: rebuilt(shipped("gpt2"), no_reason_given),
        "keys",
        "must name the key, here scale_attn_by_inverse_layer_idx",
    ),
    "a refusal that has the value by chance": (
        lambda: with_field(shipped("bamba", attn_layer_indices=[]), head_dim=(int, 4096)),
        "keys",
        "it can be 1 to",
    ),
    "a crash behind a switch": (
        lambda: rebuilt(shipped("gpt2"), a_typo_behind_a_switch),
        "keys",
        "AttributeError",
    ),
    "a constant built into the MTP layer": (
        lambda: fixed_epsilon_in_the_mtp_layer(shipped("glm4_moe")),
        "draft",
        "other constants",
    ),
    "a number for each layer taken for one number": (
        lambda: misreading(shipped("hunyuan_v1_moe"), "moe_topk", first_of_a_list),
        "keys",
        "moe_topk=[",
    ),
    "a name taken for a switch": (
        lambda: misreading(shipped("laguna"), "gating", bool),
        "keys",
        "gating=",
    ),
    "a list of layers taken for a count of dense ones": (
        lambda: misreading(shipped("laguna"), "mlp_layer_types", lambda it: it and sorted(it)),
        "keys",
        "mlp_layer_types=",
    ),
    "a layer pattern counted from 0": (
        lambda: overriding(shipped("mimo_v2_flash"), slides=lambda c, i: i > 0 and i % 6 != 0),
        "depth",
        "13 blocks",
    ),
    "KV shared from the first layer of a kind, in Gemma 3n": (
        lambda: overriding(
            shipped("gemma3n_text", layer_types=ALTERNATING), attention=kv_of_the_first_of_its_kind
        ),
        "depth",
        "13 blocks",
    ),
    "an older key that the example's table overrules": (
        lambda: ignoring(shipped("gemma3_text", rope_parameters=TABLES), "rope_local_base_freq"),
        "keys",
        "rope_local_base_freq=",
    ),
    "a scaling's key ignored for one type of layer": (
        lambda: reading(
            shipped("olmo3", layer_types=ALTERNATING[:2], num_hidden_layers=2),
            without_full_layers_attention_factor,
        ),
        "keys",
        "full_attention=",
    ),
    "no default where the reference's is past any depth that runs": (
        lambda: no_window_by_default(shipped("dots1")),
        "defaults",
        "blocks.62.attn.window is None",
    ),
    "a key that acts only on the KV cache ignored": (
        lambda: ignoring(shipped("dory", initializer_range=0.8), "recurrent_kv_cache_mode"),
        "keys",
        '"last_loop", in decoding',
    ),
    "an empty list taken for unset": (
        lambda: misreading(shipped("llama4_text"), "moe_layers", lambda listed: listed or None),
        "keys",
        "moe_layers=[]",
    ),
    "a part that cannot be left out": (
        lambda: misreading(shipped("ernie4_5_moe"), "moe_num_shared_experts", lambda n: n or 1),
        "keys",
        "moe_num_shared_experts=0",
    ),
    "a null that needs all layers of one kind": (
        lambda: reading(shipped("exaone4"), null_window_unread),
        "keys",
        "sliding_window=null",
    ),
    "a derived size rounded down": (
        lambda: reading(shipped("jamba"), rank_rounded_down),
        "depth",
        "uneven sizes",
    ),
    "a derived size that is wrong at the default sizes": (
        lambda: overriding(shipped("lfm2"), mlp_width=always_rounded_up),
        "defaults",
        "w1.weight has the shape",
    ),
    "an option that the wrapper ignores": (
        lambda: overriding(
            shipped("gemma3_text"),
            _no_cap_in_the_wrapper=model_validator(mode="after")(lambda c: c),
        ),
        "wrapper",
        "other constants in gemma3",
    ),
    "a switch ignored at a count of 1": (
        lambda: reading(shipped("qwen3_moe"), one_expert_not_normalised),
        "depth",
        "num_experts_per_tok=1",
    ),
    "its wrapper's config unread": (lambda: without_section(shipped("gemma3_text")), "wrapper", ""),
    "its wrapper's model_type unclaimed": (
        lambda: replace(shipped("qwen3_5_text"), model_types=[]),
        "wrapper",
        "qwen3_5 in model_types",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.sample(
    "KV shared from the first layer of a kind",
    "a refusal that names nothing",
    "a wrong default behind a switch",
    "its wrapper's config unread",
    "half of time_step_limit ignored",
)
def test_a_planted_mistake_is_caught(name, results):
    make, check, words = MISTAKES[name]
    found = results(make(), "prefill", check)
    assert next(found).status == "passed"
    failure = next(result for result in found if result.status == "failed")
    assert words in f"{failure.case} {failure.reason}"


@pytest.mark.parametrize("make", [sharing, mamba2])
@pytest.mark.sample("sharing")
def test_the_ports_without_a_mistake_pass(make, results):
    found = list(results(make(), "prefill", "keys", "defaults", "depth"))
    assert [(r.case, r.reason) for r in found if r.status == "failed"] == []
    keys = Subject(name="", plugin="", results=found).keys
    assert {"num_kv_shared_layers", "time_step_limit"} & set(keys.followed) and not keys.refused


@pytest.mark.slow
def test_a_failure_among_many_changes_names_those_that_it_needs(results):
    wrong = rebuilt(shipped("cohere"), fixed_epsilon_behind_a_switch)
    failure = next(result for result in results(wrong, "depth") if result.status == "failed")
    needed = failure.notes[-1].partition("enough to fail: ")[2]
    assert set(re.findall(r"(\w+)=", needed)) == {"use_qk_norm", "layer_norm_eps"}


@pytest.mark.slow
def test_options_are_combined_with_the_examples_rope_table():
    architecture = shipped("gemma3_text", rope_parameters=TABLES)
    with TinyCheckpoint(architecture, architecture.examples[0], 0) as tiny:
        found = [context.config for _, context in depth.combined(Search([("", tiny)]), 0)]
    assert [config["rope_parameters"] for config in found] == [TABLES, TABLES]


@pytest.mark.slow
def test_an_option_may_be_refused_in_a_wrapper_alone(results):
    def refuse(raw):
        cap = raw.get("text_config", raw).get("final_logit_softcapping")
        if cap and raw.get("model_type") == "gemma3":
            raise ArchzooError("final_logit_softcapping is not supported in gemma3")
        return raw

    found = list(results(reading(shipped("gemma3_text"), refuse), "wrapper"))
    assert {result.status for result in found} == {"passed", "skipped"}
    assert any("not supported in gemma3" in (result.reason or "") for result in found)


@pytest.mark.slow
def test_a_wrong_example_is_blamed_on_no_key(results):
    found = list(
        results(
            misreading(
                shipped("gpt2", layer_norm_epsilon=0.1), "layer_norm_epsilon", lambda eps: eps / 2
            ),
            "keys",
        )
    )
    subject = Subject(name="", plugin="", results=found)
    assert subject.status == "failed" and not subject.keys.failed


@pytest.mark.slow
def test_a_default_config_that_the_reference_cannot_build_is_not_asked_of_the_plugin(results):
    counts = "n_routed_experts", "n_shared_experts", "num_experts_per_tok"
    crashing = with_field(shipped("dots1"), **dict.fromkeys(counts, (int | None, None)))
    found = {result.case: result.status for result in results(crashing, "defaults")}
    assert found["the family's default config"] == "skipped"
    assert found["example 0 without n_shared_experts"] == "skipped"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "listed"),
    [("dory", "recurrent_kv_cache_mode", "refused"), ("olmoe", "sliding_window", "never_mattered")],
)
def test_a_key_of_the_kv_cache_counts_only_if_it_is_the_familys_own(name, key, listed, results):
    found = Subject(
        name="", plugin="", results=list(results(archzoo.architectures()[name], "keys"))
    )
    assert found.status == "passed" and key in getattr(found.keys, listed)


def test_a_crash_as_the_model_is_built_is_never_blamed_on_the_reference(family, results):
    def needs_a_limit(model, c):
        model.lowest = -c.clip_qkv

    example = {"num_experts": 6, "num_experts_per_tok": 2, "clip_qkv": 1.0}
    wrong = rebuilt(family("olmoe", example), needs_a_limit)
    found = next(r for r in results(wrong, "defaults") if "without clip_qkv" in r.case)
    assert found.status == "failed" and "TypeError" in found.reason


@pytest.mark.slow
def test_a_crash_in_drawing_cases_is_a_failure(results):
    (found,) = results(rebuilt(shipped("gpt2"), a_typo_behind_a_switch), "drawn", budget=40)
    assert found.status == "failed" and "AttributeError" in found.reason


@pytest.mark.slow
def test_another_name_for_the_number_of_blocks_makes_no_model_shallow(results):
    found = list(results(archzoo.architectures()["qwen"], "depth"))
    deep = [
        r.case for r in found if not re.search(r"=1(,|$)|uneven", r.case)
    ]  # these need no depth
    assert deep and all("13 blocks" in case for case in deep)
    assert all(r.status == "passed" for r in found)


def test_a_plugin_that_misreads_a_size_is_not_skipped_as_large(results):
    unread = reading(shipped("llama"), lambda raw: raw | {"intermediate_size": 65536})
    (found,) = results(unread, "prefill")
    assert found.status == "failed" and "parameters, and the reference" in found.reason


def test_the_verdict_lists_the_keys_in_every_form(command, registered, tmp_path):
    wrong = ignoring(shipped("gpt2"), "scale_attn_weights")
    registered(with_field(wrong, scale_attn_by_inverse_layer_idx=(Literal[False], False)))
    words = "check", "--plugin", "script", "--check", "keys", "--device", "cpu"
    ran = command(*words, "--html", tmp_path / "page.html")
    keys = command(*words, "--json").json["subjects"][0]["keys"]
    assert ran.status == 1 and {"n_inner", "n_layer", "hidden_size"} < set(keys["followed"])
    assert keys["failed"] == ["scale_attn_weights"]
    assert keys["refused"] == ["scale_attn_by_inverse_layer_idx"]
    assert "reorder_and_upcast_attn" in keys["never_mattered"]
    headings = "followed", "refused", "not followed", "never made to matter"
    page = (tmp_path / "page.html").read_text()
    for heading, names in zip(headings, keys.values(), strict=True):
        assert f"keys {heading}: {', '.join(names)}\n" in ran.out
        assert f'keys {heading}</dt><dd class="config">{", ".join(names)}</dd>' in page


@pytest.mark.slow
def test_a_change_that_the_weights_hide_is_judged_on_others(results, monkeypatch):
    def with_blind_heads(plan, seed, shapes=None):
        tensors = right(plan, seed, shapes)
        return {name: t * ("c_attn.weight" not in name) for name, t in tensors.items()}

    right = random_weights.weights
    monkeypatch.setattr(random_weights, "weights", with_blind_heads)
    wrong = ignoring(shipped("gpt2"), "scale_attn_weights")
    (failure,) = (result for result in results(wrong, "keys") if result.status == "failed")
    assert failure.key == "scale_attn_weights" and "others were drawn" in failure.notes[-1]
