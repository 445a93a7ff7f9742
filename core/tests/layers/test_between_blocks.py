"""Mistakes with `kv_from` and `Carry` are refused by name."""

import pytest
import torch

from archzoo import ArchzooError, Carry, CausalLM, Module, Stream
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.layers import Embedding, Head, PagedAttention, RMSNorm
from archzoo.layers.stream import Step
from attention_cases import PAGE, PAGES, batch_of

CPU = torch.device("cpu")


class Holder(Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)


def model_of(*blocks):
    return CausalLM(embed=Embedding(8, 8), blocks=blocks, norm=None, head=Head(8, 8))


def stream(width, caches=None):
    batch, _ = batch_of(CPU, [], [(0, 3)], padded=False)
    step = Step(TorchBackend(), batch, caches or {}, torch.float32)
    return Stream(step, (3, width), torch.ones(3, width))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_heads": 1, "window": 4}, "1 KV heads of 8 cannot take kv_from a layer with 2 of 8"),
        ({"window": 5}, "window=5 cannot take kv_from a layer that keeps only a window of 4"),
        ({}, "window=None cannot take kv_from"),
        ({"window": 4, "qk_norm": RMSNorm.over_all_heads(1e-6)}, "QK norm over all heads"),
        ({"window": 4, "value_dim": 4}, "kv_from has values of 8, not 4"),
        (
            {"kv_from": None, "value_dim": 4, "k_as_v": True},
            "k_as_v needs values of the keys' size",
        ),
        ({"value_dim": 513}, "value_dim is 513"),
        ({"kv_from": 0}, "kv_from takes an attention layer, not int"),
        ({"v_norm_eps": -1.0}, "epsilon cannot be -1"),
    ],
)
def test_a_reader_must_fit_its_source(options, cause):
    source = PagedAttention(4, 8, kv_heads=2, window=4)
    with pytest.raises(ArchzooError, match=cause):
        PagedAttention(4, 8, **{"kv_from": source} | options)


def test_the_source_comes_first():
    source = PagedAttention(1, 8)
    reader = PagedAttention(1, 8, kv_from=source)
    for blocks in [Holder(reader)], [Holder(reader), Holder(source)]:
        with pytest.raises(ArchzooError, match="kv_from must be in this or an earlier block"):
            model_of(*blocks)
    plan = CachePlan(model_of(Holder(reader, source)), torch.float32, 8)
    with pytest.raises(ArchzooError, match=r"layers\.0 ran before blocks\.0\.layers\.1"):
        reader(stream(8, plan.allocate(PAGES * PAGE, 0, CPU)))


def test_a_carry_holds_a_value_of_its_width_for_one_pass():
    carry, h = Carry(4), stream(4)
    carry.put(h * 3)
    assert carry.get(h).tensor().tolist() == [[3.0] * 4] * 3
    with pytest.raises(ArchzooError, match="read before any value was put"):
        carry.get(stream(4))
    with pytest.raises(ArchzooError, match="width 4, not 5"):
        carry.put(stream(5))
    with pytest.raises(ArchzooError, match="cannot have the width 0"):
        Carry(0)
