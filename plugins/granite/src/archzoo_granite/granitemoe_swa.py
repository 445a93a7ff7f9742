"""Granite's windowed attention, with experts and a shared expert."""

from archzoo import Architecture
from archzoo_granite import examples
from archzoo_granite.granite_swa import SwaConfig
from archzoo_granite.granitemoeshared import (
    WEIGHTS,
    GraniteMoeSharedConfig,
    GraniteMoeSharedForCausalLM,
)


class GraniteMoeSWAConfig(SwaConfig, GraniteMoeSharedConfig):
    pass


class GraniteMoeSWAForCausalLM(GraniteMoeSharedForCausalLM):
    pass


GRANITEMOE_SWA = Architecture(
    entry_class=GraniteMoeSWAForCausalLM,
    config=GraniteMoeSWAConfig,
    weights=WEIGHTS,
    model_type="granitemoe_swa",
    examples=examples.GRANITEMOE_SWA,
)
