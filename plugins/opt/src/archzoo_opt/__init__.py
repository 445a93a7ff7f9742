"""Meta's OPT and XGLM architectures."""

from archzoo import Architecture, hookimpl
from archzoo_opt.opt import OPT
from archzoo_opt.xglm import XGLM


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [OPT, XGLM]
