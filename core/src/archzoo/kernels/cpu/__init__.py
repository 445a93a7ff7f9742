"""Faster forms of the reference operations for a CPU, from what ships in torch."""
