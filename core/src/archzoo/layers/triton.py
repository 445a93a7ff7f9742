"""Device functions for a plugin's Triton kernels. Unlike `archzoo.layers`, this imports Triton."""

from archzoo.kernels.triton.common import dot_as, pdl_sync, pdl_trigger, pdl_wait, softplus, tanh
from archzoo.kernels.triton.recurrent.states import (
    is_decoding,
    load_decode,
    load_sequence,
    load_state,
    store_state,
)

__all__ = [
    "dot_as",
    "is_decoding",
    "load_decode",
    "load_sequence",
    "load_state",
    "pdl_sync",
    "pdl_trigger",
    "pdl_wait",
    "softplus",
    "store_state",
    "tanh",
]
