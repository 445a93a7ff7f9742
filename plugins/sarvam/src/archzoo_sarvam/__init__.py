"""Sarvam's architectures."""

from archzoo import Architecture, hookimpl
from archzoo_sarvam.sarvam_mla import SARVAM_MLA
from archzoo_sarvam.sarvam_moe import SARVAM_MOE


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [SARVAM_MOE, SARVAM_MLA]
