"""The public names and signatures, on which other people's plugins and programs stand.

After a deliberate addition, rewrite the snapshot with `python tests/test_api_snapshot.py`. A line
that changes or goes breaks somebody: keep the old form working instead.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

SNAPSHOT = Path(__file__).with_suffix(".txt")
MODULES = "archzoo", "archzoo.layers", "archzoo.layers.triton", "archzoo_conformance"
INTERNAL = re.compile(r"\.(extra_repr|spec|(Model|Stream|QKNorm)\.__init__)\(")
"""Reachable, but only ever called by core."""
SPECIAL = re.compile(r"__(init|call|enter|exit|r?add|r?mul|sub|neg|truediv)__")


def signature(function):
    """Names, kinds and defaults. Annotations are left out: their text varies with Python."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def is_ours(value):
    return getattr(value, "__module__", "").startswith("archzoo")


def members(cls):
    if issubclass(cls, BaseModel):
        for name, field in cls.model_fields.items():
            default = field.get_default(call_default_factory=True)
            yield name if field.is_required() else f"{name} = {default!r}"
    elif dataclasses.is_dataclass(cls):
        yield from (f.name for f in dataclasses.fields(cls) if not f.name.startswith("_"))
    else:
        yield from getattr(cls, "_fields", ())
    owners = reversed([base for base in cls.__mro__ if is_ours(base)])
    for name, value in {k: v for owner in owners for k, v in vars(owner).items()}.items():
        if name.startswith("_") and not SPECIAL.fullmatch(name):
            continue
        if isinstance(value, property):
            yield name
        elif inspect.isfunction(getattr(value, "__func__", value)) and is_ours(value):
            yield name + signature(getattr(cls, name))


def describe():
    lines = set()
    exported = {name for module in MODULES for name in import_module(module).__all__}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                bases = [base for base in value.__mro__[1:] if is_ours(base)]
                lines.add(
                    f"{path}({', '.join(b.__name__ for b in bases if b.__name__ in exported)})"
                )
                lines.update(f"{path}.{member}" for member in members(value))
            elif inspect.isfunction(function := getattr(value, "fn", value)):  # or Triton's
                lines.add(path + signature(function))
            else:
                lines.add(f"{path} = {value}" if isinstance(value, int) else path)
    return sorted(line for line in lines if not INTERNAL.search(line))


def test_nothing_public_was_changed_or_removed():
    assert sorted(set(SNAPSHOT.read_text().splitlines()) - set(describe())) == []


def test_nothing_became_public_by_accident():
    assert sorted(set(describe()) - set(SNAPSHOT.read_text().splitlines())) == []


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(describe()) + "\n")
