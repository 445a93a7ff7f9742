"""Meta's OPT and architectures."""

from archzoo import Architecture, hookimpl
from archzoo_opt.opt import OPT


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [OPT]
