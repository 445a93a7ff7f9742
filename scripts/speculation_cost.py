"""Time a round of speculation on a GPU, beside one step of plain decoding.

    python scripts/speculation_cost.py TARGET DRAFT [--contexts 128,2000] [--draft-tokens 3]

Both need only a config.json. The weights are random, so this shows costs and no speed-up.
"""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

import archzoo
from archzoo.bench.workloads import Workload, measure
from archzoo.engine.runner.runner import Launched, Runner
from archzoo.engine.scheduler import Plan

NEW = 65


def token_ms(model: archzoo.Model, context: int) -> float:
    """Wall-clock, through `generate`. Each round gives one token, as no proposal is accepted."""

    def generate(prompts: list[list[int]], counts: list[int], options: object) -> None:
        [completion] = model.generate(prompts, counts[0], ignore_eos=True)
        if completion.accepted_tokens > 1:
            raise SystemExit("the draft was accepted, so tokens do not count rounds")

    return 1000 / measure(Workload("decode", ((context, NEW),), "decode"), generate, model._vocab)


@contextmanager
def target_passes(rows: int) -> Iterator[list[float]]:
    """On leaving, the GPU's milliseconds for each of the target's steps of this many rows."""
    launch, times = Runner.launch, list[float]()
    events: list[Any] = []

    def timed(runner: Runner, plan: Plan) -> Launched:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2_000_000)  # a millisecond, in which the host gets ahead of the GPU
        start.record()
        launched = launch(runner, plan)
        end.record()
        if len(plan.decodes) == rows:
            events.append((start, end))
        return launched

    with patch.object(Runner, "launch", timed):
        yield times
    torch.cuda.synchronize()
    times += [start.elapsed_time(end) for start, end in events]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--contexts", default="128,2000,8000", help="Prompt lengths.")
    parser.add_argument("--draft-tokens", type=int, default=3)
    given = parser.parse_args()
    contexts, rows = [int(word) for word in given.contexts.split(",")], given.draft_tokens + 1
    options: dict[str, Any] = {"random_weights": True, "cache_tokens": 2 * max(contexts) + 1024}

    with archzoo.load(given.target, "cuda", **options) as model:
        plain = [token_ms(model, context) for context in contexts]
    options |= {"draft": given.draft, "draft_tokens": given.draft_tokens}
    with archzoo.load(given.target, "cuda", **options) as model:
        for context, step in zip(contexts, plain, strict=True):
            whole = token_ms(model, context)
            with target_passes(rows) as times:
                token_ms(model, context)
            verify = statistics.median(times)
            print(
                f"context {context}: a decode step {step:.2f} ms, "
                f"verifying {rows} tokens {verify:.2f} ms ({verify / step:.3f}x), "
                f"a whole round {whole:.2f} ms ({whole / step:.3f}x)"
            )


if __name__ == "__main__":
    main()
