"""Plugins as a careless author would write them: one plain example, and a key misread."""

from dataclasses import replace

from pydantic import model_validator

from archzoo import ArchzooError, testing
from archzoo_conformance.errors import Skip
from archzoo_conformance.scenarios import Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

ABSENT = object()


def plain(architecture):
    """With its first example alone, less every key but the sizes that keep the model as small."""

    def size(config):
        try:
            module = testing.blueprint(architecture, config).module
        except ArchzooError:
            return None
        return sum(parameter.numel() for parameter in module.parameters())

    example = dict(architecture.examples[0])
    for path, value in list(_leaves(example)):
        without = put(example, path, ABSENT)
        if path.startswith("rope_"):
            without = put(example, path.partition(".")[0], ABSENT)
        count = size(without)
        is_size = type(value) is int and count != size(example)
        if count is not None and count < 2 * size(example) and not is_size:
            example = without if _has_reference(architecture, without) else example
    return replace(architecture, examples=[example])


def reading(architecture, edit):
    """The architecture, if it saw each config.json through `edit`."""

    class Misread(architecture.config):
        @model_validator(mode="wrap")
        @classmethod
        def _misread(cls, raw, parse):
            return parse(edit(raw) if isinstance(raw, dict) else raw)

    return replace(architecture, config=Misread)


def ignoring(architecture, *paths):
    """It has the first example's values of these keys built in, so that example still passes."""

    def edit(raw):
        for path in paths:
            raw = put(raw, path, get(architecture.examples[0], path))
        return raw

    return reading(architecture, edit)


def defaulting(architecture, paths, value):
    """Where none of the keys is given, it takes `value`, or what that makes of the config."""

    def edit(raw):
        if any(get(raw, path) is not ABSENT for path in paths):
            return raw
        return put(raw, paths[0], value(raw) if callable(value) else value)

    return reading(architecture, edit)


def rebuilt(architecture, edit):
    """`edit(model, config)` runs once the model is built."""

    class Edited(architecture.entry_class):
        def __init__(self, config):
            super().__init__(config)
            edit(self, config)

    Edited.__name__ = architecture.entry_class.__name__
    return replace(architecture, entry_class=Edited)


def get(config, path):
    for name in path.split("."):
        config = config.get(name, ABSENT) if isinstance(config, dict) else ABSENT
    return config


def put(config, path, value):
    name, _, rest = path.partition(".")
    if rest and value is ABSENT and not config.get(name):
        return config
    if rest and not isinstance(config.get(name) or {}, dict):  # which the plugin is to refuse
        return config
    new = put(config.get(name) or {}, rest, value) if rest else value
    return {k: v for k, v in (config | {name: new}).items() if v is not ABSENT}


def _has_reference(architecture, config):
    try:
        with TinyCheckpoint(architecture, config, 0) as tiny:
            return tiny.oracle.logits(Tokens((0, 1))) is not None
    except (Skip, KeyError, RuntimeError):
        return False


def _leaves(config, prefix=""):
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
