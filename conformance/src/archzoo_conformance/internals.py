"""What the suite needs of core beyond its public names. `probe` has the rest."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archzoo import Architecture, ArchzooError, Config, Model
from archzoo.checkpoint.source import Source
from archzoo.device import parse_device, parse_dtype
from archzoo.kernels.select import NAMES as BACKENDS
from archzoo.kernels.select import obstacle, select_backend
from archzoo.layers import Embedding, Head, Router
from archzoo.layers.linear import Linear
from archzoo.layers.norm import Norm
from archzoo.layers.stateful import StateLayer
from archzoo.loader.bindings import Alternatives, Binding, bind, export
from archzoo.loader.blueprint import Blueprint
from archzoo.loader.quantised import dequantised
from archzoo.loader.tensors import open_tensors
from archzoo.quant.formats import detect
from archzoo.registry.config import _paths
from archzoo.registry.plugins import architectures
from archzoo.tokenizer.tokenizer import Tokenizer

__all__ = [
    "BACKENDS",
    "Blueprint",
    "Source",
    "Tokenizer",
    "obstacle",
    "parse_device",
    "parse_dtype",
    "select_backend",
]


class Role(NamedTuple):
    """What a plugin takes a stored tensor for."""

    shape: tuple[int, ...]
    kind: str
    """embedding, matrix, gain, bias, selection (a router's own parameter) or other."""
    slots: tuple[str, ...]
    gain: float = 1.0
    """What the model multiplies it by: a scale, or a matrix's root of its fan-in."""
    offset: float = 0.0


def installed(plugin: str | None) -> tuple[dict[str, Architecture], dict[str, str]]:
    """Architectures by name, of one plugin or of all, and why each broken plugin is broken."""
    catalog = architectures() if plugin is None else architectures()._of_plugin(plugin)
    return dict(catalog), {name: catalog._failure(name) for name in catalog.failures}


def claimant(raw: Mapping[str, Any], beside: Blueprint) -> Architecture | None:
    """The architecture of a second checkpoint. It needs none if transformers has its class."""
    if all(raw.get(key) == beside.raw.get(key) for key in ("model_type", "architectures")):
        return beside.architecture
    try:
        return architectures()._choose(raw, None)
    except ArchzooError:
        return None


def blueprint(architecture: Architecture, raw: Mapping[str, Any]) -> Blueprint:
    config = parse(architecture, raw)
    return Blueprint(dict(raw), architecture, config, architecture._build(config).eval())


def parse(architecture: Architecture, raw: Mapping[str, Any]) -> Config:
    return architecture.config._parse(raw)


def spellings(architecture: Architecture) -> dict[str, list[str]]:
    """For each config field, its dotted names in config.json."""
    return {
        name: [".".join(map(str, path)) for path in _paths(name, field)]
        for name, field in architecture.config.model_fields.items()
    }


def rules(plan: Blueprint) -> list[Alternatives]:
    return bind(plan.module, plan.architecture._weight_map(plan.config))


def roles(plan: Blueprint) -> dict[str, Role]:
    """The tensors of the weight map's usual layout. A tied head is not stored."""
    return {
        binding.name: _role(binding)
        for ways in rules(plan)
        for binding in ways[0]
        if not (plan.module.head.tied and binding.slots[0].name == "head.weight")
    }


def transformed(plan: Blueprint) -> set[str]:
    """The stored tensors that the weight map changes as it loads them."""
    return {b.name for ways in rules(plan) for way in ways for b in way if b.stored.transform}


def exported(model: Model, way: int) -> dict[str, Tensor]:
    weight_map = model.architecture._weight_map(model.config)
    return export(model._engine.runner.model, weight_map, way)


def blocks(model: Model) -> int:
    return len(model._engine.runner.model.blocks)


def routers(model: Model) -> list[Router]:
    return [m for m in model._engine.runner.model.modules() if isinstance(m, Router)]


def page_size(model: Model) -> int:
    return model._engine.scheduler.page_size


def keeps_state(module: nn.Module) -> bool:
    """Whether it has a layer with recurrent state."""
    return any(isinstance(inner, StateLayer) for inner in module.modules())


def block_part(model: Model, block: int, name: str) -> nn.Module:
    return model._engine.runner.model.blocks[block].get_submodule(name)


def poison_cache(model: Model) -> None:
    """Make any read of a key, a value or a state that was never written show in the logits."""
    for memory in model._engine.runner.caches.values():
        for tensor in memory:
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                tensor.fill_(torch.nan)


@contextmanager
def stored_tensors(source: Source) -> Iterator[dict[str, Tensor]]:
    """Mapped from disk, not read."""
    with open_tensors(source) as tensors:
        yield {name: tensor.read() for name, tensor in tensors.items()}


@contextmanager
def dequantised_tensors(source: Source, plan: Blueprint) -> Iterator[dict[str, Tensor] | None]:
    """A quantised checkpoint's weights in fp32, in memory; None for any other checkpoint."""
    with open_tensors(source) as tensors:
        found = plan.format or detect.side_format(tensors, source.json)
        if found is None:
            yield None
            return
        plain = dequantised(rules(plan), found.gather(tensors))
        yield {name: tensor.read() for name, tensor in plain.items()}


def unquantised_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: unquantised_config(value) if isinstance(value, dict) else value
        for key, value in raw.items()
        if key not in detect.KEYS or not value
    }


def _role(binding: Binding) -> Role:
    slot = binding.slots[0]
    module, role = slot.module, Role(binding.shape(), "other", tuple(s.name for s in binding.slots))
    if slot.attribute == "bias":
        return role._replace(kind="bias")
    if slot.attribute != "weight":
        return role._replace(kind="selection") if isinstance(module, Router) else role
    if isinstance(module, Norm):
        return role._replace(kind="gain", offset=module.offset)
    if isinstance(module, Embedding):
        return role._replace(kind="embedding", gain=module.scale)
    if isinstance(module, Linear):
        scale = module.scale if isinstance(module, Head) else 1
        return role._replace(kind="matrix", gain=scale * module.inputs**0.5)
    return role
