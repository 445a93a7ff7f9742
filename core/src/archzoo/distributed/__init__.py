"""Processes and collectives. Nothing here knows a model."""
