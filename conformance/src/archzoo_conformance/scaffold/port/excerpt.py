"""The source of an installed family's model, gathered from its plugin's modules into one."""

import ast
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import resolve_name
from textwrap import dedent
from types import ModuleType
from typing import Any, NamedTuple

from archzoo import Architecture, Config, WindowedConfig
from archzoo_conformance.scaffold.port.adaptations import Edit

CONFIG, ENTRY, PREFIX = "_Config_", "_Entry_", "_Prefix_"
"""What stands in the text for the config class, the entry class, and the family's name."""
MEMBER = "_member_"
"""What stands before each use of a field or a method of the config."""
_WINDOW = "num_hidden_layers", "sliding_window", "layer_types"


class Entangled(Exception):
    """The source is not there, or would not work outside its own modules."""


class _Module(NamedTuple):
    lines: list[str]
    statements: dict[str, ast.stmt]
    """What binds each global name."""


class Excerpt:
    """The entry class and all that it uses, down to the config's methods and fields.

    The config's classes become one, without their validators: those are about the other family.
    """

    def __init__(
        self, architecture: Architecture, packages: frozenset[str], edits: Sequence[Edit]
    ) -> None:
        """What comes from `packages` is copied, after `edits`. Anything else is imported, and
        so is a layer that has a kernel.
        """
        self.config = architecture.config
        self.imports: set[str] = set()
        self.fields: dict[str, None] = {}
        """Those of the config that are read."""
        self.base: type[Config] = Config
        self._packages, self._edits = packages, edits
        self._copied: dict[str, tuple[ast.stmt, str]] = {}
        self._methods: dict[str, str] = {}
        self._renamed: dict[str, str] = {}
        entry = next(kind for kind in architecture.entry_class.__mro__ if "__init__" in vars(kind))
        if not self._is_copied(entry.__module__):
            raise Entangled(entry.__name__)
        self._copy(sys.modules[entry.__module__], entry.__name__)
        self._name_classes(entry.__name__)
        self.methods = [self._rename(text) for text in self._methods.values()]
        self.definitions = [self._rename(text) for _, text in self._copied.values()]

    def _is_copied(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages

    def _copy(self, module: ModuleType, name: str) -> None:
        """A global name of a module, after all that it needs."""
        value, parsed = vars(module).get(name), _parsed(module)
        if (node := parsed.statements.get(name)) is None:
            return
        if isinstance(value, type) and issubclass(value, Config) and value is not Config:
            self._renamed[name] = CONFIG
        elif isinstance(node, ast.ImportFrom | ast.Import):
            self._import(module, node, name)
        elif isinstance(value, type) and hasattr(value, "kernel"):  # it stays with its kernels
            self.imports.add(f"from {module.__name__} import {name}")
        elif name not in self._copied:
            self._copied[name] = node, ""
            text = self._resolved(module, _text(parsed, node), set())
            del self._copied[name]
            self._copied[name] = node, text
        elif self._copied[name][0] is not node:
            raise Entangled(name)

    def _import(self, module: ModuleType, node: ast.ImportFrom | ast.Import, name: str) -> None:
        alias = next(alias for alias in node.names if _bound(alias) == name)
        if isinstance(node, ast.Import):
            self.imports.add(ast.unparse(ast.Import([alias])))
        elif not node.level and not self._is_copied(node.module or ""):
            self.imports.add(ast.unparse(ast.ImportFrom(node.module, [alias], 0)))
        elif not isinstance(vars(module)[name], ModuleType):
            home = resolve_name("." * node.level + (node.module or ""), module.__package__)
            self._renamed.setdefault(name, alias.name)
            self._copy(sys.modules[home], alias.name)

    def _resolved(self, module: ModuleType, text: str, configs: set[str]) -> str:
        """Follow what a definition uses. `configs` are the variables that hold the config."""
        spare = {name for name, count in Counter(re.findall(r"\w+", text)).items() if count == 1}
        for edit in self._edits:
            text = edit.apply(text)
        text = _without_unused(text, spare)
        scope, nodes = vars(module), list(ast.walk(ast.parse(dedent(text))))
        local = {n.arg for n in nodes if isinstance(n, ast.arg)}
        declared = [n.target for n in nodes if isinstance(n, ast.AnnAssign) and n.value is None]
        stored = (n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        local |= {n.id for n in stored if n not in declared}
        for inner in nodes:
            if isinstance(inner, ast.arg) and inner.annotation is not None:
                first, _, rest = ast.unparse(inner.annotation).strip("'").partition(".")
                kind = scope.get(first)
                kind = getattr(kind, rest, None) if isinstance(kind, ModuleType) else kind
                if isinstance(kind, type) and issubclass(kind, Config):
                    configs = configs | {inner.arg}
                    self._renamed[kind.__name__] = CONFIG  # in quotes too
        for inner in nodes:
            match inner:
                case ast.Name(name) if name not in local:
                    self._copy(module, name)
                case ast.Attribute(ast.Name(owner), name) if owner in configs:
                    self._member(name)
                case ast.Attribute(ast.Name(owner), name) if owner not in local:
                    home = scope.get(owner)
                    if isinstance(home, ModuleType) and self._is_copied(home.__name__):
                        self._copy(home, name)
                        text = text.replace(f"{owner}.{name}", name)
                case ast.ImportFrom(home) if inner.level or self._is_copied(home or ""):
                    raise Entangled(home)
        for variable in configs:
            text = re.sub(rf"\b{variable}\.(?=\w)", f"{variable}.{MEMBER}", text)
        return text

    def _member(self, name: str) -> None:
        """A field or a method of the config."""
        if name in self.config.model_fields:
            self.fields[name] = None
            return
        owner = next((kind for kind in self.config.__mro__ if name in vars(kind)), None)
        if owner is WindowedConfig:
            self.base = WindowedConfig
            self.fields |= dict.fromkeys(_WINDOW)
            if name != "slides":
                self._member("slides")
        elif owner is None or name == "layer":
            raise Entangled(name)
        elif name not in self._methods:
            module = sys.modules[owner.__module__]
            kind = _parsed(module).statements.get(owner.__name__)
            node = next(
                (n for n in getattr(kind, "body", ()) if getattr(n, "name", "") == name), None
            )
            if node is None or "super()" in (text := _text(_parsed(module), node)):
                raise Entangled(name)
            self._methods[name] = ""
            text = re.sub(r'\n +"""(?s:.*?)"""', "", text)
            self._methods[name] = self._resolved(module, text, {"self"})

    def _name_classes(self, entry: str) -> None:
        blocks = [name for name in self._copied if name.endswith("Block")]
        stem = re.sub(r"For[A-Z]\w*|LMHeadModel|Model$", "", entry)
        for name in self._copied:
            if blocks == [name]:
                self._renamed[name] = f"{PREFIX}Block"
            elif stem and name.startswith(stem):
                self._renamed[name] = PREFIX + name.removeprefix(stem)
        self._renamed[entry] = ENTRY

    def _rename(self, text: str) -> str:
        return re.sub(r"(?<![\w.])\w+", lambda word: self._renamed.get(word[0], word[0]), text)


def _without_unused(text: str, spare: set[str]) -> str:
    """An edit may take away the only use of a variable. Those in `spare` never had one."""
    lines, nodes = text.splitlines(), ast.walk(ast.parse(dedent(text)))
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        uses = Counter(node.id for node in ast.walk(function) if isinstance(node, ast.Name))
        for node in function.body:
            match node:
                case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
                    pairs = list(zip(map(ast.unparse, names), values, strict=False))
                case ast.Assign([ast.Name(name)], value):
                    pairs = [(name, value)]
                case _:
                    continue
            used = [(n, ast.unparse(v)) for n, v in pairs if uses[n] != 1 or n in spare]
            if len(used) < len(pairs):
                kept = " = ".join(map(", ".join, zip(*used, strict=True)))
                start = lines[node.lineno - 1]
                indent = start.removesuffix(start.lstrip())
                lines[node.lineno - 1 : node.end_lineno] = [indent + kept] if used else []
                return _without_unused("\n".join(lines), spare)
    return text


@cache
def _parsed(module: ModuleType) -> _Module:
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError) as error:
        raise Entangled(module.__name__) from error
    body = ast.parse(source).body
    return _Module(source.splitlines(), {name: node for node in body for name in _names(node)})


def _names(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        yield node.name
    elif isinstance(node, ast.Import | ast.ImportFrom):
        yield from map(_bound, node.names)
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
        yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _text(module: _Module, node: Any) -> str:
    first = min(inner.lineno for inner in (node, *getattr(node, "decorator_list", ())))
    return "\n".join(module.lines[first - 1 : node.end_lineno])
