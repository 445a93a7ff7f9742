"""ByteDance's Seed-OSS architecture."""

from archzoo import Architecture, hookimpl
from archzoo_seed.seed_oss import SEED_OSS


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [SEED_OSS]
