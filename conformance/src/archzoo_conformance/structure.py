"""Whether two models or layers that a plugin built are the same, without running either."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from archzoo import Config
from archzoo.layers import PagedAttention

_TORCH = vars(nn.Module()).keys()


def difference(implied: nn.Module, stated: nn.Module, strict: bool = False) -> str | None:
    """The first thing that differs between a model from defaults and one from stated values.

    A setting that is None in the first may be worked out as it runs. So unless `strict`, only a
    window counts there, and a config that a module holds is not looked into.
    """
    first, second = dict(_facts(implied, strict)), dict(_facts(stated, strict))
    for name in sorted({**first, **second}, key=lambda name: "._" in name):  # private ones last
        ours, theirs = first.get(name, "absent"), second.get(name, "absent")
        unset = ours is None and not (strict or name.endswith(".window"))
        if (ours or theirs) and ours != theirs and not unset:
            return f"{name} is {ours!s:.80}, not {theirs!s:.80}"
    return None


def windows(model: nn.Module) -> set[int]:
    layers = (module for module in model.modules() if isinstance(module, PagedAttention))
    return {layer.window for layer in layers if layer.window is not None}


def repeats(inputs: Mapping[nn.Module, object]) -> list[nn.Module]:
    """The layers that differ from a later one only in their weights, and get such `inputs` too."""
    described = {layer: repr((own, *_everything(layer))) for layer, own in inputs.items()}
    last = {text: layer for layer, text in described.items()}
    return [layer for layer, text in described.items() if last[text] is not layer]


def _everything(layer: nn.Module) -> Iterator[object]:
    """But its weights' values, and the path by which errors name it."""
    for module in layer.modules():
        yield type(module), {n: v for n, v in vars(module).items() if n not in {*_TORCH, "_path"}}
    yield [(name, weight.shape) for name, weight in layer.named_parameters()]
    yield [(name, buffer.tolist()) for name, buffer in layer.named_buffers()]


def _facts(model: nn.Module, configs: bool) -> Iterator[tuple[str, Any]]:
    yield "the number of blocks", len(model.get_submodule("blocks"))  # type: ignore[arg-type]
    for path, module in model.named_modules():
        yield path, type(module).__name__
        own = {name: value for name, value in vars(module).items() if name not in _TORCH}
        for name, value in (own | module._parameters | module._buffers).items():
            yield from _settings(f"{path}.{name}", value)
            for field, setting in value if configs and isinstance(value, Config) else ():
                yield from _settings(f"{path}.{name}.{field}", setting)


def _settings(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Of a function, only that there is one. Other objects are left out."""
    if isinstance(value, Tensor):
        constant = not (value.is_meta or isinstance(value, nn.Parameter))
        yield f"the shape of {name}", list(value.shape)
        yield name, [f"{x:.5g}" for x in value.flatten()[:256].tolist()] if constant else None
    elif isinstance(value, int | float):
        yield name, float(f"{value:.9g}") if isinstance(value, float) else value
    elif value is None or isinstance(value, str):
        yield name, value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _settings(f"{name}.{field.name}", getattr(value, field.name))
    elif isinstance(value, tuple | list):
        yield name, [fact for item in value for _, fact in _settings("", item)]
    else:
        yield name, "a function" if callable(value) else None
