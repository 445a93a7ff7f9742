"""Layers on several ranks, against transformers, and what the ranks hold and exchange."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import archzoo
import tiny_models
from archzoo import Architecture, ArchzooError, CausalLM, Module, Op, Stored, WeightMap, layers
from archzoo.checkpoint.source import Source
from archzoo.distributed.group import Gloo, Group
from archzoo.layers.parallel.apply import shard
from archzoo.loader.allocate import weight_bytes
from archzoo.loader.blueprint import Blueprint
from tensor_ranks import Threads, assert_outputs, everywhere, in_any_batch, outputs
from tiny_models import close, logits_of, tokens

IDS = [*tokens(19), 320]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 3}
GPT_OSS = {"model_type": "gpt_oss", "head_dim": 8, "sliding_window": 8, **EXPERTS}
FAMILIES = {
    "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "a norm over all heads": {"model_type": "olmo2"},
    "a gain for each head": {"model_type": "cohere", "use_qk_norm": True},
    "experts by width": GPT_OSS,
    "experts by expert": GPT_OSS | {"intermediate_size": 25, "experts_implementation": "eager"},
}


def stored(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)
def test_two_processes_and_more_ranks_than_kv_heads(tmp_path, local_ranks, config):
    """The vocabulary of 321 needs padding, and its last token is in the prompt."""
    reference, weights = tiny_models.save(tmp_path, vocab_size=321, **config), stored(tmp_path)
    for ranks, count in (local_ranks, 2), (Threads(), 4):
        found = everywhere(ranks, count, tmp_path, outputs, IDS, list(weights))
        assert_outputs(found, reference, IDS, weights)


def test_new_weights_tables_and_input_vectors(tmp_path):
    """InternLM's and NeoX's layout: q, k and v take turns."""
    config = {"model_type": "gpt_neox", "vocab_size": 321}
    tiny_models.save(tmp_path, **config)
    trained = tiny_models.save(tmp_path / "trained", seed=1, **config)
    ends = trained.get_input_embeddings().weight, trained.get_output_embeddings().weight

    def work(model):
        model.update_weights(stored(tmp_path / "trained"))
        found = [model.logits([IDS])[0], model.logits([ends[0][IDS]])[0]]
        found += model.get_embed_and_head()
        model.set_embed_and_head(ends[1], ends[1])
        return *found, model.logits([IDS])[0]

    by_id, by_vector, embed, head, tied = everywhere(Threads(), 2, tmp_path, work)
    close(by_id, logits_of(trained, IDS))
    close(by_vector, logits_of(trained, IDS))
    assert torch.equal(embed, ends[0]) and torch.equal(head, ends[1])
    ends[0].copy_(ends[1])
    close(tied, logits_of(trained, IDS))


class Mixer(Op):
    def reference(self, x):
        return x.flip(-1) * x.softmax(-1)


class HomeMade(Module):
    """What a plugin may put between core's layers, none of it aware of ranks."""

    def __init__(self):
        super().__init__()
        mask = torch.rand(4, 16, 16, generator=torch.Generator().manual_seed(0)) < 0.5
        mask |= torch.eye(16, dtype=torch.bool)
        scoring = layers.Scoring(slopes=torch.arange(4) / 4, block_mask=mask, block_size=2)
        self.qkv = layers.ColumnLinear(32, 48)
        self.attn = layers.PagedAttention(4, 8, kv_heads=1, scoring=scoring, sinks=True)
        self.o = layers.RowLinear(32, 32, bias=True)
        self.both = layers.ColumnLinear(32, {"first": 12, "second": 24})
        self.other = layers.ColumnLinear(32, 36, bias=True)
        self.gate = layers.ColumnLinear(32, 1)
        self.mixer, self.norm = Mixer(), layers.RMSNorm(36, 1e-5)
        self.down = layers.RowLinear(36, 32)
        self.narrow, self.widen = layers.ColumnLinear(32, 7), layers.RowLinear(7, 32, bias=True)

    def forward(self, h):
        a = self.o(self.attn(self.qkv(h)))
        both, other = self.both(h), self.other(h)
        b = self.down(other * other * self.gate(h) * 0.1 + self.mixer(both))
        c = self.down(self.norm(both * other * torch.sigmoid(other)))
        early = (h + a) * 0.5 - b
        late = early + self.widen(self.narrow(h)) + 0.3 * (c + c)
        return h.like(torch.tanh(late) + torch.tanh(early)) + a * torch.sigmoid(self.gate(h))


class HomeMadeForCausalLM(CausalLM):
    def __init__(self, config):
        embed, head = layers.Embedding(10, 32), layers.Head(32, 10, bias=True)
        super().__init__(embed=embed, blocks=[HomeMade()], norm=None, head=head)


def test_a_plugin_needs_no_code_of_its_own(tmp_path):
    """Its three turns of `first` and `second` fit no rank's share, and some ranks get no token."""
    names = "{qkv,o,other,gate,norm,down,narrow,widen}"
    block = {names: "{}", "attn.sinks": "sinks", "{first,second}": Stored("both", groups=3)}
    plugin = Architecture(
        entry_class=HomeMadeForCausalLM,
        config=archzoo.Config,
        weights=WeightMap({"{embed,head}": "{}"}, blocks="layers.{i}", block=block),
        model_type="home_made",
        examples=[{}],
    )
    (tmp_path / "config.json").write_text('{"model_type": "home_made"}')
    with archzoo.load(tmp_path, "cpu", plugin=plugin, random_weights=True) as model:
        shapes = {name: model.get_weight(name).shape for name in model._parts.weights._bindings}
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) / 3 for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    ids = [token % 10 for token in IDS]
    with archzoo.load(tmp_path, "cpu", plugin=plugin) as model:
        alone = outputs(model, ids, weights)
    for count in 2, 4:
        found = everywhere(Threads(), count, tmp_path, outputs, ids, weights, plugin=plugin)
        torch.testing.assert_close(found, alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "per_block"),
    [
        ({}, 2),
        ({"model_type": "gptj", "rotary_dim": 4}, 1),
        ({"model_type": "gpt_neox"}, 1),
        ({"model_type": "granite", "residual_multiplier": 0.5}, 2),
        ({"model_type": "olmo2"}, 3),
        ({"model_type": "qwen2_moe", "num_experts": 4, "moe_intermediate_size": 16}, 2),
    ],
    ids=["llama", "gptj", "neox", "scaled branches", "olmo2", "shared expert"],
)
def test_the_collectives_of_a_step(tmp_path, monkeypatch, config, per_block):
    """Beside the blocks', there is one all-reduce for the embedding, and the logits' all-gather."""
    config = {"model_type": "llama", **tiny_models.SIZES, **config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    calls = []

    def counted(method, group, tensor):
        if group.rank == 0 and tensor.is_floating_point():
            calls.append(method.__name__)
        return method(group, tensor)

    for method in Gloo.all_reduce, Gloo.all_gather:
        spy = partial(counted, method)
        monkeypatch.setattr(Gloo, method.__name__, lambda *both, spy=spy: spy(*both))
    work = lambda model: model.generate([IDS[:5]], 2)[0].token_ids  # noqa: E731
    everywhere(Threads(), 2, tmp_path, work, random_weights=True)
    assert calls == (["all_reduce"] * (1 + 2 * per_block) + ["all_gather"]) * 2


def test_deterministic_ranks_are_batch_invariant(tmp_path):
    config = {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2}
    reference = tiny_models.save(tmp_path, num_hidden_layers=1, **config)
    ids = tokens(9)
    options = {"deterministic": True, "max_batch_tokens": 16}
    alone, beside = everywhere(Threads(), 4, tmp_path, in_any_batch, ids, **options)
    assert torch.equal(alone, beside)
    close(alone, logits_of(reference, ids))


@pytest.mark.parametrize(
    ("config", "ranks", "words"),
    [
        ({}, 3, "4 attention heads; the splits that work are 1, 2, 4$"),
        ({"intermediate_size": 50}, 4, "50 feed-forward units; the splits that work are 1, 2$"),
        (
            {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 3},
            2,
            "3 key/value heads; the splits that work are 1, 3, 6, 12$",
        ),
        (
            {"model_type": "mixtral", "num_local_experts": 6, "intermediate_size": 25},
            4,
            "6 experts of width 25; the splits that work are 1, 2$",
        ),
    ],
    ids=["heads", "width", "kv heads", "experts"],
)
def test_an_uneven_tp_size_is_refused_from_the_config_alone(tmp_path, config, ranks, words):
    config = {"model_type": "llama", **tiny_models.SIZES, **config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ArchzooError, match=words):
        archzoo.load(tmp_path, "cpu", tensor_parallel=ranks)


def test_each_of_two_ranks_holds_about_half_of_llama_8b():
    source, sizes = Source(Path(__file__).parents[3] / "benchmarks/shapes/llama-8b"), []
    for group in Group(), Group(0, 2), Group(1, 2):
        module = Blueprint.read(source, None).module
        shard(module, group)
        sizes.append(weight_bytes(module, torch.bfloat16))
    whole, *halves = sizes
    assert whole == 2 * 8_030_261_248
    assert all(0.5 * whole <= half <= 0.501 * whole for half in halves)
