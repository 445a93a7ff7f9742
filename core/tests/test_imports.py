"""What core imports from outside. The order inside it is a contract in .importlinter."""

import re
from pathlib import Path

import archzoo

ROOT = Path(archzoo.__file__).parent


def imported_from(package):
    """The dotted names that core, but for the benchmark, imports from packages that match."""
    source = "".join(
        path.read_text() for path in ROOT.rglob("*.py") if not path.is_relative_to(ROOT / "bench")
    )
    modules = re.findall(rf"^ *import ({package}\S*)", source, re.M)
    lists = re.findall(rf"^ *from ({package}\S*) import (\([^)]*\)|.*)", source, re.M)
    return modules + [f"{at}.{name.strip()}" for at, names in lists for name in split(names)]


def split(names):
    return names.strip("(), \n").split(",")


def test_core_imports_no_plugin_and_no_model_of_transformers():
    assert not imported_from("archzoo_")
    borrowed = imported_from("transformers")
    borrowed.remove("transformers.generation.logits_process")  # once, for the harness to match `hf`
    borrowed.remove("transformers.PreTrainedConfig")  # once, to tell AutoTokenizer the model_type
    # To say whether it has a model_type, and which one a wrapper holds.
    tables = r"transformers\.(__version__|CONFIG_MAPPING|models\.auto\.modeling_auto(\.\w+_NAMES)?)"
    borrowed = [name for name in borrowed if not re.fullmatch(tables, name)]
    # The dynamic-module loader is for a checkpoint's own tokenizer, and `chat_` for tools.
    allowed = re.compile(r"tokenizer|dynamic_module|utils\.chat_", re.IGNORECASE)
    assert borrowed and not [name for name in borrowed if not allowed.search(name)]


def test_every_public_name_resolves():
    assert all(hasattr(archzoo, name) for name in archzoo.__all__)
    assert not hasattr(archzoo, "nothing")
