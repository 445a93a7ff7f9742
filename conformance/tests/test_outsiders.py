"""A package from `archzoo new`, and the example, installed and tested outside this checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder

from archzoo_conformance import checks

ROOT = Path(__file__).parents[2]
EXAMPLE, APERTUS = ROOT / "examples/archzoo-orion", ROOT / "plugins/apertus"


@pytest.fixture
def installed(tmp_path):
    """Runs a module with a package's wheel installed beside what is there."""

    def run(package, *words, **variables):
        with ZipFile(next(WheelBuilder(str(package)).build(directory=str(tmp_path)))) as wheel:
            wheel.extractall(tmp_path / "site")
        environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        environment |= {"PYTHONPATH": str(tmp_path / "site"), **variables}
        command = [sys.executable, *map(str, words)]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


@pytest.mark.slow
def test_a_new_package_passes_untouched(command, installed, tmp_path):
    assert command("new", "my-Model2", "--dir", tmp_path / "deep/er").status == 0
    package = tmp_path / "deep/er/archzoo-my-Model2"
    ran = installed(package, "-m", "pytest", "-v", package)
    outcomes = dict(re.findall(r"test_conformance\[my_model2-(\w+)\] (\w+)", ran.stdout))
    assert ran.returncode == 0, ran.stdout
    skipped = dict.fromkeys(["draft", "kernels", "wrapper", "spellings"], "SKIPPED")
    assert outcomes == dict.fromkeys(checks.ALL, "PASSED") | skipped


@pytest.mark.slow
def test_the_example_passes(installed):
    ran = installed(EXAMPLE, "-m", "pytest", "-p", "no:cacheprovider", EXAMPLE / "tests")
    assert ran.returncode == 0 and f"{len(checks.ALL) - 4} passed" in ran.stdout, ran.stdout


@pytest.mark.slow
def test_the_guides_kernel_runs_and_is_right(installed):
    pytest.importorskip("triton")
    script = (
        "from archzoo.cli.main import main\n"
        "from archzoo_apertus.xielu import XIELU\n"
        "XIELU.reference = lambda *_: 1 / 0\n"
        "main()"
    )
    case = '{"config": {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 40, '
    case += '"num_hidden_layers": 1, "num_attention_heads": 2, '
    case += '"rope_parameters": {"rope_type": "default"}}, "batch": [[3, 1]]}'
    words = "--device", "cpu", "--backend", "triton", "--architecture", "apertus", "--replay", case
    ran = installed(APERTUS, "-c", script, "check", *words, TRITON_INTERPRET="1")
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_the_guide_quotes_real_code():
    source = "".join(p.read_text() for folder in (APERTUS, EXAMPLE) for p in folder.rglob("*.py"))
    port = (ROOT / "docs/authors.md").read_text().partition("\n## Layers")[0]
    quotes = re.findall(r"```python\n(.*?)```", port, re.DOTALL)
    assert quotes and [q for q in quotes if not all(p in source for p in q.split("\n\n\n"))] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *(
            (name, "cannot name a plugin")
            for name in ["", "7b", "../up", "a b", "a--b", "é", "a\n"]
        ),
        ("llama", "installed already"),
        ("core", "installed already"),
        ("phi3", "taken by the plugin 'llama'"),
    ],
)
def test_bad_names_write_nothing(name, message, command, tmp_path):
    ran = command("new", name, "--dir", tmp_path)
    assert ran.status == 2 and message in ran.err and not any(tmp_path.iterdir())


def test_new_overwrites_nothing(command, tmp_path):
    (tmp_path / "archzoo-mine").mkdir()
    (kept := tmp_path / "archzoo-mine/README.md").write_text("mine")
    assert command("new", "mine", "--dir", tmp_path).status == 2
    assert command("new", "other", "--dir", kept).status == 2
    assert kept.read_text() == "mine"
