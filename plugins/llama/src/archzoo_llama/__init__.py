"""Llama and its close kin."""

from archzoo import Architecture, hookimpl
from archzoo_llama.llama import LLAMA


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [LLAMA]
