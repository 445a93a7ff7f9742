"""A family's config class, written to serve the model of another family."""

import dataclasses
import inspect
import keyword
import re
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING
from functools import cached_property, partial
from typing import Any, Literal

from archzoo import ArchzooError, Config
from archzoo.layers import MLP, RopeKeys, RopeSpec
from archzoo_conformance.keys.catalog import Key
from archzoo_conformance.keys.edits import last_name
from archzoo_conformance.scaffold.port import roles
from archzoo_conformance.scaffold.port.adaptations import CONFIG_VALUE, Edit
from archzoo_conformance.scaffold.port.examples import Examples
from archzoo_conformance.scaffold.port.excerpt import MEMBER, Entangled, Excerpt
from archzoo_conformance.scaffold.port.family import ROPE_KINDS, Family
from archzoo_conformance.scaffold.port.literals import literal

Choices = Mapping[str, str]
"""An expression for each field that a model reads and the family has no key for."""

_UNREAD = "TODO: the reference reads these, and the model does not yet. Follow or refuse each."
_SCALED = """\
    @model_validator(mode="before")
    @classmethod
    def _scaled_unless_stated(cls, raw: Any) -> Any:
        if raw.get("rope_parameters") is not None or raw.get("rope_scaling"):
            return raw
        table = {}
        return raw | {{"rope_parameters": table}}"""
_ALWAYS = "max_position_embeddings", "tie_word_embeddings"
_DERIVED = {
    "heads": "{KV heads}",
    "KV heads": "{heads}",
    "head size": "{width} // {heads}",
    "MLP width": "4 * {width}",
    "expert width": "{MLP width}",
    "shared width": "{MLP width}",
}


class Keys:
    """The keys of a family that bear on its logits."""

    def __init__(self, family: Family, examples: Examples) -> None:
        self.family = family
        required = examples.configs[0].get("rope_parameters", {})
        self.rope: dict[str, Any] = family.rope or {kind: {} for kind in required}
        """The default table, or if the family has none, the layer types that need one."""
        self._types = {f.name: f.type for f in dataclasses.fields(family.config_class)}
        reads = {name for run in examples.runs for name in run.reads}
        stated = {name for config in examples.configs for name in config}
        found = dict(family.keys)
        for run in examples.runs:  # some are not declared, but only read
            new = (run.keys.keys() - found.keys()) & examples.moving
            found |= {name: run.keys[name]._replace(value=None) for name in sorted(new)}
        own = {f"rope_parameters.{n}": v for n, v in self.rope.items() if n not in _ROPE_KEYS}
        found |= {
            name: Key(value)
            for name, value in own.items()
            if name in reads and not isinstance(value, dict)
        }
        half = family.run(examples.configs[0] | {"partial_rotary_factor": 0.5})
        self.has_partial_rope = half is not None and half.differs(examples.runs[0])
        self.used = {
            name: key
            for name, key in found.items()
            if name in examples.moving
            or (
                not roles.is_for_training(name)
                and (name in {*_ALWAYS, *reads, *stated} or self._is_mentioned(name))
            )
        }

    @cached_property
    def default_scaling(self) -> tuple[dict[str, Any], float | None]:
        """The table that stands where config.json has none, if it scales; and the base for one
        that states none. The table has a base only if `rope_theta` would not replace it."""
        table = {name: value for name, value in self.rope.items() if name != "type"}
        if table.get("rope_type") not in set(ROPE_KINDS) - {"default", "proportional"}:
            return {}, None
        if self.family.rope_of({"rope_theta": 123.0}).get("rope_theta") == 123:
            del table["rope_theta"]
        plain = self.family.rope_of({"rope_parameters": {"rope_type": "default"}})
        return table, plain.get("rope_theta")

    def unreached(self, layer_type: str) -> list[str]:
        """Those of the old top-level keys that leave this layer type's table as it is."""
        probes = {"theta": 123.0, "scaling": {"rope_type": "linear", "factor": 2.0}}
        return [
            name
            for name, value in probes.items()
            if self.family.rope_of({f"rope_{name}": value}).get(layer_type) == self.rope[layer_type]
        ]

    @property
    def has_rope(self) -> bool:
        return "rotary" in self._source.lower()

    def find(self, field: str) -> str | None:
        """The key that another family's field stands for."""
        for name, key in self.used.items():
            if field in (name, *key.aliases):
                return name
        alike = [name for name in self.used if "." not in name and roles.stands_for(name, field)]
        return min(alike, key=lambda n: roles.role_of(n) != roles.role_of(field), default=None)

    def is_usable(self, name: str) -> bool:
        """Not an activation that the layers lack, which would keep any model from being built."""
        if roles.role_of(name).name == "activation":
            try:
                MLP(1, 1, act=self.default(name))
            except ArchzooError:
                return False
        return True

    def default(self, name: str) -> Any:
        key = self.used[name]
        default = key.value if key.default is MISSING else key.default
        return list(default) if isinstance(default, tuple) else default

    def annotation(self, name: str) -> str:
        default = self.default(name)
        if (declared := _annotation(self._types.get(name))) not in ("Any", "None"):
            return declared if default is not None or "None" in declared else f"{declared} | None"
        if default is None:
            return "int | None" if roles.role_of(name).tiny else "Any"
        return _annotation(type(default))

    @cached_property
    def _source(self) -> str:
        modules = (
            sys.modules[k.__module__] for k in (self.family.config_class, self.family.model_class)
        )
        return "".join(map(inspect.getsource, modules))

    def _is_mentioned(self, name: str) -> bool:
        """It may be read as the config is parsed, or under options that no example has."""
        return (
            re.search(rf'(self|config)\.{last_name(name)}\b|[(, ]"{name}"[,)]', self._source)
            is not None
        )


class ConfigSource:
    def __init__(self, keys: Keys, excerpt: Excerpt) -> None:
        self._keys, self._excerpt = keys, excerpt
        theirs = excerpt.config.model_fields
        self._ropes = [name for name in excerpt.fields if theirs[name].annotation is RopeSpec]
        self._fields: dict[str, str] = {}
        """The name of the field for each of the family's keys."""
        self._renamed: dict[str, str] = {}
        lacking = []
        for field in sorted(excerpt.fields, key=lambda field: field not in keys.used):
            if field in self._ropes:
                continue
            if (name := keys.find(field)) is not None and keys.is_usable(name):
                keeps = field in excerpt.base.model_fields or field in keys.used[name].aliases
                self._renamed[field] = self._fields.setdefault(name, field if keeps else name)
            elif field not in excerpt.base.model_fields:
                lacking.append(field)
            elif theirs[field].default is not None:
                raise Entangled(field)
        self.read = set(self._fields)
        if (length := keys.find(_ALWAYS[0])) is not None:
            self._fields.setdefault(length, _ALWAYS[0])
        self.choices = {field: self._choices(field) for field in lacking}
        """For each field that the family has no key for, what may take its place."""
        self.rope_agrees = bool(self._ropes) == keys.has_rope
        self.switches = [
            self._name(name)
            for name in keys.used
            if "bias" in name and isinstance(keys.default(name), bool)
        ]
        """The fields that may say whether a layer has a bias."""
        self.has_rope = bool(self._ropes)

    def unread(self, code: str) -> list[str]:
        """The family's keys that this source of the model makes no use of."""
        read = {
            *re.findall(rf"\b(?:c|config|self|{CONFIG_VALUE})\.(\w+)\b(?! =)", code),
            _ALWAYS[0],
        }
        if self._excerpt.base is not Config:
            read |= self._excerpt.base.model_fields.keys()
        return [name for name in self._keys.used if self._name(name) not in read]

    @property
    def todo(self) -> list[str]:
        """What is left to do in the config, beside the keys that are not read."""
        notes = (line.partition("# TODO: ")[2] for line in self._rope_fields(False))
        items = list(dict.fromkeys(note[0].upper() + note[1:-1] for note in notes if note))
        if "layer_types" in self._keys.used and self._excerpt.base is not Config:
            items.append("The default of layer_types: make `slides` give transformers' pattern")
        return items

    def field_of(self, role: str) -> str | None:
        found = (f for name, f in self._fields.items() if roles.role_of(name).name == role)
        return next(found, None)

    def text(
        self, name: str, chosen: Choices, edits: Sequence[Edit], interleaved: bool
    ) -> list[str]:
        """The config class, and then the model's definitions with their uses of it put right."""
        excerpt, keys = self._excerpt, self._keys
        code = "\0".join(["\n\n".join(excerpt.methods), *excerpt.definitions])
        constants, properties = [], []
        for field, expression in chosen.items():
            use = rf"(\w+)\.{MEMBER}{field}\b"
            if expression in ("True", "False"):
                kept = r"\g<1>" if expression == "True" else "None"
                code = re.sub(rf"(?<=\w=)(\S+\)) if {use} else None", kept, code)
            whole = rf"(?m)((?<![<>=!])= ?|\(|, |^ +){use}(?=[,)]|$)"
            if len(re.findall(whole, code)) == len(re.findall(use, code)):
                code = re.sub(whole, r"\g<1>" + expression.replace("self.", r"\2."), code)
            elif "self." in expression:
                properties.append(
                    f"    @property\n    def {field}(self) -> int:\n        return {expression}"
                )
            else:
                kind = _annotation(excerpt.config.model_fields[field].annotation)
                constants.append(f"    {field}: ClassVar[{kind}] = {expression}  # no key sets it")
        code = re.sub(rf"{MEMBER}(\w+)", lambda use: self._renamed.get(use[1], use[1]), code)
        code = re.sub(r"\n +(?!norm=)\w+=None,", "", code)
        code = re.sub(r"\bbool\((True|False)\)", r"\1", code)
        for edit in edits:
            code = edit.apply(code)
        methods, *definitions = code.split("\0")
        methods = methods.replace(CONFIG_VALUE, "self")
        definitions = [text.replace(CONFIG_VALUE, "c") for text in definitions]
        unread = self.unread(code)
        lines = [line for key in keys.used if key not in unread for line in self._field(key)]
        lines += [*self._rope_fields(interleaved), *constants]
        if unread:
            lines += [
                "",
                f"    # {_UNREAD}",
                *(line for key in unread for line in self._field(key)),
            ]
        if keys.family.wrapper:
            lines[:0] = '    section = "text_config"', ""
        table, _ = keys.default_scaling
        parts = [
            f"class {name}({excerpt.base.__name__}):\n" + "\n".join(lines),
            _SCALED.format(literal(table)) if table else "",
            *properties,
            methods,
        ]
        return ["\n\n".join(filter(None, parts)), *definitions]

    def _choices(self, field: str) -> list[str]:
        """The most neutral first."""
        theirs, role = self._excerpt.config.model_fields[field], roles.role_of(field).name
        kinds = set(typing.get_args(theirs.annotation)) or {theirs.annotation}
        if isinstance(theirs.default, bool):
            return ["False", "True"]
        if type(None) in kinds:
            return ["None"]
        if role in _DERIVED:
            names = {r: self.field_of(r) for r in re.findall(r"\{(.*?)\}", _DERIVED[role])}
            if all(names.values()):
                return [_DERIVED[role].format_map({r: f"self.{n}" for r, n in names.items()})]
        usual: list[Any] = [theirs.default]
        if role == "epsilon":
            usual = [1e-5, 1e-6]
        elif role == "activation":
            usual += ["gelu_new", "gelu", "silu", "relu"]
        elif type(theirs.default) is float:
            usual = [1.0, *usual]
        elif role == "dense blocks" and (depth := self.field_of("depth")):
            return ["1", "0", f"self.{depth}"]
        elif type(theirs.default) is int:
            usual = [1, 0]
        return list(dict.fromkeys(map(literal, usual)))

    def _field(self, name: str) -> Iterator[str]:
        keys, key = self._keys, self._keys.used[name]
        field, default = self._name(name), keys.default(name)
        if field == "layer_types" and field in self._excerpt.base.model_fields:
            return
        spellings = [*key.aliases, name]  # in transformers, an alias wins
        spellings = spellings[:-1] if spellings[-1] == field else spellings
        value = literal(default)
        if spellings:
            value = f"key({', '.join([value, *map(literal, spellings)])})"
        elif isinstance(default, list | dict):
            value = f"Field({value})"
        derived = default is None and key.value is not None
        annotation, theirs = keys.annotation(name), self._excerpt.config.model_fields
        needed = (theirs[old] for old, new in self._renamed.items() if new == field)
        if default is not None and any(its.annotation in (int, float, bool) for its in needed):
            annotation = annotation.removesuffix(" | None")
        yield f"    {field}: {annotation} = {value}" + "  # derived if None" * derived

    def _name(self, key: str) -> str:
        if key in self._fields:
            return self._fields[key]
        name = last_name(key)
        if name != key and any(
            last_name(other) == name for other in self._keys.used.keys() - {key}
        ):
            name = key.replace(".", "_")
        methods = re.findall(r"def (\w+)", "".join(self._excerpt.methods))
        constants = (field for field in self.choices if roles.role_of(field).name != "activation")
        taken = {*methods, *constants, *self._ropes, *self._fields.values()}
        while name in taken or keyword.iskeyword(name) or hasattr(self._excerpt.base, name):
            name += "_"
        return name

    def _rope_fields(self, interleaved: bool) -> Iterator[str]:
        table = self._keys.rope
        latent = "qk_rope_head_dim" in self._excerpt.fields
        rope_field = partial(_rope_field, self._keys, latent=latent)
        nested = {kind: own for kind, own in table.items() if isinstance(own, dict)}
        if not nested:
            if table and not self._ropes:
                yield "    # TODO: the model does not use RoPE yet."
            scaling, theta = self._keys.default_scaling
            if scaling:  # a validator supplies it
                table = table | {"rope_type": "default", "rope_theta": theta or table["rope_theta"]}
            if table and self._keys.has_partial_rope:
                table = {"partial_rotary_factor": 1.0} | table
            for field in self._ropes or ["rope"] * bool(table):
                yield from rope_field(field, table, None, interleaved)
            return
        spare, theirs = dict(nested), self._excerpt.config.model_fields
        for field in self._ropes:
            wanted = [k.layer_type for k in theirs[field].metadata if isinstance(k, RopeKeys)]
            kind = next(kind for kind in (*wanted, "full_attention", *nested) if kind in nested)
            assert kind is not None
            spare.pop(kind, None)
            yield from rope_field(field, nested[kind], kind, interleaved)
        for kind, own in spare.items():
            yield f"    # TODO: the model does not use the RoPE of {kind} layers yet."
            yield from rope_field(f"{kind.removesuffix('_attention')}_rope", own, kind, interleaved)


def _rope_field(
    keys: Keys,
    field: str,
    table: Mapping[str, Any],
    layer_type: str | None,
    interleaved: bool,
    latent: bool,
) -> Iterator[str]:
    """With `latent` attention, a partial_rotary_factor only restates the RoPE key's size."""
    restated = ("partial_rotary_factor",) * (latent and "partial_rotary_factor" in table)
    spec = {
        "theta": None if (theta := table.get("rope_theta")) == RopeSpec().theta else theta,
        "partial": None if restated else table.get("partial_rotary_factor"),
        "interleaved": interleaved or None,
    }
    if (kind := table.get("rope_type", "default")) == "proportional":
        spec |= {"kind": kind, "partial": spec["partial"] or 1}  # only a default may bring it
    elif kind != "default":
        if kind not in ROPE_KINDS:
            yield f"    # TODO: RopeSpec has no {kind} RoPE. Map it with RopeKeys(kinds=...)."
        yield f"    # TODO: if config.json has no RoPE table, transformers assumes {kind} scaling."
    options = []
    if layer_type:
        options = [f"{name}=None" for name in keys.unreached(layer_type)]
        options.append(f"layer_type={literal(layer_type)}")
    own = tuple(name for name in table if name not in _ROPE_KEYS)
    if own and layer_type:  # those of a flat table that the reference reads are fields
        yield f"    # TODO: RopeSpec skips {', '.join(own)}. Read any that matter with key()."
    options += [f"inert={literal(own + restated)}"] * bool(own + restated)
    annotation = f"Annotated[RopeSpec, RopeKeys({', '.join(options)})]" if options else "RopeSpec"
    arguments = ", ".join(f"{k}={literal(v)}" for k, v in spec.items() if v is not None)
    yield f"    {field}: {annotation} = RopeSpec({arguments})"


_ROPE_KEYS = {
    *RopeSpec.model_fields,
    *("type", "rope_type", "rope_theta", "partial_rotary_factor"),
    "original_max_position_embeddings",
}


def _annotation(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        options = dict.fromkeys(map(_annotation, arguments))
        kept = [name for name in options if name != "int" or "float" not in options]
        return "Any" if "Any" in kept else " | ".join(sorted(kept, key=lambda name: name == "None"))
    if origin is Literal:
        return f"Literal[{', '.join(map(literal, arguments))}]"
    if origin is typing.Annotated:
        return _annotation(arguments[0])
    if (origin or kind) in (list, tuple, Sequence):
        items = {_annotation(argument) for argument in arguments if argument is not ...}
        return f"list[{items.pop() if len(items) == 1 else 'Any'}]"
    if (origin or kind) is dict:
        return "dict[str, Any]"
    if kind is type(None):
        return "None"
    return str(kind.__name__) if kind in (bool, int, float, str) else "Any"
