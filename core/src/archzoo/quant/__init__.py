"""Quantised weights: reading each stored format, and quantising 16-bit ones."""
