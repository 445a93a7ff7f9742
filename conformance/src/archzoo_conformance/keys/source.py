"""What a reference's source says of its keys, where running it cannot."""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import MISSING
from functools import cache
from typing import Any


class Source:
    """The source of some modules, classes and functions."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.keywords: dict[str, Any] = {}
        """Keys that a config class takes from `**kwargs`, each with its default or `MISSING`."""
        self.attributes: dict[str, Any] = {}
        """The same for `getattr(config, "key", default)`."""
        self.items: dict[str, Any] = {}
        """The same for `anything.get("key", default)`."""
        self._got: dict[str, list[str]] = defaultdict(list)
        self._compared: dict[str, list[str]] = defaultdict(list)
        self.assigned: dict[str, list[str]] = defaultdict(list)
        """For each name, those that it is assigned to."""
        self._listed: list[list[str]] = []
        for part in parts:
            for node in _nodes(part):
                self._read(node)

    def strings(self, name: str, known: Iterable[str]) -> list[str]:
        """Those that `name` is compared with, and those that stand beside a `known` one."""
        seeds = set(known)
        every = (*self._compared.values(), *self._listed) if seeds else ()
        groups = [group for group in every if seeds.intersection(group)]
        own = [self._compared.get(other, []) for other in (name, *self.assigned.get(name, ()))]
        return list(dict.fromkeys(string for group in (*own, *groups) for string in group))

    def letters(self) -> list[str]:
        """Those of the first table whose keys or values are single letters."""
        tables = (group for group in self._listed if len(group) > 1)
        return next((group for group in tables if all(len(s) == 1 for s in group)), [])

    def fields(self, *names: str) -> list[str]:
        """The keys in `name.get("key")` and in `"key" in name`."""
        return list(dict.fromkeys(key for name in names for key in self._got.get(name, ())))

    def _read(self, node: ast.AST) -> None:
        match node:
            case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(key)), default]):
                _note(self.attributes, key, [default])
            case ast.Call(ast.Attribute(owner, method), [ast.Constant(str(key)), *default]):
                if _names(owner) == ["kwargs"] and method in ("get", "pop", "setdefault"):
                    _note(self.keywords, key, default)
                elif method == "get":
                    _note(self.items, key, default or [ast.Constant(None)])
                    for name in _names(owner):
                        self._got[name].append(key)
            case ast.Compare(
                ast.Constant(str(key)), [ast.In() | ast.NotIn()], [ast.Name("kwargs")]
            ):
                self.keywords.setdefault(key, MISSING)
            case ast.Compare(ast.Constant(str(part)), [ast.In()], [whole]):
                for name in _names(whole):
                    self._compared[name].append(part)
                    self._got[name].append(part)
            case ast.Compare(left, _, [right]):
                for name in _names(left):
                    self._compared[name] += _strings(getattr(right, "elts", [right]))
            case ast.Assign([target], value) | ast.NamedExpr(target, value):
                sides = (getattr(side, "elts", [side]) for side in (target, value))
                for left, right in zip(*sides, strict=False):
                    for name in _names(right):
                        self.assigned[name] += _names(left)
            case ast.Set(items) | ast.List(items) | ast.Tuple(items):
                self._listed.append(_strings(items))
            case ast.Dict(keys, values):
                self._listed += _strings(keys), _strings(values)
            case ast.IfExp(_, first, second):
                self._listed.append(_strings([first, second]))


@cache
def source_of(*parts: Any) -> Source:
    return Source(parts)


def _nodes(part: Any) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(textwrap.dedent(inspect.getsource(part))))
    except (OSError, TypeError, SyntaxError):  # it was made at run time, or shipped compiled
        return iter(())


def _note(found: dict[str, Any], key: str, default: list[ast.expr]) -> None:
    try:
        value = ast.literal_eval(default[0])
    except (IndexError, ValueError):
        value = MISSING
    found[key] = value if found.get(key, value) == value else MISSING


def _names(node: ast.expr) -> list[str]:
    """`layer_types` for `self.config.layer_types[i]`, and for `config.get("layer_types")`."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return [name]
        case ast.Subscript(_, ast.Constant(str(name))):
            return [name]
        case ast.Call(ast.Attribute(_, "get" | "pop"), [ast.Constant(str(name)), *_]):
            return [name]
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            return [name]
        case ast.Subscript(inner, _) | ast.Call(ast.Attribute(ast.Call() as inner, _)):
            return _names(inner)
        case ast.IfExp(_, first, _):
            return _names(first)
        case ast.BoolOp(_, operands):
            return [name for operand in operands for name in _names(operand)]
    return []


def _strings(nodes: Iterable[ast.expr | None]) -> list[str]:
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
