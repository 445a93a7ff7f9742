"""A loaded model's weights, read and written under the checkpoint's names."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archzoo.engine.engine import Engine
from archzoo.errors import ArchzooError, some
from archzoo.kernels.specs import Packed
from archzoo.layers.module import held_dtype, set_weight
from archzoo.layers.parallel.partition import share, whole, whole_shape
from archzoo.loader.bindings import Binding, bind
from archzoo.loader.match import TIED, is_spare
from archzoo.loader.names import settle_names
from archzoo.registry.weight_map import WeightMap

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
_Writes = deque[tuple[Binding, Tensor]]
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class _Name(NamedTuple):
    name: str


class Weights:
    def __init__(self, engine: Engine, weight_map: WeightMap) -> None:
        self._engine, self._map, self._coordinator = engine, weight_map, engine.coordinator

    def read(self, name: str) -> Tensor | None:
        """None where another pipeline stage holds it."""
        known = self._bindings
        [settled] = [name] if str(name) in known else self._settled([str(name)])
        if settled not in known:
            raise ArchzooError(self._unknown([str(name)]))
        self._check_held(binding := known[settled][0])
        return self._engine.locked(binding.export) if binding.slots[0].here else None

    def update(self, named_tensors: NamedTensors) -> None:
        """Nothing is written until everything has been checked."""
        tensors = _as_dict(named_tensors)
        names = self._settled(tensors)
        unknown = [(k, v) for k, v in names.items() if k not in self._bindings]
        if stray := [v for k, v in unknown if not is_spare(k, v, self._map.ignore)]:
            raise ArchzooError(self._unknown(stray))
        writes = deque(
            (self._binding_for(name, tensors[given]), tensors[given].detach())
            for name, given in names.items()
            if name in self._bindings
        )
        if tensors and not writes:
            raise ArchzooError(self._unknown(list(tensors)))
        if isinstance(named_tensors, Iterator):
            _check_apart(writes)
        if self._engine.module.head.tied:
            _check_tie(writes)
        self._coordinator.agree("update_weights", weights={b.name: tensor for b, tensor in writes})

        def write() -> None:
            try:
                _write(writes)
            except KeyboardInterrupt:  # half an update would be a model that nobody trained
                _write(writes)
                raise

        self._engine.modify(write)

    def ends(self) -> tuple[Tensor | None, Tensor | None]:
        """Each is None where another stage holds it, and a copy where ranks share it out."""
        module, (embed, head) = self._engine.module, self._own_ends()

        def read() -> tuple[Tensor | None, Tensor | None]:
            first = None if embed.is_meta else whole(module.embed, embed)
            if module.head.tied:
                return first, first
            return first, None if head.is_meta else whole(module.head, head)

        return self._engine.locked(read)

    def set_ends(self, embed: Tensor, head: Tensor) -> None:
        module, old = self._engine.module, self._own_ends()
        for name, new in ("embed", embed), ("head", head):
            shape = list(whole_shape(getattr(module, name), "weight"))
            wanted = f"{shape} of {module._dtype} on {module._device}"
            if not isinstance(new, Tensor) or _kind(new) != wanted:
                found = _kind(new) if isinstance(new, Tensor) else type(new).__name__
                raise ArchzooError(f"{name} must be {wanted}, not {found}")
            if self._engine.runner.backend.runs_kernels and not new.is_contiguous():
                raise ArchzooError(f"{name} must be contiguous")
        tied = embed.is_set_to(head)
        self._coordinator.agree("set_embed_and_head", embed=embed, head=(head, tied))
        here = [end not in module._foreign for end in (module.embed, module.head)]
        first = share(module.embed, embed.detach()) if any(here[: 1 + tied]) else old[0].to("meta")
        last = share(module.head, head.detach()) if here[1] and not tied else old[1].to("meta")

        def replace() -> None:
            set_weight(module.embed, "weight", first)
            set_weight(module.head, "weight", module.embed.weight if tied else last)
            module.head.tied = tied

        self._engine.modify(replace, drop_graphs=True)

    def _own_ends(self) -> tuple[Tensor, Tensor]:
        module = self._engine.module
        if module._headless:
            raise ArchzooError("this checkpoint was saved without a head; use get_weight")
        embed, head = module.embed.weight, module.head.weight
        if isinstance(embed, Packed) or isinstance(head, Packed):
            raise ArchzooError("the embedding or the head is quantised, so it cannot be shared")
        return embed.data, head.data

    @cached_property
    def _bindings(self) -> dict[str, list[Binding]]:
        """Every name in any layout that the weight map allows; the usual layout first."""
        found: dict[str, list[Binding]] = {}
        for ways in bind(self._engine.module, self._map):
            for way in ways:
                for binding in way:
                    found.setdefault(binding.name, []).append(binding)
        return found

    def _settled(self, names: Iterable[str]) -> dict[str, str]:
        """From the weight map's spelling of each name to the caller's."""
        found = settle_names(self._bindings.keys(), {name: _Name(name) for name in names})
        return {settled: given.name for settled, given in found.items()}

    def _binding_for(self, name: str, tensor: Tensor) -> Binding:
        choices = self._bindings[name]
        binding = next((b for b in choices if b.shape() == tensor.shape), choices[0])
        self._check_held(binding)
        if any(isinstance(slot.weight, Packed) for slot in binding.slots):
            raise ArchzooError(f"{name} is quantised in this model, so it cannot be updated")
        if binding.shape() != tensor.shape:
            shapes = list(tensor.shape), list(binding.shape())
            raise ArchzooError("{} is {} but should be {}".format(name, *shapes))
        if hasattr(tensor, "full_tensor"):
            raise ArchzooError(f"{name} is spread over ranks; pass its full_tensor()")
        if tensor.dtype not in _FLOATS or tensor.is_meta or tensor.layout != torch.strided:
            raise ArchzooError(f"{name} must hold dense floats of 16 bits or more: {_kind(tensor)}")
        slot = binding.slots[0]
        dtype = held_dtype(slot.module, slot.attribute, self._engine.module._dtype)
        if not torch.stack(tensor.detach().aminmax()).to(dtype).isfinite().all():
            raise ArchzooError(f"{name} has values that are not finite in {dtype}")
        return binding

    def _check_held(self, binding: Binding) -> None:
        if self._engine.module._headless and binding.slots[0].name.startswith("head."):
            raise ArchzooError(f"{binding.name}: this checkpoint was saved without a head")

    def _unknown(self, names: list[str]) -> str:
        near = get_close_matches(names[0], self._bindings, 1, 0.0)
        return f"the model has no weight named {some(names)}; the nearest name is {near[0]}"


def _as_dict(named_tensors: Any) -> dict[str, Tensor]:
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | Tensor):
        raise ArchzooError(f"update_weights takes a state dict, not {type(pairs).__name__}")
    tensors: dict[str, Tensor] = {}
    for pair in pairs:
        match pair:
            case (str(name), Tensor() as tensor):
                if name in tensors:
                    raise ArchzooError(f"{name} is given twice")
                tensors[name] = tensor
            case _:
                raise ArchzooError(f"update_weights takes (name, tensor) pairs, not {pair!r:.80}")
    return tensors


def _check_apart(writes: _Writes) -> None:
    """A sender that yields one buffer again and again has overwritten its earlier tensors."""
    owners: dict[tuple[torch.device, int], Binding] = {}
    for binding, tensor in writes:
        first = owners.setdefault((tensor.device, tensor.data_ptr()), binding)
        if first is not binding and {b.slots[0].name for b in (first, binding)} != set(TIED):
            raise ArchzooError(
                f"{first.name} and {binding.name} came in the same memory; "
                "yield copies, or update each in a call of its own"
            )


def _check_tie(writes: _Writes) -> None:
    pair = [write for write in writes if write[0].slots[0].name in TIED]
    if len(pair) == 2:
        (first, one), (second, other) = pair
        if not torch.equal(one, other.to(one)):
            raise ArchzooError(f"{first.name} and {second.name} are tied, but they differ")


def _write(writes: _Writes) -> None:
    while writes:
        binding, tensor = writes[0]
        binding.load(tensor)
        writes.popleft()


def _kind(tensor: Tensor) -> str:
    layout = "" if tensor.layout == torch.strided else f", {tensor.layout}"
    return f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}{layout}"
