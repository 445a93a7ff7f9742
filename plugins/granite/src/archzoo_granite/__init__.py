"""Granite's windowed, shared-expert and hybrid architectures."""

from archzoo import Architecture, hookimpl
from archzoo_granite.bamba import BAMBA
from archzoo_granite.granite_swa import GRANITE_SWA
from archzoo_granite.granitemoe_swa import GRANITEMOE_SWA
from archzoo_granite.granitemoehybrid import GRANITEMOEHYBRID
from archzoo_granite.granitemoeshared import GRANITEMOESHARED


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [GRANITEMOEHYBRID, GRANITE_SWA, GRANITEMOESHARED, GRANITEMOE_SWA, BAMBA]
