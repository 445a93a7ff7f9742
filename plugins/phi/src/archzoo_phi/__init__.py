"""Microsoft's Phi-1, Phi-2, Phi-3.5-MoE and Phi-4-multimodal architectures."""

from archzoo import Architecture, hookimpl
from archzoo_phi.phi import PHI
from archzoo_phi.phi4_multimodal import PHI4_MULTIMODAL
from archzoo_phi.phimoe import PHIMOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [PHI, PHIMOE, PHI4_MULTIMODAL]
