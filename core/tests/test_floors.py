"""The shape of core: who may import whom."""

import ast
import re
from pathlib import Path

import archzoo

ROOT = Path(archzoo.__file__).parent
FLOORS = [
    "errors",
    "device",
    "distributed",
    "kernels",
    "quant",
    "layers",
    "registry",
    "checkpoint",
    "tokenizer",
    "loader",
    "lora",
    "engine",
    "api",
    "explain",
    "convert",
    "harness",
    "bench",
    "cli",
]


def imports():
    """(floor, file, dotted name) for every import, those inside functions too."""
    for path in ROOT.rglob("*.py"):
        floor = path.relative_to(ROOT).parts[0].removesuffix(".py")
        if floor.startswith("__"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((floor, path.name, prefix + alias.name) for alias in node.names)


def test_each_floor_imports_only_from_below():
    upward = []
    for floor, file, name in imports():
        package, target, *_ = [*name.split("."), ""]
        if package == "archzoo" and target != "__version__":
            # The package's public names come from every floor up to the model's.
            height = FLOORS.index(target) if target in FLOORS else FLOORS.index("bench")
            if height > FLOORS.index(floor):
                upward.append(f"{floor}/{file} imports {name}")
    assert not upward


def test_core_imports_no_plugin_and_no_model_of_transformers():
    names = {name for floor, _, name in imports() if floor != "bench"}
    assert not [name for name in names if name.startswith("archzoo_")]
    borrowed = {name for name in names if name.startswith("transformers")}
    # The dynamic-module loader is for a checkpoint's own tokenizer.
    assert not [name for name in borrowed if not re.search("Tokenizer|dynamic_module", name)]


def test_every_public_name_resolves():
    assert all(hasattr(archzoo, name) for name in archzoo.__all__)
    assert not hasattr(archzoo, "nothing")
