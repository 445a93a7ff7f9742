"""What is timed. Every system is driven through the same function, on the same lengths."""

import random
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from archzoo.errors import ArchzooError

Generate = Callable[[list[list[int]], list[int], float], None]
"""Continue each prompt by exactly its number of new tokens, at a temperature, and wait for it."""


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: tuple[tuple[int, int], ...]
    """(prompt tokens, new tokens) for each request."""
    figure: str
    """"latency", "prompt" or "new" tokens a second, or "decode": new ones without the first."""
    temperature: float = 0.0
    runs: int = 3

    @property
    def unit(self) -> str:
        return "ms" if self.figure == "latency" else "tok/s"

    @property
    def longest(self) -> int:
        return max(prompt + new for prompt, new in self.lengths)


def _drawn(count: int, low: int, high: int) -> tuple[tuple[int, int], ...]:
    draw = random.Random(0).randint
    return tuple((draw(low, high), draw(low, high)) for _ in range(count))


_NAMED = [
    Workload("first-token", ((128, 1),), "latency"),
    Workload("decode-1", ((128, 257),), "decode"),
    Workload("decode-long", ((30000, 257),), "decode"),
    Workload("prefill", ((2000, 1),) * 8, "prompt"),
    Workload("offline", _drawn(256, 100, 1024), "new", temperature=0.6, runs=1),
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
    names = ", ".join(known.name for known in _NAMED)
    raise ArchzooError(f"there is no workload {name!r}; use {names} or decode-N for a batch of N")


def measure(
    load: Workload, generate: Generate, vocab: int, draw: random.Random | None = None
) -> float:
    """The median figure, after a warm-up. Prompts are fresh each time, so no prefix is reused."""
    ids, choices = range(min(vocab, 10000)), (draw or random.Random()).choices
    new = [count for _, count in load.lengths]

    def seconds(counts: list[int]) -> float:
        prompts = [choices(ids, k=length) for length, _ in load.lengths]
        start = time.perf_counter()
        generate(prompts, counts, load.temperature)
        return time.perf_counter() - start

    def median(counts: list[int]) -> float:
        seconds([min(count, 8) for count in counts])
        return statistics.median(seconds(counts) for _ in range(load.runs))

    if load.figure == "latency":
        return 1000 * median(new)
    if load.figure == "prompt":
        return sum(length for length, _ in load.lengths) / median(new)
    if load.figure == "new":
        return sum(new) / median(new)
    return (sum(new) - len(new)) / (median(new) - median([1] * len(new)))
