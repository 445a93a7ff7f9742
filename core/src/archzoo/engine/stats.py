"""Counters of an engine's work."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Stats:
    """A snapshot from `model.stats()`. Totals count from the moment the model was loaded."""

    running: int = 0
    """Sequences that hold KV cache now."""
    waiting: int = 0
    """Sequences that are queued or preempted now."""
    kv_cache_usage: float = 0.0
    """The share of the KV cache's pages that running sequences hold now, from 0 to 1."""
    steps: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    """Those of `prompt_tokens` that the prefix cache served."""
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
