"""Benchmarks, through the public `generate`."""
