"""What a block computes on the way: its sub-layers' outputs, attention patterns and routing."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from archzoo.api import prompts as given
from archzoo.api.prefill_only import check_room, empty
from archzoo.api.requests import Input, RequestBuilder
from archzoo.engine.request import HiddenHook, Probe, Request, Site
from archzoo.errors import BadRequest, Unsupported, some
from archzoo.kernels.reference.attention import attention_pattern
from archzoo.kernels.specs import AttentionSpec, Routing
from archzoo.layers.moe import Router
from archzoo.layers.stateful import KVLayer
from archzoo.layers.stream import Stream
from archzoo.layers.sublayers import SUBLAYERS, check_unshared, sublayer, within

Part = Literal["attention", "mlp", "attention_pattern", "experts", "expert_weights"]


def activations(
    builder: RequestBuilder, inputs: Sequence[Input], part: Part, layers: Any
) -> list[Tensor]:
    builder.check_part(part, get_args(Part))
    found = _modules(builder, part, layers)
    blocks, first = [block for block, _ in found], found[0][1]
    check_room(builder, inputs)
    builder.coordinator.agree("activations", part=part, layers=blocks)
    shapes = [(len(found), *_shape(builder, part, first, len(prompt.ids))) for prompt in inputs]
    if len({_shape(builder, part, module, 1) for _, module in found}) > 1:
        raise BadRequest(f"the {part} of the layers {some(blocks)} differ in shape; ask for each")
    dtype = {"experts": torch.int64, "expert_weights": torch.float32}.get(part)
    results = empty(builder, f"the {part}", shapes, dtype or builder.module._dtype)

    def request(index: int, result: Tensor) -> Request:
        rows = {block: result[blocks.index(block)] for block in blocks}
        hooks, probes = dict[Site, HiddenHook](), dict[nn.Module, Probe]()
        for block, module in found:
            if part in SUBLAYERS:
                hooks[block, part] = partial(_keep_output, rows[block])
            elif part == "attention_pattern":
                probes[module] = _Pattern(rows[block].zero_(), builder.coordinator.tensor.rank)
            else:
                probes[module] = partial(_keep_routing, rows[block], part == "experts")
        prompt, end = inputs[index], max(blocks) + 1
        return builder.request(prompt, index, last_hooks=hooks, to_block=end, probes=probes)

    builder.engine.run([request(index, result) for index, result in enumerate(results)])
    for result in results:
        if part == "attention_pattern":  # each TP rank has some of the heads
            with builder.coordinator.lockstep():
                builder.coordinator.tensor.all_reduce(result)
        for place, block in enumerate(blocks):
            if (earlier := blocks.index(block)) != place:
                result[place] = result[earlier]
    return results


def _modules(builder: RequestBuilder, part: str, layers: Any) -> list[tuple[int, nn.Module]]:
    """Each layer asked for, with the module that has the part; by default, all that have it."""

    def of(index: int) -> list[nn.Module]:
        block = builder.module.blocks[index]
        if part in SUBLAYERS:
            return sublayer(block, part)
        return within(block, KVLayer if part == "attention_pattern" else Router)

    if layers is None:
        layers = [index for index in range(builder.blocks) if of(index)] or [0]
    found, every = [], []
    for layer in given.integers_of(layers, "layers"):
        given.check_integer(layer, "a layer", 0, builder.blocks - 1)
        if not (modules := of(layer)):
            having = some([index for index in range(builder.blocks) if of(index)]) or "none"
            raise BadRequest(f"layer {layer} has no {part}; the layers that have are: {having}")
        if len(modules) > 1 and part not in SUBLAYERS:
            raise Unsupported(f"layer {layer} has {len(modules)} modules with {part}")
        found.append((int(layer), modules[0]))
        every += modules
    if not found:
        raise BadRequest("layers is empty; name at least one")
    check_unshared(builder.module.blocks, every, part)
    return found


def _shape(builder: RequestBuilder, part: str, module: Any, tokens: int) -> tuple[int, ...]:
    if part == "attention_pattern":
        return module.heads, tokens, tokens
    return tokens, builder.hidden if part in SUBLAYERS else module.top_k


def _keep_output(result: Tensor, start: int, h: Stream) -> Tensor:
    result[start : start + h.shape[0]] = h.tensor()
    return h.tensor()


def _keep_routing(result: Tensor, ids: bool, start: int, rows: slice, routing: Routing) -> None:
    weights, order = routing.weights[rows].sort(descending=True, stable=True)
    result[start : start + len(order)] = routing.ids[rows].gather(1, order) if ids else weights


class _Pattern:
    """The kernels never hold a pattern, so it is computed beside them, from keys of its own."""

    def __init__(self, result: Tensor, rank: int) -> None:
        self._result, self._rank, self._keys = result, rank, list[Tensor]()

    def __call__(
        self, start: int, rows: slice, scored: tuple[Tensor, Tensor, AttentionSpec]
    ) -> None:
        queries, keys, spec = scored
        self._keys = [*self._keys, keys[rows].clone()] if start else [keys[rows].clone()]
        end, heads = start + rows.stop - rows.start, self._rank * spec.heads
        out = self._result[heads : heads + spec.heads, start:end, :end]
        attention_pattern(queries[rows], torch.cat(self._keys), spec.of_rows(rows), out)
        if end == self._result.shape[-1]:
            self._keys = []
