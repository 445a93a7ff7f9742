"""Mamba-2's Triton kernels.

With programmatic dependent launch (PDL), each loads only weights, indices and earlier steps' states
before it waits.
"""
