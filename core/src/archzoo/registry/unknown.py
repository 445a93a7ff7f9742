"""What to do about a checkpoint that no installed architecture claims."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from archzoo.registry import plugin_index, wrappers
from archzoo.registry.architecture import Architecture

_PLUGIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")


def remedy(
    raw: Mapping[str, Any], installed: Mapping[str, Architecture], model: Sequence[str]
) -> str:
    """`model` holds the arguments that name the checkpoint on the command line."""
    plugins = {item.plugin for item in installed.values()}
    if (ours := shipped(raw)) and ours[-1] not in plugins:
        folders = " ".join(f"./plugins/{name}" for name in ours if name not in plugins)
        return (
            f"It is in archzoo-{ours[-1]}, which is not installed: run `pip install {folders}` "
            "in an archzoo checkout."
        )
    return _next_steps(raw, installed, model)


def shipped(raw: Mapping[str, Any]) -> list[str]:
    """Our plugin for the config, after those that it needs."""
    index = plugin_index.entries()
    model_type, classes = raw.get("model_type"), set(raw.get("architectures") or ())
    held = wrappers.held(raw) or model_type
    types = {held} if wrappers.known(raw) else {model_type, held}
    evidence = {
        name: 2 * (types <= {*entry.model_types}) + bool(classes & {*entry.classes})
        for name, entry in index.items()
    }
    name = max(evidence, key=evidence.__getitem__)
    return [*index[name].needs, name] if evidence[name] >= (2 if model_type else 1) else []


def _next_steps(
    raw: Mapping[str, Any], installed: Mapping[str, Architecture], model: Sequence[str]
) -> str:
    from transformers import __version__
    from transformers.models.auto import modeling_auto

    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    model_type, inner = raw.get("model_type"), wrappers.held(raw)
    encoders = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if raw.get("is_encoder_decoder") or (inner or model_type) in encoders:
        return "It is an encoder or has one, and archzoo runs only decoder-only models."
    known = next(
        (name for name in (inner, model_type) if isinstance(name, str) and name in causal), None
    )
    code = raw.get("auto_map")
    has_code = isinstance(code, Mapping) and "AutoModelForCausalLM" in code
    if known is None:
        state = "has no causal language model for it"
    else:
        state = "has it" if known == model_type else f"has its language model, {known}"
    if inner in installed and wrappers.known(raw) is None:
        return (
            f"Its language model, {inner}, is installed, but this wrapper is not known to leave "
            "text as it is. Save the language model alone, or claim the wrapper in a plugin."
        )
    steps = []
    if installed and (model_type in causal or has_code) and inner is None:
        words = ["archzoo", "check", *model, "--architecture", _nearest(raw, installed)]
        command = shlex.join(words + ["--trust-remote-code"] * (model_type not in causal))
        steps.append(f"To test it against an installed family: `{command}`.")
    taken = {item.plugin for item in installed.values()} | set(installed)
    # A port of the wrapper loads this checkpoint. One of the language model has yet to claim it.
    source = model_type if known and known == wrappers.usually_held(model_type) else known
    name = str(source or model_type)
    if not _PLUGIN_NAME.fullmatch(name) or len(name) > 40 or name in taken:
        name = "my-model"
    steps.append(f"To start a port: `archzoo new {name}{f' --from {source}' if source else ''}`.")
    return " ".join([f"transformers {__version__} {state}.", *steps])


def _nearest(raw: Mapping[str, Any], installed: Mapping[str, Architecture]) -> str:
    """By the keys of the config, which is a guess: that is what the check is for."""

    def likeness(name: str) -> tuple[float, bool]:
        item = installed[name]
        read = item.config._keys()
        return 2 * len(read & raw.keys()) - len(read), item.plugin == name

    return max(installed, key=likeness)
