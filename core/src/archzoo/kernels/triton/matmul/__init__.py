"""Matmuls, with plain and with quantised weights."""
