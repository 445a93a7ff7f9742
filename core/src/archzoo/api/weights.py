"""A loaded model's base weights, read and written under the checkpoint's names."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from archzoo.api.embed_and_head import EmbedAndHead, describe_tensor
from archzoo.engine.engine import Engine
from archzoo.engine.guards import to_the_end
from archzoo.errors import ArchzooError, BadRequest, Unsupported, some
from archzoo.kernels.specs import Packed
from archzoo.layers.module import held_dtype, own_weights
from archzoo.loader.bindings import Binding, bind, by_fit
from archzoo.loader.match import TIED
from archzoo.lora.adapter import AdaptedModel
from archzoo.lora.names import is_outside, settle
from archzoo.registry.weight_map import WeightMap

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
_Writes = deque[tuple[Binding, Tensor]]
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_ADAPTERS_OWN = re.compile(r"\.(lora_|modules_to_save\.(?!default\.)|token_adapter\.)")


class Weights:
    """These are the weights beneath any adapter, which stays on top of them."""

    def __init__(self, engine: Engine, model: AdaptedModel, weight_map: WeightMap) -> None:
        self._engine, self._model, self._map = engine, model, weight_map
        self.embed_and_head = EmbedAndHead(engine, model)

    def read(self, name: str) -> Tensor | None:
        """None where another PP stage holds it."""
        known = self._bindings
        [settled] = [name] if str(name) in known else settle(known.keys(), [str(name)])
        if settled not in known:
            raise self._unknown([str(name)])
        self._check_held(binding := known[settled][0])
        return self._engine.locked(binding.export) if binding.slots[0].here else None

    def unshared(self) -> Iterator[Tensor]:
        """The memory of every weight, an adapter's copies too, that nothing else may be using."""
        shared = self.embed_and_head.shared_storages()
        for module in *self._model.base.modules(), *self._model.running.modules():
            for weight in own_weights(module).values():
                held = weight.tensors if isinstance(weight, Packed) else (weight,)
                yield from (t for t in held if id(t.untyped_storage()) not in shared)

    def update(self, named_tensors: NamedTensors) -> None:
        """Nothing is written until everything has been checked."""
        writes = self._writes(_as_dict(named_tensors))
        if isinstance(named_tensors, Iterator):
            _check_apart(writes)
        _check_ties(writes, self._model.base.head.tied)
        weights = {binding.name: tensor for binding, tensor in writes}
        self._engine.coordinator.agree("update_weights", weights=weights)
        written = [binding for binding, _ in writes]

        def write() -> None:
            while writes:
                binding, tensor = writes[0]
                binding.load(tensor)
                writes.popleft()
            with self._engine.coordinator.lockstep():
                self._model.refresh(written)

        if any(slot.name in TIED for binding in written for slot in binding.slots):
            self.embed_and_head.write(partial(to_the_end, write))
        else:
            self._engine.modify(partial(to_the_end, write))

    @cached_property
    def _bindings(self) -> dict[str, list[Binding]]:
        """Every name in any layout that the weight map allows; the checkpoint's layout first."""
        found: dict[str, list[Binding]] = {}
        for ways in bind(base := self._model.base, self._map):
            for way in by_fit(ways, base._stored_shapes):
                for binding in way:
                    found.setdefault(binding.name, []).append(binding)
        for copy, stored in self._map.tied.items():
            for name in [name for name in found if name.startswith(f"{stored}.")]:
                other = copy + name.removeprefix(stored)
                found[other] = [replace(binding, name=other) for binding in found[name]]
        return found

    def _writes(self, tensors: Mapping[str, Tensor]) -> _Writes:
        known = self._bindings
        if adapters := [name for name in tensors if _ADAPTERS_OWN.search(name)]:
            raise BadRequest(
                f"update_weights takes no tensors of an adapter, such as {adapters[0]}; merge it "
                "with merge_and_unload, or save it and call set_adapter"
            )
        names = settle(known.keys(), tensors)
        unknown = {name: given for name, given in names.items() if name not in known}
        if stray := [v for k, v in unknown.items() if not is_outside(k, v, self._map.ignore)]:
            raise self._unknown(stray)
        return deque(
            (self._binding_for(name, tensors[given]), tensors[given].detach())
            for name, given in names.items()
            if name in known
        )

    def _binding_for(self, name: str, tensor: Tensor) -> Binding:
        choices = self._bindings[name]
        binding = next((b for b in choices if b.shape() == tensor.shape), choices[0])
        self._check_held(binding)
        if any(isinstance(slot.weight, Packed) for slot in binding.slots):
            raise Unsupported(f"{name} is quantised in this model, so it cannot be updated")
        if binding.shape() != tensor.shape:
            shapes = list(tensor.shape), list(binding.shape())
            raise BadRequest("{} is {} but should be {}".format(name, *shapes))
        if hasattr(tensor, "full_tensor"):
            raise BadRequest(f"{name} is spread over ranks; pass its full_tensor()")
        if (allowed := binding.slots[0].integers) is not None:
            if tensor.is_meta or tensor.layout != torch.strided or not binding.in_range(tensor):
                raise BadRequest(f"{name} must hold integers in {allowed}")
            return binding
        if tensor.dtype not in _FLOATS or tensor.is_meta or tensor.layout != torch.strided:
            raise BadRequest(
                f"{name} must hold dense floats of 16 bits or more: {describe_tensor(tensor)}"
            )
        slot = binding.slots[0]
        dtype = held_dtype(slot.module, slot.attribute, self._model.base._dtype)
        if not torch.stack(tensor.detach().aminmax()).to(dtype).isfinite().all():
            raise BadRequest(f"{name} has values that are not finite in {dtype}")
        return binding

    def _check_held(self, binding: Binding) -> None:
        if self._model.base._headless and binding.slots[0].name.startswith("head."):
            raise BadRequest(f"{binding.name}: this checkpoint was saved without a head")

    def _unknown(self, names: list[str]) -> ArchzooError:
        near = get_close_matches(names[0], self._bindings, 1, 0.0)
        return BadRequest(
            f"the model has no weight named {some(names)}; the nearest name is {near[0]}"
        )


def _as_dict(named_tensors: Any) -> dict[str, Tensor]:
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | Tensor):
        raise BadRequest(f"update_weights takes a state dict, not {type(pairs).__name__}")
    tensors: dict[str, Tensor] = {}
    for pair in pairs:
        match pair:
            case (str(name), Tensor() as tensor):
                if name in tensors:
                    raise BadRequest(f"{name} is given twice")
                tensors[name] = tensor
            case _:
                raise BadRequest(f"update_weights takes (name, tensor) pairs, not {pair!r:.80}")
    return tensors


def _check_apart(writes: _Writes) -> None:
    """A sender that yields one buffer again and again has overwritten its earlier tensors."""
    owners: dict[tuple[torch.device, int], Binding] = {}
    for binding, tensor in writes:
        first = owners.setdefault((tensor.device, tensor.data_ptr()), binding)
        if _place(first, tied_head=True) != _place(binding, tied_head=True):
            raise BadRequest(
                f"{first.name} and {binding.name} came in the same memory; "
                "yield copies, or update each in a call of its own"
            )


def _check_ties(writes: _Writes, tied_head: bool) -> None:
    firsts: dict[object, tuple[Binding, Tensor]] = {}
    for binding, tensor in writes:
        first, one = firsts.setdefault(_place(binding, tied_head), (binding, tensor))
        if one is not tensor and not torch.equal(one, tensor.to(one)):
            raise BadRequest(f"{first.name} and {binding.name} are tied, but they differ")


def _place(binding: Binding, tied_head: bool) -> object:
    """Equal for bindings that write the same memory."""
    slot = binding.slots[0]
    if tied_head and slot.name in TIED:
        return TIED, slot.rows.start
    return tuple(s.name for s in binding.slots), slot.rows.start, binding.expert
