"""Microsoft's Phi-1, Phi-2 and Phi-3.5-MoE architectures."""

from archzoo import Architecture, hookimpl
from archzoo_phi.phi import PHI
from archzoo_phi.phimoe import PHIMOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [PHI, PHIMOE]
