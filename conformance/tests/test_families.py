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
OTHER_PARTS = {
    "bloom": "the reference's sub-layers include their residual add",
    "ergo": "the plugin's adds include a norm",
    "gpt_neox_japanese": "the reference adds a bias outside its attention",
    "longcat_flash": "the reference keeps its sub-layers in lists",
    "rwkv": "its MLP has state, and so counts as attention",
}
"""Where the two sides cut a block differently, a fault is placed only in its block."""


def weight_of(part, block):
    """None if the block lacks that part, as a block of one sub-layer does."""
    attention = [
        list(child.modules())
        for child in block.children()
        if any(isinstance(m, KVLayer | StateLayer) for m in child.modules())
    ]
    inside = attention[0] if attention else []
    found = {
        "attention": [m for m in inside if isinstance(m, RowLinear)],
        "norm": [m for m in block.children() if isinstance(m, Norm)],
        "mlp": [m for m in block.modules() if isinstance(m, Linear) and m not in inside],
    }[part]
    return found[-1].weight if found else None


@pytest.mark.sample(8)
@pytest.mark.parametrize("name", archzoo.architectures())
def test_a_spoilt_weight_is_placed(name):
    if name == "gemma3n_text":
        pytest.skip("the reference stacks its streams before the batch, so it cannot be traced")
    architecture = archzoo.architectures()[name]
    with TinyCheckpoint(architecture, architecture.examples[-1], seed=0) as tiny:
        blocks = testing.module_of(tiny.load(PLAIN)).blocks
        for part in "norm", "attention", "mlp":
            index = next(
                (i for i, b in enumerate(blocks) if i and weight_of(part, b) is not None), 0
            )
            if not index and part == "mlp":  # Mamba has none
                continue
            weight = weight_of(part, blocks[index])
            kept = weight.clone()
            weight.add_(0.01 * torch.randn(weight.shape, generator=torch.manual_seed(0)))
            found = tiny.compare(PLAIN, one_prefill(tiny)).first_divergence
            assert found and found.block == index
            assert found.part == part or name in OTHER_PARTS
            weight.copy_(kept)
