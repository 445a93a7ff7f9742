"""Sdists and wheels, the lock, what `make` installs, and an install away from the checkout."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tiny_models
from archzoo import Completion, __version__
from built_wheels import metadata_of, wheel_of

ROOT = Path(__file__).parents[1]
TOP = [file for file in ROOT.glob("*/pyproject.toml") if not file.match("archzoo-*/*")]
MEMBERS = sorted(file.parent for file in [*TOP, *ROOT.glob("plugins/*/pyproject.toml")])


def unpacked_sdist(source, folder):
    path = Path(next(SdistBuilder(str(source)).build(directory=str(folder))))
    with tarfile.open(path) as sdist:
        sdist.extractall(folder, filter="data")
    return folder / path.name.removesuffix(".tar.gz")


def needs(wheel):
    """Its requirements on this platform, without the extras."""
    requirements = map(Requirement, metadata_of(wheel).requires)
    return [r for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Each is built from its sdist, away from the checkout."""
    folder = tmp_path_factory.mktemp("wheels")
    return {member: wheel_of(unpacked_sdist(member, folder), folder) for member in MEMBERS}


def test_every_package_has_the_one_version_and_its_folders_name(wheels):
    for member, wheel in wheels.items():
        found = metadata_of(wheel)
        assert (found.name, found.version) == (f"archzoo-{member.name}", __version__)
    assert f"archzoo-core=={__version__}" in metadata_of(wheels[ROOT / "conformance"]).requires


def test_the_root_needs_every_package_beside_it_and_has_cores_extras(wheels, tmp_path):
    def extras(wheel):
        return {line for line in metadata_of(wheel).requires if "extra ==" in line}

    moved = unpacked_sdist(ROOT, tmp_path).resolve()
    for folder in "plugins/otter", "otter2", "archzoo-scaffolded":
        (moved / folder).mkdir()
        name = f"archzoo-{Path(folder).name.removeprefix('archzoo-')}"
        (moved / folder / "pyproject.toml").write_text(f'project.name = "{name}"')
    wheel = wheel_of(moved, tmp_path)
    folders = [moved / m.relative_to(ROOT) for m in MEMBERS]
    folders += [moved / "plugins/otter", moved / "otter2"]
    assert {r.name: r.url for r in needs(wheel)} == {
        f"archzoo-{folder.name}": folder.as_uri() for folder in folders
    }
    assert metadata_of(wheel).version == __version__
    assert extras(wheel) == extras(wheels[ROOT / "core"])
    assert {"flashinfer", "harness"} <= set(metadata_of(wheel).metadata.get_all("Provides-Extra"))


def test_a_plugin_declares_the_plugins_that_it_imports(wheels):
    for plugin in (member for member in MEMBERS if member.parent.name == "plugins"):
        source = "".join(path.read_text() for path in plugin.glob("src/**/*.py"))
        imported = set(re.findall(r"^ *(?:from|import) archzoo_(\w+)", source, re.M))
        # Only conformance imports a plugin's references, so they may import it undeclared.
        others = {f"archzoo-{name}" for name in imported - {plugin.name, "conformance"}}
        assert others <= {r.name for r in needs(wheels[plugin])}, plugin.name


def test_the_lock_is_current_and_names_no_host_or_path(wheels):
    def requirements(file):
        lines = (line.split("#")[0].strip() for line in (ROOT / file).read_text().splitlines())
        found = map(Requirement, filter(None, lines))
        return [r for r in found if not r.marker or r.marker.evaluate()]

    assert "/" not in (ROOT / "requirements-lock.txt").read_text()
    pins = {r.name: next(iter(r.specifier)).version for r in requirements("requirements-lock.txt")}
    wanted = requirements("requirements-dev.txt") + [r for w in wheels.values() for r in needs(w)]
    for need in (r for r in wanted if not r.name.startswith("archzoo")):
        pin = pins.get(canonicalize_name(need.name))
        assert pin and pin in need.specifier, f"{need} is not locked: run `make lock`"


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_finds_packages_by_folder_and_installs_only_what_is_stale(tmp_path):
    runtime = {"core", "conformance", "plugins/otter"}
    projects = [f"{name}/pyproject.toml" for name in (*runtime, "server", "archzoo-scaffolded")]
    sources = [*projects, "requirements-lock.txt", "requirements-dev.txt"]

    def write(names, time):
        for path in (tmp_path / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            os.utime(path, (time, time))

    def installs(target, changed=None):
        """The packages and requirements files that a dry run gives to pip."""
        write(sources, 1000)
        write([changed] if changed else [], 3000)
        command = "make", "--dry-run", "--file", ROOT / "Makefile", target
        plan = subprocess.check_output(command, cwd=tmp_path, text=True)
        return set(re.findall(r" -[er] (?:\./)?(\S+)", plan))

    everything = runtime | {"server", "requirements-dev.txt"}
    assert (installs("demo"), installs("setup")) == (runtime, everything)
    write([".venv/bin/pip", ".venv/runtime", ".venv/development"], 2000)
    assert installs("demo") == installs("setup") == set()
    for changed in "requirements-lock.txt", "requirements-dev.txt", "server/pyproject.toml":
        assert (installs("demo", changed), installs("setup", changed)) == (set(), everything)
    changed = "plugins/otter/pyproject.toml"
    assert installs("demo", changed) == installs("setup", changed) == runtime


def test_every_wheel_is_whole_typed_and_licensed(wheels):
    for member, path in wheels.items():
        with zipfile.ZipFile(path) as wheel:
            names, info = set(wheel.namelist()), "-".join(path.name.split("-")[:2]) + ".dist-info"
            assert "License-Expression: Apache-2.0" in wheel.read(f"{info}/METADATA").decode()
            assert wheel.read(f"{info}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
        files = [f for f in (member / "src").rglob("*") if f.is_file() and f.suffix != ".pyc"]
        assert {f.relative_to(member / "src").as_posix() for f in files} <= names
        assert any(name.endswith("/py.typed") for name in names)


@pytest.mark.slow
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
    assert "not installed: run `pip install ./plugins/llama`" in refused.stderr
    assert "archzoo-conformance" in run(archzoo, "check").stderr
