"""Tensor-parallel ranks for tests, and the work that they are given."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch.distributed import HashStore

import archzoo
from archzoo.distributed import world
from archzoo.distributed.group import Nccl
from tiny_models import logits_of, tokens


class Threads:
    """As `LocalRanks`, over gloo too, but with nothing to start or to pickle."""

    def run(self, function, *arguments, count):
        store, local = HashStore(), threading.local()

        def rank(number):
            local.world = world.World(store, number, count, number)
            return function(*arguments)

        current = mock.patch.object(world, "current", lambda: local.world)
        with current, ThreadPoolExecutor(count) as pool:
            return list(pool.map(rank, range(count)))


def everywhere(ranks, count, source, work, *arguments, **options):
    """What `work(model, *arguments)` gives, which must be the same bits on every rank."""
    options = {"device": "cpu", "cache_tokens": 512, "tensor_parallel": count} | options
    first, *others = ranks.run(_loaded, source, options, work, arguments, count=count)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return first


def _loaded(source, options, work, arguments):
    with archzoo.load(source, **options) as model:
        return work(model, *arguments)


class AsMachines:
    """Ranks that NCCL takes for separate machines, so that it lets them share a GPU."""

    def __init__(self, ranks):
        self.ranks = ranks

    def run(self, function, *arguments, count):
        return self.ranks.run(_as_machine, function, arguments, count=count)


def _as_machine(function, arguments):
    settings = {"NCCL_HOSTID": f"rank{world.current().rank}", "NCCL_IB_DISABLE": "1"}
    with mock.patch.dict(os.environ, settings):
        return function(*arguments)


def outputs(model, ids, names=()):
    """Logits of a prompt, what four steps of decoding give after it, and some weights."""
    [new] = model.generate([ids], 4, ignore_eos=True, logprobs=True)
    weights = {name: model.get_weight(name).cpu() for name in names}
    return model.logits([ids])[0].cpu(), new.token_ids, new.logprobs, weights


def outputs_under_graphs(model, ids):
    found = outputs(model, ids)
    assert model._engine.runner.graphs.captured
    with model.intercept(1, lambda h, span: h.clone()):  # under TP, between pieces of a graph
        assert model.generate([ids], 4, ignore_eos=True)[0].token_ids == found[1]
    return found


def outputs_over_nccl(model, ids):
    assert Nccl in (type(model._coordinator.tensor), type(model._coordinator.pipeline))
    return outputs_under_graphs(model, ids)


def in_any_batch(model, ids):
    """A prompt's logits alone, and between two others."""
    return model.logits([ids])[0].cpu(), model.logits([tokens(14, 1), ids, tokens(3, 2)])[1].cpu()


def assert_outputs(found, reference, ids, weights=None, tolerance=1e-4):
    """`outputs` against a transformers model, and against the weights that were asked for."""
    logits, new, logprobs, held = found
    rows = logits_of(reference, ids + new)
    torch.testing.assert_close(logits, rows[: len(ids)], atol=tolerance, rtol=0)
    rows = rows[len(ids) - 1 : -1].log_softmax(-1)
    chosen = rows.gather(1, torch.tensor(new)[:, None])[:, 0]
    for wanted in rows.amax(-1), torch.tensor(logprobs):
        torch.testing.assert_close(chosen, wanted, atol=tolerance, rtol=0)
    torch.testing.assert_close(held, weights or {}, rtol=3e-7, atol=0)
