"""Salesforce's CTRL architecture."""

from archzoo import Architecture, hookimpl
from archzoo_ctrl.ctrl import CTRL


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [CTRL]
