"""What core asks of a `Recurrent`'s kernel, and of a layer's stated heads."""

import pytest
import torch
from torch import nn

from archzoo import ArchzooError, Stream
from archzoo.distributed.group import Group
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.layers import CausalConv, ColumnLinear, Heads, Recurrent, Sharding
from archzoo.layers.parallel.apply import shard
from archzoo.layers.parallel.streams import Sliced
from archzoo.layers.stream import Step
from recurrent_cases import batch_of

HEADS = Heads(4, 2)


class Total(Recurrent):
    def __init__(self, **changes):
        super().__init__((8,))
        self.gain = nn.Parameter(torch.ones(8))
        stated = {"inputs": [[HEADS]], "output": [HEADS], "states": [HEADS]}
        self.sharding = Sharding(**stated | {"parameters": {"gain": HEADS}} | changes)

    def scan(self, x, total):
        y = total + x.cumsum(0)
        return y, y[-1]


class WithKernel(Total):
    def kernel(self, x, pool, batch):
        self.given = pool, batch
        return -x


def run(layer, kernels=False, streams=1):
    backend, x = TorchBackend(), torch.arange(32.0).view(4, 8)
    backend.runs_kernels = kernels
    pools = tuple(torch.zeros(3, *shape) for shape, _ in layer._states())
    batch = batch_of("cpu", [(1, 0, 0)], [(2, -1, 2)], padding=1)
    step = Step(backend, batch, {layer: pools}, torch.float32)
    return x, layer(*[Stream(step, (4, 8), x)] * streams), pools


def test_the_kernel_runs_only_where_triton_does_and_gets_the_pool_itself():
    layer = WithKernel()
    x, y, _ = run(layer)
    assert torch.equal(y.tensor()[2], x[1] + x[2]) and not hasattr(layer, "given")
    x, y, [pool] = run(layer, kernels=True)
    given, batch = layer.given
    assert torch.equal(y.tensor(), -x) and given is pool
    assert [indices.tolist() for indices in batch[:4]] == [
        [0, 1, 3, 3],
        [0, -1, -1],
        [0, 2, -1],
        [1],
    ]
    assert batch.decodes and batch.prefills


@pytest.mark.parametrize("attribute", [4, nn.Identity()], ids=["a size", "a module"])
def test_only_a_method_named_kernel_keeps_cuda_graphs(attribute):
    layer = Total()
    layer.kernel = attribute
    x, y, _ = run(layer, kernels=True)
    assert torch.equal(y.tensor()[2], x[1] + x[2])
    assert WithKernel()._captures and not layer._captures


def test_a_kernel_needs_a_scan_and_returns_the_rows_alone():
    class NoScan(WithKernel):
        scan = Recurrent.scan

    class Pair(Total):
        def kernel(self, x, pool, batch):
            return x, pool

    with pytest.raises(ArchzooError, match="must define scan"):
        run(NoScan(), kernels=True)
    with pytest.raises(ArchzooError, match=r"Pair\.kernel must return the output \[4, width\]"):
        run(Pair(), kernels=True)


@pytest.mark.parametrize(("ranks", "columns"), [(2, slice(4, 8)), (8, slice(0, 2))])
def test_rank_one_gets_its_own_heads_of_everything(ranks, columns):
    layer = Total()
    shard(layer, Group(1, ranks))
    x, y, [pool] = run(layer)
    assert isinstance(y, Sliced) and y.shape == (4, 8)
    assert torch.equal(y.shard[2], (x[1] + x[2])[columns]) and torch.equal(pool[2], y.shard[2])
    assert layer.gain.shape == pool.shape[1:]


def sharded(layer, ranks=2):
    shard(layer, Group(0, ranks))
    return layer


GATE = {"gate": 4, "up": 4}
MISTAKES = {
    "cannot be 0 heads": lambda: Heads(0, 4),
    "ColumnLinear's output has size 6, but its heads are 4 x 2": lambda: ColumnLinear(
        4, 6, heads=[HEADS]
    ),
    "same heads for both": lambda: ColumnLinear(4, GATE, act="silu", gated=True, heads=[HEADS]),
    "CausalConv's output has size 6": lambda: CausalConv(6, 4, heads=[HEADS]),
    "has 1 inputs, but it was given 2": lambda: run(Total(), streams=2),
    "Total's input has size 8, but its heads are 3 x 2": lambda: run(Total(inputs=[[Heads(3, 2)]])),
    "Total's output has size 8": lambda: run(Total(output=[Heads(4)])),
    "gave 4 columns, but this rank's heads have 2": lambda: run(sharded(Total(output=[Heads(4)]))),
    "has 0 states, but it keeps 1": lambda: sharded(Total(states=[])),
    "first axis of Total's state has size 8": lambda: sharded(Total(states=[Heads(4)])),
    "no parameter 'bias'": lambda: sharded(Total(parameters={"bias": HEADS})),
    "first axis of Total.gain has size 8": lambda: sharded(Total(parameters={"gain": Heads(2)})),
    "cannot split this model's 4 heads or groups": lambda: sharded(Total(), 3),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_heads_that_do_not_fit_are_refused(words):
    with pytest.raises(ArchzooError, match=words):
        MISTAKES[words]()
