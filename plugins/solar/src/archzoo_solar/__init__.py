"""Upstage's Solar Open architecture."""

from archzoo import Architecture, hookimpl
from archzoo_solar.solar_open import SOLAR_OPEN


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [SOLAR_OPEN]
