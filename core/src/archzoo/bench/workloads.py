"""What is timed. Every system is driven through the same function, on the same lengths."""

import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from archzoo.errors import ArchzooError

Generate = Callable[[list[list[int]], list[int], Mapping[str, Any]], None]
"""Continue each prompt by exactly its number of new tokens, with these `Sampling` options."""


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: tuple[tuple[int, int], ...]
    """(prompt tokens, new tokens) for each request."""
    figure: str
    """"latency", "prompt" or "new" tokens a second, or "decode": new ones without the first."""
    options: Mapping[str, Any] = field(default_factory=dict)
    runs: int = 3
    shared: int = 0
    """Leading tokens that all prompts have in common."""

    @property
    def unit(self) -> str:
        return "ms" if self.figure == "latency" else "tok/s"

    @property
    def longest(self) -> int:
        return max(prompt + new for prompt, new in self.lengths)


def _drawn(count: int, low: int, high: int) -> tuple[tuple[int, int], ...]:
    draw = random.Random(0).randint
    return tuple((draw(low, high), draw(low, high)) for _ in range(count))


_ROLLOUTS = {"n": 8, "temperature": 1.0, "top_p": 0.95, "logprobs": True}
_PENALTIES = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
_NAMED = [
    Workload("first-token", ((128, 1),), "latency"),
    Workload("decode-1", ((128, 257),), "decode"),
    Workload("decode-long", ((30000, 257),), "decode"),
    Workload("prefill", ((2000, 1),) * 8, "prompt"),
    Workload("prefill-long", ((30000, 1),), "prompt"),
    Workload("offline", _drawn(256, 100, 1024), "new", {"temperature": 0.6}, runs=1),
    Workload("short", ((128, 128),) * 1024, "new", runs=1),
    Workload("rollouts", ((300, 256),) * 32, "new", _ROLLOUTS, runs=1),
    Workload("penalties", ((256, 128),) * 64, "new", _PENALTIES),
    Workload("shared-prefix", ((4064, 128),) * 128, "new", runs=1, shared=4000),
    Workload("mixed", _drawn(32, 8, 96), "new", runs=1),
]
GPU_DEFAULTS = ("first-token", "decode-1", "decode-32", "prefill", "offline")
CPU_DEFAULTS = ("first-token", "decode-1", "mixed")


def workload(name: str) -> Workload:
    for known in _NAMED:
        if known.name == name:
            return known
    if batch := re.fullmatch(r"decode-([1-9]\d{0,3})", name):
        return Workload(name, ((512, 129),) * int(batch[1]), "decode")
    if context := re.fullmatch(r"context-([1-9]\d{0,6})", name):
        return Workload(name, ((int(context[1]), 513),), "decode")
    if prompt := re.fullmatch(r"prefill-([1-9]\d{0,6})", name):
        return Workload(name, ((int(prompt[1]), 1),), "prompt")
    names = ", ".join(known.name for known in _NAMED)
    raise ArchzooError(
        f"there is no workload {name!r}; use {names}, context-N to decode after N tokens, "
        "prefill-N for one prompt of N, or decode-N for a batch of N"
    )


def measure(
    load: Workload, generate: Generate, vocab: int, draw: random.Random | None = None
) -> float:
    """The median figure, after a warm-up. Prompts are fresh each time, so no run helps the next."""
    ids, choices = range(min(vocab, 10000)), (draw or random.Random()).choices
    new = [count for _, count in load.lengths]

    def seconds(counts: list[int]) -> float:
        shared = choices(ids, k=load.shared)
        prompts = [shared + choices(ids, k=length - load.shared) for length, _ in load.lengths]
        start = time.perf_counter()
        generate(prompts, counts, load.options)
        return time.perf_counter() - start

    def median(counts: list[int]) -> float:
        seconds([min(count, 8) for count in counts])
        return statistics.median(seconds(counts) for _ in range(load.runs))

    if load.figure == "latency":
        return 1000 * median(new)
    if load.figure == "prompt":
        return sum(length for length, _ in load.lengths) / median(new)
    if load.figure == "new":
        return sum(new) * int(load.options.get("n", 1)) / median(new)
    return (sum(new) - len(new)) / (median(new) - median([1] * len(new)))
