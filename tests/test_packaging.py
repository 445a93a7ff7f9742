"""Wheels built from this checkout, installed with pip where the checkout cannot be seen."""

import json
import os
import re
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder

import tiny_models
from archzoo import Completion

ROOT = Path(__file__).parents[1]
MEMBERS = [ROOT / "core", ROOT / "conformance", *sorted(ROOT.glob("plugins/*/"))]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("wheels"))
    return {m: Path(next(WheelBuilder(str(m)).build(directory=folder))) for m in MEMBERS}


def test_every_member_is_listed_wherever_members_are():
    root = tomllib.loads((ROOT / "pyproject.toml").read_text())
    development = (ROOT / "requirements-dev.txt").read_text().splitlines()
    for member in MEMBERS:
        name, path = f"archzoo-{member.name}", member.relative_to(ROOT).as_posix()
        assert f"{name} @ {{root:uri}}/{path}" in root["project"]["dependencies"]
        assert name in root["tool"]["uv"]["sources"]
        assert f"-e ./{path}" in development


def test_every_wheel_is_whole_typed_and_licensed(wheels):
    for member, path in wheels.items():
        with ZipFile(path) as wheel:
            names, info = set(wheel.namelist()), "-".join(path.name.split("-")[:2]) + ".dist-info"
            assert "License-Expression: Apache-2.0" in wheel.read(f"{info}/METADATA").decode()
            assert wheel.read(f"{info}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
        files = [f for f in (member / "src").rglob("*") if f.is_file() and f.suffix != ".pyc"]
        assert {f.relative_to(member / "src").as_posix() for f in files} <= names
        assert any(name.endswith("/py.typed") for name in names)


@pytest.mark.skipif(os.name != "posix", reason="builds an environment from symbolic links")
def test_core_and_one_plugin_run_that_family_and_nothing_else(wheels, tmp_path):
    # The new environment borrows every package but ours, and Triton, which a CPU does not need.
    home = tmp_path / "env"
    venv.create(home, symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    for entry in (entry for path in site.getsitepackages() for entry in Path(path).glob("*")):
        link = packages / entry.name
        if not re.search("archzoo|^triton$|__pycache__", entry.name) and not link.exists():
            link.symlink_to(entry)

    def run(*command):
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    chosen = wheels[ROOT / "core"], wheels[ROOT / "plugins/olmo2"]
    pip = sys.executable, "-m", "pip", "--python", home / "bin/python"
    installed = run(*pip, "install", "--no-index", "--no-compile", *chosen)
    assert installed.returncode == 0, installed.stderr

    reference = tiny_models.save(tmp_path / "olmo2", tiny_models.byte_level(), model_type="olmo2")
    tiny_models.save(tmp_path / "llama")
    archzoo = home / "bin/archzoo"
    done = run(archzoo, "generate", "olmo2", "hello", "--json", "--device", "cpu")
    assert (done.returncode, done.stderr) == (0, "")
    tiny_models.assert_greedy(Completion(**json.loads(done.stdout)), reference)
    refused = run(archzoo, "generate", "llama", "hello")
    assert refused.returncode == 2
    assert re.search(
        r"no architecture matches .* Installed: (olmo\w+[,.] )+Install", refused.stderr
    )
    assert "archzoo-conformance" in run(archzoo, "check").stderr
