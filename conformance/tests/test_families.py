"""Faults are placed rightly whatever the reference calls its blocks and parts."""

import pytest
import torch

import archzoo
from archzoo import testing
from archzoo.layers.linear import Linear, RowLinear
from archzoo.layers.norm import Norm
from archzoo.layers.stateful import KVLayer, StateLayer
from archzoo_conformance.checks.variants import one_prefill
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")


def weight_of(part, block):
    attention = next(
        child
        for child in block.children()
        if any(isinstance(m, KVLayer | StateLayer) for m in child.modules())
    )
    if part == "attention":
        return [m for m in attention.modules() if isinstance(m, RowLinear)][-1].weight
    if part == "norm":
        return [m for m in block.children() if isinstance(m, Norm)][-1].weight
    inside = set(attention.modules())
    return [m for m in block.modules() if isinstance(m, Linear) and m not in inside][-1].weight


@pytest.mark.parametrize("name", archzoo.architectures())
def test_a_spoilt_weight_is_placed(name):
    architecture = archzoo.architectures()[name]
    with TinyCheckpoint(architecture, architecture.examples[-1], seed=0) as tiny:
        block = testing.module_of(tiny.load(PLAIN)).blocks[1]
        for part in "norm", "attention", "mlp":
            weight = weight_of(part, block)
            kept = weight.clone()
            weight.add_(0.01 * torch.randn(weight.shape, generator=torch.manual_seed(0)))
            found = tiny.compare(PLAIN, one_prefill(tiny)).first_divergence
            assert found and (found.block, found.part) == (1, part)
            weight.copy_(kept)
