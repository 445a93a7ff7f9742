"""Time what a draft costs on a GPU when it is never right, beside plain decoding.

    python scripts/speculation_cost.py TARGET DRAFT... [--contexts 128,2000] [--batches 1,32]

A DRAFT is ngram, mtp or a folder. Folders need only a config.json, since the weights are random.
"""

import argparse
import random
import statistics
import time
from itertools import product
from typing import Any

import archzoo
from archzoo.testing import always_drafting

NEW, REPEATS = 256, 3
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "penalty": {"presence_penalty": 2.0},
    "few-tokens": {"temperature": 10.0, "logit_bias": dict.fromkeys(range(24), 1000.0), "seed": 0},
}
"""A greedy random model repeats itself, and n-grams are right. With the penalty they find no match,
and with few tokens they find one at most steps and are wrong."""


def step_ms(model: archzoo.Model, batch: int, context: int, sampling: str, new: int = NEW) -> float:
    """Wall-clock, through `generate`, less the prompts' time. The first run captures the graphs."""
    draw, times = random.Random(0), []

    def seconds(count: int) -> float:
        prompts = [draw.choices(range(model._vocab), k=context) for _ in range(batch)]
        start = time.perf_counter()
        model.generate(prompts, count, ignore_eos=True, **SAMPLING[sampling])
        return time.perf_counter() - start

    for _ in range(1 + REPEATS):
        times.append(seconds(1 + new) - seconds(1))
    return 1000 * statistics.median(times[1:]) / new


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("drafts", nargs="+")
    parser.add_argument("--contexts", type=numbers, default=[128], help="Prompt lengths.")
    parser.add_argument("--batches", type=numbers, default=[1, 32])
    parser.add_argument("--sampling", choices=SAMPLING, default="penalty")
    parser.add_argument("--draft-tokens", type=int, default=3)
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    cases = list(product(given.batches, given.contexts, [given.sampling]))
    tokens = max(batch * (context + NEW + 128) for batch, context, _ in cases)
    options: dict[str, Any] = {"random_weights": True, "cache_tokens": 2 * tokens}
    options |= {"device": given.device, "draft_tokens": given.draft_tokens}

    with archzoo.load(given.target, **options) as model:
        plain = [step_ms(model, *case) for case in cases]
    for draft in given.drafts:
        with archzoo.load(given.target, draft=draft, **options) as model:
            for case, step in zip(cases, plain, strict=True):
                own = step_ms(model, *case)
                line = f"{draft}, batch {case[0]}, context {case[1]}: a plain step {step:.2f} ms, "
                line += f"with the draft {own:.2f} ms ({own / step - 1:+.1%})"
                if draft != "ngram":
                    with always_drafting(model):
                        whole = step_ms(model, *case, NEW // 8)
                    line += f", a round {whole:.2f} ms ({whole / step:.2f}x)"
                stats = model.stats()
                print(f"{line}; {stats.accepted_tokens} of {stats.drafted_tokens} accepted so far")


if __name__ == "__main__":
    main()
