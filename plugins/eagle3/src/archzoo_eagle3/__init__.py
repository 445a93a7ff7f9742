"""EAGLE-3 drafts, for speculative decoding."""

from archzoo import Draft, hookimpl
from archzoo_eagle3.eagle3 import EAGLE3


@hookimpl
def archzoo_drafts() -> list[Draft]:
    return [EAGLE3]
