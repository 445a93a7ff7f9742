"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

from archzoo_sarvam.examples import SARVAM_MOE

PARAM2MOE = SARVAM_MOE
