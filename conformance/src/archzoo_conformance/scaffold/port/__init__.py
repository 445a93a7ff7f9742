"""`archzoo new --from`: the dull part of a port, from a family's classes in transformers.

`examples` finds tiny configs that transformers runs, and `samples` saves them as checkpoints.
`nearest` tries the model of each installed family on those, as a `candidate`: an `excerpt` of its
source, with the new family's config (`config_source`) and tensors (`pairing`, `map_source`).
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from archzoo import Architecture
from archzoo_conformance.oracles import library
from archzoo_conformance.scaffold.port import nearest, render
from archzoo_conformance.scaffold.port.config_source import Keys
from archzoo_conformance.scaffold.port.examples import examples_of, probes
from archzoo_conformance.scaffold.port.family import Family
from archzoo_conformance.scaffold.port.samples import Sample


@dataclass(frozen=True)
class Port:
    model_type: str
    prefix: str
    """Of the names of its classes."""
    sources: dict[str, str]
    """The modules that are written for it, by file name."""
    findings: list[str]
    """What was measured, in sentences."""
    todo: list[str]

    @property
    def requires(self) -> list[str]:
        """The distributions of the plugins from which it imports."""
        modules = re.findall(r"^from (archzoo_\w+)\.(?!examples )", self.sources["model.py"], re.M)
        return sorted({module.replace("_", "-") for module in modules})


def port(model_type: str, module: str, installed: Mapping[str, Architecture]) -> Port:
    """`module` is the name of the package that will hold the sources."""
    family = Family(model_type)
    owners = [
        a.plugin for a in installed.values() if family.model_type in (a.model_type, *a.model_types)
    ]
    if owners and family.wrapper:  # under the same name, it would contest the owner's checkpoints
        family.entry, owners = family.wrapper[1], []
    examples = examples_of(family)
    with TemporaryDirectory(prefix="archzoo-", ignore_cleanup_errors=True) as folder:
        samples = [Sample(family, config, Path(folder)) for config in examples.configs]
        same = list(installed)
        further = (Sample(family, config, Path(folder)) for config in probes(family, examples))
        for sample in chain(samples, further):
            if not (same := [name for name in same if sample.is_matched_by(installed[name])]):
                break
        start = nearest.choose(Keys(family, examples), samples, list(installed.values()))
        matched = start.matched
    reference = f"{family.model_class.__name__} of transformers {library.VERSION}"
    findings = []
    if family.model_type != model_type:
        loads = "loads from" if family.wrapper else "does not claim"
        findings.append(
            f"{model_type} is multimodal. This is its language model, {family.model_type}, which "
            f"{loads} its checkpoints."
        )
    if owners:
        findings.append(
            f"The plugin {owners[0]!r} has {family.model_type} already. With both installed, "
            "choose one with --plugin."
        )
    if same:
        findings.append(
            f"An installed family already matches: {', '.join(same)}. Its logits are those of "
            f"{reference} on tiny random weights, with each option switched."
        )
    else:
        findings.append(f"No installed family has the logits of {reference}.")
    if matched:
        outcome = f"gives the reference's logits on {matched} of {len(samples)} tiny examples"
    else:
        outcome = "does not give the reference's logits yet"
    layout = ", with interleaved RoPE," * start.interleaved
    findings.append(f"The model starts from {start.origin.model_type}{layout} and {outcome}.")
    sources = {
        "model.py": render.model(start, module, done=matched == len(samples)),
        "examples.py": render.examples(examples.configs, module),
    }
    return Port(family.model_type, family.prefix, sources, findings, render.todo(start))
