"""A layer with a KV cache or recurrent state runs once in a forward pass; others may be shared."""

import pytest
import torch

from archzoo import CausalLM, Module, Stream, layers
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.errors import Unsupported
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.layers.stream import Step
from archzoo.loader.params import slices_of
from attention_cases import PAGE, PAGES, batch_of

CPU, WIDTH = torch.device("cpu"), 8
MLA_SIZES = {"kv_rank": 4, "plain_dim": 2, "rotary_dim": 2, "value_dim": 2}
STATEFUL = {
    "Attention": lambda: layers.Attention(WIDTH, 2),
    "LatentAttention": lambda: layers.LatentAttention(
        WIDTH, 2, rotary=layers.Rotary(layers.RopeSpec()), **MLA_SIZES
    ),
    "CausalConv": lambda: layers.CausalConv(WIDTH, 2),
    "GatedDeltaNet": lambda: layers.GatedDeltaNet(WIDTH, 2, key_dim=2, value_dim=2),
}


class Block(Module):
    def __init__(self, *parts):
        super().__init__()
        self.parts = torch.nn.ModuleList(parts)

    def forward(self, h):
        for part in self.parts:
            h = h + part(h)
        return h


def model_of(*blocks):
    ends = {"embed": layers.Embedding(4, WIDTH), "head": layers.Head(WIDTH, 4)}
    return CausalLM(blocks=blocks, norm=None, **ends)


def forward(model):
    for weight in model.to_empty(device=CPU).parameters():
        weight.fill_(0.1)
    for buffer in model.buffers():
        buffer.fill_(1)
    batch, _ = batch_of(CPU, [], [(0, 3)], padded=False)
    caches = CachePlan(model, torch.float32, 8).allocate(PAGES * PAGE, 1, CPU)
    step = Step(TorchBackend(), batch, caches, torch.float32)
    return model(Stream(step, (3,), batch.device.positions)).tensor()


@pytest.mark.parametrize("name", STATEFUL)
def test_a_block_listed_twice_is_refused_when_the_model_is_built(name):
    block = Block(STATEFUL[name]())
    with pytest.raises(Unsupported, match=rf"^{name} blocks\.0\.parts\.0 .* again as block 2"):
        model_of(block, Block(), block)


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("one_block", [True, False])
def test_a_second_call_in_a_forward_pass_is_refused(name, one_block):
    layer = STATEFUL[name]()
    blocks = [Block(layer, layer)] if one_block else [Block(layer), Block(layer)]
    with pytest.raises(Unsupported, match=r"blocks\.0\.parts\.0\S* ran twice"):
        forward(model_of(*blocks))


@pytest.mark.parametrize("stage", [range(1), range(1, 2)])
def test_every_pipeline_stage_refuses_a_layer_that_another_also_runs(stage):
    layer = STATEFUL["Attention"]()
    with pytest.raises(Unsupported, match=r"Attention blocks\.0\.parts\.0 is in 2 blocks"):
        model_of(Block(layer), Block(layer))._keep(stage)


@pytest.mark.parametrize("name", STATEFUL)
def test_a_looped_block_has_no_weights_of_its_own_and_gives_what_a_copy_gives(name):
    block = Block(STATEFUL[name]())
    looping = model_of(block, layers.looped(block))
    assert len(list(looping.blocks.parameters())) == len(list(block.parameters()))
    assert not any(slot.name.startswith("blocks.1") for slot in slices_of(looping))
    assert torch.equal(
        forward(looping), forward(model_of(*(Block(STATEFUL[name]()) for _ in "ab")))
    )


def test_a_layer_that_reads_another_s_keys_is_not_looped():
    with pytest.raises(Unsupported, match="kv_from cannot be looped"):
        layers.looped(Block(layers.Attention(WIDTH, 2, kv_from=STATEFUL["Attention"]())))


def test_a_shared_mlp_and_norm_give_what_copies_give():
    def stateless():
        return Block(layers.RMSNorm(WIDTH, 1e-5), layers.MLP(WIDTH, 3))

    def result(first, second):
        return forward(model_of(first, Block(STATEFUL["Attention"]()), second))

    shared = stateless()
    assert torch.equal(result(shared, shared), result(stateless(), stateless()))
