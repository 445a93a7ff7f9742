"""The Mamba and Mamba-2 architectures."""

from archzoo import Architecture, hookimpl
from archzoo_mamba.mamba import MAMBA
from archzoo_mamba.mamba2 import MAMBA2


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MAMBA, MAMBA2]
