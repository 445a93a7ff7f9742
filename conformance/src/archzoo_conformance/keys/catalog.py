"""The keys that a reference has for one config: their values, defaults and types."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import MISSING
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from archzoo_conformance.keys.edits import leaves
from archzoo_conformance.keys.recording import Reads
from archzoo_conformance.keys.source import Source, source_of
from archzoo_conformance.oracles import library

_COMMON = {field.name for field in dataclasses.fields(PreTrainedConfig)} | {"model_type"}
_PLAIN = type(None), bool, int, float, str, list, tuple, dict


class Key(NamedTuple):
    value: Any
    """What the reference uses in this config; None also where that is not known."""
    default: Any = MISSING
    """Stating it is the same as leaving the key out."""
    hint: str = ""
    """Its type, as annotated."""
    strings: tuple[str, ...] = ()
    """Strings that the reference may know for it, or for its items."""
    aliases: tuple[str, ...] = ()
    inherited: bool = False
    """It is a key of a twin's family, which the plugin's own may not have."""
    certain: bool = True
    """False if only the source suggests that it is a key. Then it is listed only if it matters."""
    beside: tuple[str, ...] = ()
    """For a kind of RoPE scaling, the family's own keys of the table, which some may require."""
    fields: tuple[str, ...] = ()
    """For a dict that is not given, the keys that the source takes from it."""


def of_class(parsed: Any, stated: Mapping[str, Any], reads: Reads) -> dict[str, Key]:
    """The keys of a config of transformers': declared, taken from `**kwargs`, or just read."""
    model = library.causal_class(parsed)
    modules = (sys.modules[kind.__module__] for kind in (type(parsed), model))
    return dict(_walk(parsed, "", stated, reads, source_of(*modules)))


def of_function(function: Any, stated: Mapping[str, Any], reads: Reads) -> dict[str, Key]:
    """The keys of a plugin's own reference. A copy of the config records nothing, but its source
    still shows `.get`."""
    source, values = source_of(function), dict(leaves(stated))
    found = {name: Key(None, default, certain=False) for name, default in source.items.items()}
    found |= {name: Key(None, source.items.get(name, MISSING)) for name in values}
    found |= {name: Key(None, default) for name, default in reads.items()}
    keys, module = {}, source_of(inspect.getmodule(function))
    for name, key in found.items():
        value = values.get(name, None if key.default is MISSING else key.default)
        if name not in _COMMON and not isinstance(stated.get(name), dict):
            keys[name] = key._replace(value=value, strings=_strings(module, name, value, ""))
    return keys


def _walk(
    parsed: Any, prefix: str, stated: Mapping[str, Any], reads: Reads, source: Source
) -> Iterator[tuple[str, Key]]:
    kind, held = type(parsed), vars(parsed)
    canonical = kind.attribute_map
    fields = {canonical.get(f.name, f.name): f for f in dataclasses.fields(parsed)}
    keywords = _keywords(kind)
    given = {canonical.get(name, name) for name in stated}
    # Any other attribute that it has, it worked out for itself. These two can still be stated.
    given |= {"head_dim", "rope_parameters"}
    asked = [n for n in _children(reads, prefix) if n in given or not hasattr(parsed, n)]
    for name in dict.fromkeys([*fields, *keywords, *asked]):
        if (
            name in _COMMON
            or (name.startswith("_") and name not in fields)
            or name == "per_layer_config"
        ):
            continue
        hint, default = "", keywords.get(name, source.attributes.get(name, MISSING))
        if name in fields:
            hint, default = str(fields[name].type), fields[name].default
        value = held.get(name, stated.get(name))
        if value is None and name in keywords:  # kept under another name, or in the RoPE table
            value = _elsewhere(parsed, [name, *source.assigned.get(name, ())])
        if value is None and default is not MISSING:
            value = default if stated.get(name, default) is not None else None
        if name == "rope_scaling":
            yield prefix + name, Key(None, beside=_own_rope_keys(source))
        elif isinstance(value, PreTrainedConfig):
            yield from _walk(value, f"{prefix}{name}.", stated.get(name) or {}, reads, source)
        elif isinstance(value, dict):
            yield from _table(value, f"{prefix}{name}.", reads, source)
        elif isinstance(value, _PLAIN):
            value = list(value) if isinstance(value, tuple) else value
            aliases = tuple(prefix + alias for alias, to in canonical.items() if to == name)
            strings = _strings(source, name, value, hint)
            items = value if isinstance(value, list) else [value]
            if "str" in hint and (
                isinstance(value, int | float) or all(s in items for s in strings)
            ):
                strings += _documented(kind, name)
            if value is None and "pattern" in name:
                strings = strings or tuple(source.letters())
            inner = source.fields(name, *source.assigned.get(name, ())) if value is None else ()
            yield prefix + name, Key(value, default, hint, strings, aliases, fields=tuple(inner))


def _table(
    table: Mapping[str, Any], prefix: str, reads: Reads, source: Source
) -> Iterator[tuple[str, Key]]:
    nested = any(isinstance(value, dict) for value in table.values())
    for name in dict.fromkeys([*table, *([] if nested else _children(reads, prefix))]):
        value = dict.get(table, name)  # type: ignore[call-overload]
        if isinstance(value, dict):
            yield from _table(value, f"{prefix}{name}.", reads, source)
        elif not (name == "type" and "rope" in prefix):  # the old spelling of rope_type
            if value is None and (default := reads.get(prefix + name, MISSING)) is not MISSING:
                value = default
            hint = str(library.ROPE_TYPES.get(name, "")) if "rope" in prefix else ""
            key = Key(value, MISSING, hint, _strings(source, name, value, hint))
            yield prefix + name, key._replace(beside=_own_rope_keys(source))


def _own_rope_keys(source: Source) -> tuple[str, ...]:
    names = source.fields("rope_parameters")
    return tuple(name for name in names if name not in {*library.ROPE_TYPES, "type"})


def _keywords(kind: Any) -> dict[str, Any]:
    own = [c for c in kind.__mro__ if c.__module__.startswith("transformers.models.")]
    found = dict(source_of(*own).keywords)
    if any(field.name == "rope_parameters" for field in dataclasses.fields(kind)):
        converters = (vars(c).get("convert_rope_params_to_dict") for c in kind.__mro__)
        found = source_of(*filter(None, converters)).keywords | found  # one may call the next
    return found


def _elsewhere(parsed: Any, names: list[str]) -> Any:
    table = dict(vars(parsed).get("rope_parameters") or {})
    held = vars(parsed)  # as an attribute, a key that varies by layer raises an error
    values = (held[name] if name in held else getattr(parsed, name, None) for name in names)
    found = (table.get(names[0]), *values)
    return next((value for value in found if value is not None), None)


def _children(reads: Reads, prefix: str) -> list[str]:
    names = (key.removeprefix(prefix) for key in reads if key.startswith(prefix))
    return [name for name in names if "." not in name]


def _documented(kind: Any, name: str) -> tuple[str, ...]:
    """The strings that a key's docstring quotes. The code may know one only as "any other"."""
    entry = re.search(rf"^\s*{name} \((.*?)(?=^\s*\w+ \(|\Z)", kind.__doc__ or "", re.M | re.S)
    return tuple(re.findall(r'"([\w-]+)"', entry[1])) if entry else ()


def _strings(source: Source, name: str, value: Any, hint: str) -> tuple[str, ...]:
    if "Literal" in hint:
        return tuple(re.findall(r"'([^']*)'", hint))
    known = [item for item in (value if isinstance(value, list) else [value]) if type(item) is str]
    return tuple(source.strings(name, known))
