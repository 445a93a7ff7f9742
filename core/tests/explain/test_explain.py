import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import archzoo
import tiny_models
from archzoo import Op, WeightMap
from archzoo.checkpoint.source import Source
from archzoo.distributed import world
from archzoo.distributed.group import Gloo
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.engine.kv_cache.page_hashes import PageHasher
from archzoo.engine.kv_cache.page_tables import PageTables
from archzoo.engine.scheduler import Scheduler
from archzoo.explain.report import Placement, explain
from archzoo.kernels.cpu.backend import CpuBackend
from archzoo.layers.module import held_bytes
from archzoo.loader.blueprint import Blueprint
from archzoo.testing import module_of
from archzoo_llama.llama import LLAMA, LlamaForCausalLM
from engine_watch import sequence_of
from tensor_ranks import Threads

SHAPES = Path(__file__).parents[3] / "benchmarks/shapes"
ATTENTION = "rotary + cache write + attention"
LLAMA_BLOCK = [
    "attn_norm + attn.qkv",
    ATTENTION,
    "attn.o + add",
    "mlp_norm + mlp.gate_up + silu",
    "mlp.down + add",
]
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "olmo2": {},
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
}


def explained(folder, dtype="auto", plugin=None):
    return explain(Source(folder), plugin, dtype, None)


def test_a_config_is_all_that_it_needs(tmp_path, reference):
    reference.config.save_pretrained(tmp_path)
    found = explained(tmp_path, "bfloat16")
    assert [(stage.blocks, stage.launches) for stage in found.schedule] == [
        ([0, 1], LLAMA_BLOCK),
        ([], ["embed", "rotary table", "norm + head"]),
    ]
    assert found.launches_per_token == 13
    assert "blocks 0-1: LlamaBlock" in found.layers
    keys = Placement(("blocks.{i}.attn.k.weight",), ("model.layers.{i}.self_attn.k_proj.weight",))
    assert keys in found.weight_map
    assert "initializer_range" in found.ignored_keys
    assert not {"hidden_size", "rope_parameters"} & set(found.ignored_keys)
    cached = reference(torch.tensor([[3]])).past_key_values.layers
    assert found.memory.cache_bytes_per_token == sum(4 * layer.keys.numel() for layer in cached)
    assert found.memory.weight_bytes == 2 * reference.num_parameters()


def test_the_weight_map_shows_alternatives_with_placeholders(checkpoint):
    old = LLAMA.weights
    block = old.block | {"mlp_norm": ["ln.1", "norm"]}
    weights = WeightMap(old.model, blocks=["h.{i}", "v1.layers.{i}"], block=block)
    found = explained(checkpoint, plugin=replace(LLAMA, weights=weights))
    stored = [row.stored for row in found.weight_map if "mlp_norm" in row.ours[0]]
    assert stored == [("h.{i}.ln.1.weight", "v1.layers.{i}.norm.weight")]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_schedule_counts_the_calls_of_a_real_step(tmp_path, monkeypatch, family):
    reference = tiny_models.save(tmp_path, model_type=family, **FAMILIES[family])
    found, model, calls = explained(tmp_path), archzoo.load(tmp_path, "cpu"), []
    for name in [
        "embed",
        "in_proj",
        "out_proj",
        "add_norm",
        "rotation",
        "attention",
        "route",
        "experts",
    ]:
        monkeypatch.setattr(CpuBackend, name, noting(calls, name, getattr(CpuBackend, name)))
    model.generate([[3]], 1)
    assert found.launches_per_token == len(calls) + calls.count("experts")
    assert [stage.blocks for stage in found.schedule] == [[0, 1], []]
    assert found.memory.parameters == reference.num_parameters()


def noting(calls, name, method):
    return lambda *args, **options: calls.append(name) or method(*args, **options)


class Squash(Op):
    def reference(self, x):
        return x.tanh() * 2


def with_last_block_ending_in(ending):
    class Family(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            plain = self.blocks[-1].forward
            self.blocks[-1].forward = lambda h: ending(plain(h))

    return replace(LLAMA, entry_class=Family)


def test_a_plugins_own_operations_are_counted_in_their_block(checkpoint):
    plugin = with_last_block_ending_in(lambda h: Squash()(h.like(torch.sin(h)[:, :] * 2)))
    first, last, _ = explained(checkpoint, plugin=plugin).schedule
    assert first.launches == LLAMA_BLOCK
    assert last.launches == [*LLAMA_BLOCK, "torch: sin", "torch: mul", "op: Squash"]


def test_a_forward_that_reads_values_has_no_schedule_but_all_the_rest(checkpoint):
    plugin = with_last_block_ending_in(lambda h: h * h.tensor().max().item())
    found = explained(checkpoint, plugin=plugin)
    assert (found.schedule, found.launches_per_token) == ([], None)
    assert "real values" in found.schedule_error and found.weight_map


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_what_a_rank_holds_and_sends_is_what_it_does_in_a_real_step(tmp_path, monkeypatch, family):
    """Between two ranks, an all-reduce and an all-gather each send the tensor's size."""
    tiny_models.save(tmp_path, model_type=family, num_hidden_layers=3, **FAMILIES[family])
    sent = defaultdict(list)

    def counted(method):
        def call(group, tensor, *rest):
            if tensor.dtype == torch.float32:
                sent[world.current().rank].append((method.__name__, tensor.nbytes))
            return method(group, tensor, *rest)

        return call

    def run():
        split = {"tensor_parallel": 2, "pipeline_parallel": 2}
        with archzoo.load(tmp_path, "cpu", cache_tokens=64, **split) as model:
            model.generate([[3]], 1)
            return held_bytes(module_of(model)), model._engine.runner.kv_cache.nbytes // 64

    for method in Gloo.all_reduce, Gloo.all_gather, Gloo.send:
        monkeypatch.setattr(Gloo, method.__name__, counted(method))
    held = Threads().run(run, count=4)
    stages = explain(Source(tmp_path), None, "float32", None, 2, 2).ranks
    assert [(stage.ranks, stage.blocks) for stage in stages] == [([0, 1], [0, 1]), ([2, 3], [2])]
    for stage in stages:
        for rank in stage.ranks:
            assert held[rank] == (stage.weight_bytes, stage.cache_bytes_per_token)
            assert sum(size for _, size in sent[rank]) == stage.sent_bytes_per_token
            assert sum(name != "send" for name, _ in sent[rank]) == stage.collectives_per_token


def test_the_command_shows_a_tp_size_or_says_which_would_work(run):
    status, out, _ = run("explain", SHAPES / "llama-1b", "--tensor-parallel", 2)
    assert status == 0 and re.search(r"0-1 +0-15 +1\.2 GB +16\.4 kB +0 bytes +34 ", out)
    for option, count, words in ("tensor", 3, "1, 2, 4"), ("pipeline", 17, "1 to 16"):
        status, _, err = run("explain", SHAPES / "llama-1b", f"--{option}-parallel", count)
        assert status == 2 and words in err
    assert "positive" in run("explain", SHAPES / "llama-1b", "--tensor-parallel", 0)[2]


def test_gpt_oss_at_32000_tokens_holds_little_more_than_half_a_full_cache():
    source = Source(SHAPES / "gpt-oss-20b")
    memory, full = explain(source, None, "auto", 32000).memory, 32000 * 24 * 2 * 8 * 64 * 2
    assert memory.cache_bytes_per_token * 32000 == full
    assert memory.request_bytes <= 0.55 * full
    # The scheduler brings a request that far with no more pages than that.
    plan = CachePlan(Blueprint.read(source, None).module, torch.bfloat16, 32000)
    tables = PageTables(memory.request_bytes // plan.nbytes(64, 0), 64, plan.windows)
    scheduler = Scheduler(tables, PageHasher(64, []), max_batch_tokens=8192)
    scheduler.restart([seq := sequence_of(32000, new=1)])
    while seq.computed < 32000:
        assert scheduler.plan().prefills
