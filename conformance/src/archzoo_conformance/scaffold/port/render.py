"""A port's modules and its list of what is left to do."""

import re
import subprocess
import sys
import textwrap
from collections.abc import Sequence

from archzoo import ArchzooError
from archzoo_conformance.keys.edits import Config
from archzoo_conformance.scaffold.port.candidate import Candidate
from archzoo_conformance.scaffold.port.literals import literal

_WIDTH = 100


def model(start: Candidate, module: str, done: bool) -> str:
    family, entry = start.family, start.family.entry
    heading = (
        f"{family.prefix}. The model started as a copy of archzoo's {start.origin.model_type}."
    )
    if not done:
        heading += (
            f"\n\nTODO: make it compute what transformers' {family.model_class.__name__} does.\n"
        )
    claims = ""
    if family.wrapper is not None:
        wrapper, name = family.wrapper
        claims = f"model_types={literal([wrapper])},"
        claims += f"class_names={literal([name])}," * (name != entry)
    return _formatted(
        f'''"""{heading}"""

from {module}.examples import EXAMPLES
{start.source}


ARCHITECTURE = Architecture(
    entry_class={entry},
    config={start.config_class},
    weights={start.weights[1]},
    model_type={literal(family.model_type)},{claims}
    examples=EXAMPLES,
)
''',
        module,
    )


def examples(configs: Sequence[Config], module: str) -> str:
    tiny, *others = configs
    changes = [{k: v for k, v in config.items() if tiny.get(k, ...) != v} for config in others]
    listed = ", ".join(["TINY", *(f"TINY | {literal(change)}" for change in changes)])
    if len(listed) > _WIDTH - len("EXAMPLES = []"):  # `TINY | {` would be split after `TINY`
        names = [f"OPTIONS_{n + 1}" if len(changes) > 1 else "OPTIONS" for n in range(len(changes))]
        listed = ", ".join(["TINY", *(f"TINY | {name}" for name in names)])
        named = "".join(f"{n} = {literal(c)}\n" for n, c in zip(names, changes, strict=True))
    else:
        named = ""
    heading = (
        "Tiny configs for the check. Each option that is changed moves the reference's logits."
    )
    source = f'"""{heading}"""\n\nTINY: dict[str, object] = {literal(tiny)}\n{named}'
    return _formatted(f"{source}EXAMPLES = [{listed}]\n", module)


def todo(start: Candidate) -> list[str]:
    biases, blocks = start.disagreements
    lists = {
        "Keys that the reference reads, and the model does not yet": start.config.unread(
            start.model
        ),
        "Stored tensors that no module takes yet": start.map.without_module,
        "Modules for which no stored tensor was found": start.map.without_tensor,
        "Modules that lack a bias, or have one too many, in some example": biases,
        "Modules that are not in the right blocks in some example": blocks,
    }
    unbuilt = [str(index) for index, fit in enumerate(start.fits) if not fit]
    lists["Examples for which the model cannot be built yet"] = unbuilt
    if not start.matched:
        lists["Tensors that were placed by their shape, and may be misplaced"] = start.map.guessed
        fused = (r.ways[0] for r in start.map.rules if r.exists and len(r.ours) > 1)
        lists["Fused tensors, whose order is a guess"] = [
            way.names[0] for way in fused if len(way.names) == 1
        ]
        guesses = [
            name
            for name, choices in start.config.choices.items()
            if len(choices) > 1 and not name.endswith("bias")  # the tensors settle those
        ]
        origin = start.origin.model_type
        lists[f"Keys of {origin} that the family lacks, for which a value was guessed"] = guesses
    constants = re.findall(r"(\w+): ClassVar|@property\s+def (\w+)", start.model)
    lists["Constants to inline, with the branches that they rule out"] = [*map("".join, constants)]
    items = [f"{what}: {', '.join(names)}" for what, names in lists.items() if names]
    file = start.family.model_class.__module__.replace(".", "/") + ".py"
    maths = [f"The maths: compare the model with {file}"] * (start.matched < len(start.samples))
    return [*maths, *items, *start.config.todo]


def _formatted(source: str, module: str) -> str:
    """With its imports pruned and sorted, by ruff. Comments are wrapped here, as ruff does not."""
    shared = "--isolated", "--no-cache", "--quiet", f"--line-length={_WIDTH}", "-"
    ours = (
        f"lint.isort={{known-first-party=['archzoo', '{module}'], split-on-trailing-comma=false}}"
    )
    fix = "check", "--fix-only", "--select=F401,F811,I", "--config", ours
    for command in fix, ("format",):
        ran = subprocess.run(
            [sys.executable, "-P", "-m", "ruff", *command, *shared],
            input=source,
            capture_output=True,
            encoding="utf-8",
        )
        if ran.returncode:
            raise ArchzooError(f"ruff could not format the new source: {ran.stderr.strip()}")
        source = ran.stdout
    return "".join(f"{part}\n" for line in source.splitlines() for part in _wrapped(line))


def _wrapped(line: str) -> list[str]:
    indent, mark, text = line.partition("# ")
    if len(line) <= _WIDTH or indent.strip():
        return [line]
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent + mark, subsequent_indent=indent + mark
    )
