"""Proves that a plugin or a checkpoint computes what its reference computes."""
