"""Copying a logits processor for one sequence.

`copy.deepcopy` will not do. It shares a function's variables, fails on modules and compiled
grammars, and duplicates tokenizers and models. It also cuts a processor off from the list in which
its caller collects what it sees; here, what a copy records is written back after each step.
"""

import copy
import enum
import io
import itertools
import re
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

from archzoo.errors import BadRequest

REMEDY = "pass a Sampling with a processor of its own for each prompt, with n=1"
Tees = dict[int, Iterator[Any]]
"""By a generator's id, an iterator over the same items that can be copied."""

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, frozenset, object})
_CONTAINERS = (list, dict, set, deque)
_NO_STATE = (type, ModuleType, enum.Enum, io.IOBase, torch.nn.Parameter)
_READ_ONLY_CLASS = re.compile(
    r"(Tokenizer(Fast|Info|Data|PrefixTree)?|PreTrainedTokenizerBase|Vocabulary|CompiledGrammar"
    r"|^outlines_core.*\.Index)$"
)
_SHARED_MODULE = re.compile(
    r"(archzoo|_?thread(ing)?|_?queue|logging|multiprocessing|concurrent|asyncio|socket|unittest"
    r"|tempfile|pathlib|tqdm|rich|pandas|datasets|tokenizers|sentencepiece|tiktoken)(\.|$)"
)
"""Their objects are a way to the outside, or data that a processor only reads."""
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_TABLE_ENTRIES, _TABLE_BYTES = 1000, 8 << 20
"""From these sizes on, a container or an array may be a lookup table, and not state."""
_TRIE_NODES = 100
_EMPTY = object()


class Copier:
    """Makes one sequence's copies. It raises `TypeError` for state that cannot be copied."""

    def __init__(self, tees: Tees) -> None:
        self._tees = tees
        self._copies: dict[int, tuple[Any, Any]] = {}
        """By id, each original and its copy. Holding the original keeps its id in use."""
        self._in_object = False
        self.mirrors: list[Callable[[], None]] = []

    def processor(self, processor: Any) -> Any:
        owner = getattr(processor, "__self__", processor)
        if isinstance(owner, torch.nn.Module) and id(owner) not in self._copies:
            self._object(owner)  # it is the processor, and not a model that one holds
        return self._copy(processor)

    def write_back(self) -> None:
        for mirror in self.mirrors:
            mirror()

    def _copy(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if not _is_shared(value):
            return self._keep(value, self._new(value))
        if isinstance(value, _CONTAINERS):
            self.mirrors.append(partial(_check_table, self._keep(value, value), len(value)))
        return value

    def _keep(self, value: Any, new: Any) -> Any:
        return self._copies.setdefault(id(value), (value, new))[1]

    def _new(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._copy(value.__self__))
        if isinstance(value, BuiltinMethodType):
            owner = self._copy(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if isinstance(value, partial):
            keywords = {name: self._copy(item) for name, item in value.keywords.items()}
            return partial(self._copy(value.func), *self._copy(value.args), **keywords)
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))([self._copy(item) for item in value])
        if isinstance(value, _CONTAINERS):
            return self._container(value)
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        if isinstance(value, GeneratorType):
            return copy.copy(self._tees.setdefault(id(value), itertools.tee(value, 1)[0]))
        if type(value).__name__.endswith(("Matcher", "Interpreter")):
            for method in "fork", "deep_copy":  # xgrammar's and llguidance's
                if hasattr(value, method):
                    return getattr(value, method)()
        return self._object(value)

    def _function(self, function: FunctionType) -> FunctionType:
        code, old_cells = function.__code__, function.__closure__ or ()
        cells = [self._keep(cell, CellType()) for cell in old_cells]
        # A script keeps a processor's state in globals; a library keeps its own there.
        names = set() if code.co_filename.startswith(_LIBRARIES) else _names(code)
        old, names = function.__globals__, names & function.__globals__.keys()
        scope = self._scope(old) if names else old
        new: FunctionType = self._keep(function, FunctionType(code, scope, closure=tuple(cells)))
        for old_cell, cell in zip(old_cells, cells, strict=True):
            if _contents(cell) is _EMPTY and (held := _contents(old_cell)) is not _EMPTY:
                cell.cell_contents = held  # so that a function that refers to itself skips it
                cell.cell_contents = self._copy(held)
                if type(held) in _SCALARS and not self._in_object:
                    self.mirrors.append(_CellMirror(old_cell, cell))
        for name in names:
            scope[name] = self._copy(old[name])
        new.__defaults__ = self._copy(function.__defaults__)
        new.__kwdefaults__ = self._values(function.__kwdefaults__ or {})
        vars(new).update(self._values(vars(function)))
        return new

    def _scope(self, old: dict[str, Any]) -> Any:
        if id(old) not in self._copies:
            self.mirrors.append(_Mirror(old, self._keep(old, dict(old)), overwrites=True))
        return self._copies[id(old)][1]

    def _container(self, value: Any) -> Any:
        new = self._keep(value, copy.copy(value))
        items = () if isinstance(value, set) else _items(value)
        for key, item in list(items):
            if type(item) not in _SCALARS:
                new[key] = self._copy(item)
        if hasattr(value, "__dict__"):
            vars(new).update(self._values(vars(value)))
        self.mirrors.append(_Mirror(value, new, overwrites=not self._in_object))
        return new

    def _object(self, value: Any) -> Any:
        kind = type(value)
        try:
            new = self._keep(value, object.__new__(kind))
        except TypeError:  # a class written in C or Rust
            return _native_copy(value)
        outer, self._in_object = self._in_object, True
        if hasattr(value, "__dict__"):
            vars(new).update(self._values(_class_containers(kind) | vars(value)))
        for slot in (slot for base in kind.__mro__ for slot in vars(base).values()):
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    slot.__set__(new, self._copy(slot.__get__(value)))
        self._in_object = outer
        return new

    def _values(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {name: self._copy(value) for name, value in attributes.items()}


def _is_shared(value: Any) -> bool:
    """Whether it is no part of a sequence's state."""
    kind = type(value)
    if isinstance(value, _NO_STATE):
        return True
    if isinstance(value, torch.nn.Module):
        return next(value.parameters(), None) is not None
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.nbytes >= _TABLE_BYTES
    if isinstance(value, (tuple, *_CONTAINERS)):
        return (len(value) >= _TABLE_ENTRIES and _is_table(value)) or _is_trie(value)
    if _SHARED_MODULE.match(kind.__module__):
        return True
    if hasattr(kind, "__del__") and not callable(value) and not isinstance(value, Iterator):
        return True  # it owns a resource, which a copy would free a second time
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return any(map(_READ_ONLY_CLASS.search, names))


def _is_table(container: Any) -> bool:
    """State of a table's size is numbers, as counts or token ids are, or starts out blank."""
    first = next(iter(container))
    if isinstance(container, dict):
        key, first, last = first, container[first], next(reversed(container.values()))
        if isinstance(key, str | bytes) and first is not last and type(first) is int:
            return True  # a vocabulary
    blank = isinstance(first, (str, *_CONTAINERS)) and not first
    return not (blank or isinstance(first, int | float | None))


def _is_trie(container: Any) -> bool:
    """Whether tokens or characters lead from it, level by level, to many nodes of one type.

    A dict with the keys 0, 1, ... is state instead: each row's current node.
    """
    if not isinstance(container, dict) or all(row in container for row in range(len(container))):
        return False
    kind, levels, count = type(next(iter(container.values()))), [container], 0
    if kind in _SCALARS or len(_children(container, kind)) < len(container):
        return False
    while levels and count < _TRIE_NODES:
        for node in _children(levels.pop(), kind):
            held = [node] if isinstance(node, dict) else getattr(node, "__dict__", {}).values()
            inner = [item for item in held if isinstance(item, dict) and _children(item, kind)]
            levels += inner
            count += bool(inner)
    return count >= _TRIE_NODES


def _children(level: dict[Any, Any], kind: type) -> list[Any]:
    tokens = (key for key in level if type(key) is int or (type(key) is str and len(key) == 1))
    return [level[key] for key in tokens if type(level[key]) is kind]


def _check_table(table: Any, length: int) -> None:
    if len(table) < length:
        raise BadRequest(
            f"the logits_processor takes entries out of a {type(table).__name__} of {length}, "
            f"which is too large to copy for each sequence; {REMEDY}"
        )


def _class_containers(kind: type) -> dict[str, Any]:
    """`history = []` in a class's body is state too, when it is reached through `self`."""
    found = {name: item for base in kind.__mro__[::-1] for name, item in vars(base).items()}
    return {k: v for k, v in found.items() if isinstance(v, _CONTAINERS) and not k.startswith("__")}


def _native_copy(value: Any) -> Any:
    """What cannot be copied and does not advance, such as a compiled grammar, is shared."""
    try:
        return copy.deepcopy(value)
    except Exception:
        if isinstance(value, Iterator) or type(value).__name__.endswith("Matcher"):
            raise TypeError(f"its {type(value).__name__} cannot be copied") from None
        return value


class _Mirror:
    """Adds to the caller's container what a sequence has added to its copy.

    With `overwrites`, changed entries follow too. An object's stay as they are, since they are
    its state far more often than a record, and so the object serves for another call.
    """

    def __init__(self, original: Any, own: Any, overwrites: bool, fresh: bool = False) -> None:
        self._original, self._own = original, own
        self._length = 0 if fresh else len(own)
        self._before: dict[Any, Any] | None = None
        if overwrites and self._length < _TABLE_ENTRIES and not isinstance(own, set):
            self._before = {} if fresh else dict(_items(own))
        self._nested: list[_Mirror] = []

    def __call__(self) -> None:
        original, own = self._original, self._own
        before = self._before or {}
        for key, old in before.items():
            present = key in own if isinstance(own, dict) else key < min(len(own), len(original))
            if present and (new := own[key]) is not old and type(new) in _SCALARS:
                now = original.get(key) if isinstance(original, dict) else original[key]
                original[key] = _merged(now, old, new)
                before[key] = new
        if (added := len(own) - self._length) > 0:
            if isinstance(own, set):
                original |= own
            elif isinstance(own, dict):
                for key in list(itertools.islice(reversed(own), added))[::-1]:
                    self._add(key, own[key])
            else:
                original.extend(list(itertools.islice(reversed(own), added))[::-1])
        self._length = len(own)
        for mirror in self._nested:
            mirror()

    def _add(self, key: Any, new: Any) -> None:
        original = self._original
        if type(new) in _CONTAINERS and type(original.setdefault(key, type(new)())) is type(new):
            self._nested.append(_Mirror(original[key], new, self._before is not None, fresh=True))
        elif self._before is not None or key not in original:
            counts = isinstance(original, defaultdict) or hasattr(original, "most_common")
            original[key] = _merged(original.get(key), 0, new) if counts else new
            if self._before is not None:
                self._before[key] = new


class _CellMirror:
    """Passes a `nonlocal` assignment on to the caller's variable."""

    def __init__(self, original: CellType, own: CellType) -> None:
        self._original, self._own, self._before = original, own, own.cell_contents

    def __call__(self) -> None:
        if (new := _contents(self._own)) is not self._before and new is not _EMPTY:
            self._original.cell_contents = _merged(_contents(self._original), self._before, new)
            self._before = new


def _merged(callers: Any, old: Any, new: Any) -> Any:
    """A count of calls adds up over the sequences. Of any other value, the last one stays."""
    counts = type(callers) is type(old) is type(new) is int and new == old + 1
    return callers + 1 if counts else new


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def _names(code: CodeType) -> set[str]:
    """The globals that code may use, among other names."""
    inner = (_names(item) for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*inner)
