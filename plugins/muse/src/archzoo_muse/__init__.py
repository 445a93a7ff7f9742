"""Meta's Muse Glimmer and Muse Spark architectures."""

from archzoo import Architecture, hookimpl
from archzoo_muse.muse_glimmer import MUSE_GLIMMER
from archzoo_muse.muse_spark import MUSE_SPARK


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [MUSE_GLIMMER, MUSE_SPARK]
