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
PARTS = "norm", "attention", "mlp"
OTHER_PARTS = {
    "bloom": PARTS,  # the reference's sub-layers include their residual add
    "gpt_neox_japanese": PARTS,  # the reference adds a bias outside its attention
    "longcat_flash": PARTS,  # the reference keeps its sub-layers in lists
    "rwkv": PARTS,  # its MLP has state, and so counts as attention
    "xlstm": ("norm", "attention"),  # the reference's class names do not tell its attention
    # The plugin's adds include a norm.
    "ergo": PARTS,
    "muse_spark_text": ("norm", "mlp"),
    # What mixes streams or depths counts as an MLP, and a convolution as attention.
    **dict.fromkeys(["deepseek_v4", "glm5_next_text", "hy_v4"], ("norm", "mlp")),
    **dict.fromkeys(["inkling2_text", "inkling2_loop_text"], PARTS),
    # The plugin's shared block is traced as one part.
    **dict.fromkeys(["zamba", "zamba2"], ("mlp",)),
}
"""Where the two sides cut a block differently, a fault is placed only in its block."""
UNTRACED = {
    "dory": "the reference adds the loop's input between its blocks",
    "gemma3n_text": "the reference stacks its streams before the batch",
}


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
    if name in UNTRACED:
        pytest.skip(UNTRACED[name])
    architecture = archzoo.architectures()[name]
    with TinyCheckpoint(architecture, architecture.examples[-1], seed=0) as tiny:
        blocks = testing.module_of(tiny.load(PLAIN)).blocks
        placed = 0
        for part in PARTS:
            index = next(
                (i for i, b in enumerate(blocks) if i and weight_of(part, b) is not None), 0
            )
            weight = weight_of(part, blocks[index])
            if weight is None or (not index and part == "mlp"):  # as in Mamba, which has no MLP
                continue
            kept = weight.clone()
            weight.add_(0.01 * torch.randn(weight.shape, generator=torch.manual_seed(0)))
            found = tiny.compare(PLAIN, one_prefill(tiny)).first_divergence
            assert found and any(own is weight for own in blocks[found.block].parameters())
            assert found.part == part or part in OTHER_PARTS.get(name, ())
            weight.copy_(kept)
            placed += 1
    assert placed >= 2
