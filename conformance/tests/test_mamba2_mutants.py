"""Faults in a `Recurrent`'s kernel, in its sharding and in ungated experts must be caught."""

from dataclasses import replace

import pytest
import torch

import archzoo
from archzoo import testing
from archzoo.layers import Experts
from archzoo.layers.parallel import sharding
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint
from archzoo_nemotron.mamba2 import GroupedRMSNorm, SelectiveScan
from tensor_ranks import Threads, everywhere


def nemotron(index=0, **changes):
    architecture = archzoo.architectures()["nemotron_h"]
    return replace(architecture, examples=[{**architecture.examples[index], **changes}])


def by_scan(layer, xbc, zdt, pool, batch):
    """A right kernel in torch, which is faster than Triton's interpreter."""
    out, starts = torch.zeros_like(zdt[:, : -len(layer.D)]), batch.row_starts.tolist()
    for s, (source, target) in enumerate(zip(batch.states_in, batch.states_out, strict=True)):
        if starts[s] < starts[s + 1]:
            rows, old = (
                slice(*starts[s : s + 2]),
                pool[source] if source >= 0 else torch.zeros_like(pool[0]),
            )
            out[rows], pool[target] = layer.scan(xbc[rows], zdt[rows], old)
    return out


def with_batch(edit):
    return lambda layer, *args: by_scan(layer, *args[:-1], args[-1]._replace(**edit(args[-1])))


def forgets_to_store(layer, xbc, zdt, pool, batch):
    return by_scan(layer, xbc, zdt, pool.clone(), batch)


def stores_for_padding(layer, xbc, zdt, pool, batch):
    pool[batch.states_out[batch.states_out < 0]] = 0
    return by_scan(layer, xbc, zdt, pool, batch)


def clears_its_source(layer, xbc, zdt, pool, batch):
    y = by_scan(layer, xbc, zdt, pool, batch)
    pool[batch.states_in[(batch.states_in >= 0) & (batch.states_in != batch.states_out)]] = 0
    return y


def multiplies_padding_by_zero(layer, xbc, *rest):
    return by_scan(layer, xbc + 0 * xbc[-1], *rest)


WRONG, STRAY = "blocks.0.mixer.ssm does not compute", "writes to a slot that is not in states_out"
KERNELS = {
    "right": (by_scan, None),
    "forgets to store": (forgets_to_store, WRONG),
    "never starts from zeros": (with_batch(lambda b: {"states_in": b.states_in.clamp(0)}), WRONG),
    "reads its target": (
        with_batch(lambda b: {"states_in": b.states_out.where(b.states_in >= 0, -1)}),
        WRONG,
    ),
    "stores for padding": (stores_for_padding, STRAY),
    "clears its source": (clears_its_source, STRAY),
    "multiplies padding by zero": (multiplies_padding_by_zero, WRONG),
}


@pytest.mark.sample("right", "reads its target")
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_held_to_its_scan(name, results, monkeypatch):
    pytest.importorskip("triton")
    kernel, reason = KERNELS[name]
    monkeypatch.setattr(SelectiveScan, "kernel", kernel)
    monkeypatch.setattr(SelectiveScan, "deterministic_kernel", False)
    monkeypatch.delattr(GroupedRMSNorm, "kernel")
    found = next(results(nemotron(), "kernels"))
    assert found.status == ("passed" if reason is None else "failed"), found
    assert reason is None or reason in found.reason


def ungated_experts_lose_the_square(patch):
    build = Experts.__init__
    patch.setattr(Experts, "__init__", lambda *args, **keys: build(*args, **keys | {"act": "relu"}))


def the_router_reads_another_stream(patch):
    run = Experts.forward
    patch.setattr(Experts, "forward", lambda layer, x, route: run(layer, x, x))


@pytest.mark.parametrize(
    "mutate", [ungated_experts_lose_the_square, the_router_reads_another_stream]
)
def test_a_fault_in_the_experts_is_caught_and_placed(mutate, results, monkeypatch):
    architecture = nemotron(1, moe_latent_size=64)
    assert next(results(architecture, "prefill")).status == "passed"
    mutate(monkeypatch)
    found = next(results(architecture, "prefill"))
    assert (found.status, found.first_divergence.block) == ("failed", 1), found


def test_ranks_that_hold_another_ranks_group_give_other_logits(monkeypatch):
    def logits(model):
        testing.poison_cache(model)
        return model.logits([list(range(20))])[0]

    def swapped(parts, sharder):
        partition = right(parts, sharder)
        if len(parts) == 3:  # [x | b | c]
            first, second, third = partition.spans
            vars(partition)["spans"] = [first, second._replace(whole=range(96, 112)), third]
        return partition

    architecture, right = nemotron(), sharding.partition_of
    with TinyCheckpoint(architecture, architecture.examples[0], seed=0) as tiny:
        alone, split = (everywhere(Threads(), count, tiny.folder, logits) for count in (1, 2))
        torch.testing.assert_close(split, alone, atol=1e-4, rtol=0)
        for module in "linear", "recurrent", "parallel.sharding":
            monkeypatch.setattr(f"archzoo.layers.{module}.partition_of", swapped)
        assert (everywhere(Threads(), 2, tiny.folder, logits) - alone).abs().max() > 1e-2
