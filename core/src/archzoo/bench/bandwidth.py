"""The ceiling on decoding: the bytes that a step must read, and how fast the device reads."""

import time
from collections.abc import Callable

import torch
from torch import nn

from archzoo.bench.workloads import Workload
from archzoo.engine.kv_cache.layout import layers_of, state_bytes, token_bytes
from archzoo.kernels.backend import Backend
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Embedding
from archzoo.layers.indexer import keys_read
from archzoo.layers.module import held_bytes
from archzoo.layers.moe import Experts
from archzoo.layers.paged import TokenCache
from archzoo.layers.stateful import KVLayer, StateLayer


def read_bandwidth(device: torch.device, backend: Backend) -> float:
    """Bytes a second: the faster of a plain sum and a one-row product, over a large buffer."""
    on_gpu = device.type == "cuda"
    size = min(4 << 30, torch.cuda.mem_get_info(device)[0] // 2) if on_gpu else 512 << 20
    dtype = torch.bfloat16 if on_gpu else torch.float32
    matrix = torch.empty(size // dtype.itemsize >> 16 << 4, 4096, device=device, dtype=dtype)
    matrix.normal_()
    best = float("inf")
    reads: list[Callable[[], object]] = [matrix.sum, lambda: backend.in_proj(matrix[:1], matrix)]
    for read in reads * 3:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats := 10 if on_gpu else 1):
            read()
        torch.get_device_module(device).synchronize(device)
        best = min(best, (time.perf_counter() - start) / repeats)
    return matrix.nbytes / best


def step_bytes(model: CausalLM, load: Workload) -> float:
    """The active weights, keys, values and recurrent states of an average decoding step.

    A weight that blocks share is read again by each of them.
    """
    outside = _weight_bytes(model, load) - _weight_bytes(model.blocks, load)
    total = outside + sum(_weight_bytes(block, load) for block in model.blocks)
    total += model.head.weight.nbytes if model.head.tied else 0
    for layer in layers_of(model, KVLayer):
        most = layer.window or keys_read(getattr(layer, "indexer", None))
        total += _keys(load, most) * token_bytes(layer, model._dtype)
    for cache in layers_of(model, TokenCache):
        total += _keys(load, cache.window) / cache.every * cache.width * model._dtype.itemsize
    for recurrent in layers_of(model, StateLayer):
        total += len(load.lengths) * state_bytes(recurrent, model._dtype)
    return total


def _weight_bytes(part: nn.Module, load: Workload) -> float:
    """Experts count as often as a batch is expected to choose them, were routing uniform."""
    total = float(held_bytes(part))
    total -= sum(table.weight.nbytes for table in layers_of(part, Embedding))
    for experts in layers_of(part, Experts):
        if experts.router is not None:
            idle = (1 - experts.router.top_k / experts.count) ** len(load.lengths)
            total -= idle * (held_bytes(experts.gate_up) + held_bytes(experts.down))
    return total


def _keys(load: Workload, most: int | None) -> float:
    return sum(min(old + new / 2, most or old + new) for old, new in load.lengths)
