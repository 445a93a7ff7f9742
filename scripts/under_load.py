"""Measure the model object under load, with random weights.

    python scripts/under_load.py CONFIG_FOLDER... [--only repeat,crowd,score,queue]

repeat  distinct results from one request in random batches, with deterministic=True
crowd   mixed requests through a cache a tenth of their demand: any lost, and memory on the way
score   the memory that scoring one long prompt takes beyond weights and cache
queue   host time for each request, with a short queue and with one ten times as long

`repeat` runs on every folder, and the others on the first. The exit status is 1 if results
differ, a request is lost or a measurement fails.
"""

import argparse
import gc
import hashlib
import random
import sys
import time
import traceback
from pathlib import Path
from unittest.mock import patch

import torch

import archzoo
from archzoo import Model, Sampling
from archzoo.engine.runner.runner import Launched
from archzoo.engine.scheduler import Plan
from archzoo.testing import reset_prefix_cache


def load(folder: str, args: argparse.Namespace, cache: int, deterministic: bool = False) -> Model:
    return archzoo.load(
        folder,
        args.device,
        args.dtype,
        random_weights=True,
        cache_tokens=cache,
        deterministic=deterministic,
    )


def tokens(model: Model, draw: random.Random, length: int) -> list[int]:
    return draw.choices(range(model._vocab), k=length)


def memory(model: Model, peak: bool = False) -> float:
    """Megabytes that torch holds on the GPU, or that this Linux process holds."""
    if model.device.type == "cuda":
        held = torch.cuda.max_memory_reserved if peak else torch.cuda.memory_reserved
        return held(model.device) / 1e6
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0]) * 1024 / 1e6


def repeat(folder: str, args: argparse.Namespace) -> tuple[bool, str]:
    """Neighbours vary the row count. Emptying the cache or not varies the prefix hits."""
    draw, results = random.Random(0), set()
    own = Sampling(max_new_tokens=5, temperature=1.0, seed=0, top_logprobs=5, ignore_eos=True)
    with load(folder, args, 2048, deterministic=True) as model:
        prompt, scheduler = tokens(model, draw, 150), model._engine.scheduler
        most = scheduler.max_batch_tokens
        for run in range(args.runs):
            count = draw.choice([0, 1, 3, 7, 15, 30])
            prompts = [tokens(model, draw, draw.randint(1, 30)) for _ in range(count)]
            samplings = [Sampling(max_new_tokens=draw.randint(1, 5)) for _ in prompts]
            place = draw.randint(0, count)
            prompts.insert(place, prompt)
            samplings.insert(place, own)
            scheduler.max_batch_tokens = draw.choice([100, most, most])
            if run % 2:
                reset_prefix_cache(model)
            results.add(repr(model.generate(prompts, sampling=samplings)[place]))
        scheduler.max_batch_tokens, logits = most, set()
        for length in 1, 40, 200:
            rows = model.logits([tokens(model, draw, length), prompt[:20]])[1]
            logits.add(hashlib.sha256(rows.cpu().numpy().tobytes()).digest())
    found = f"{len(results)} distinct from {args.runs} runs; {len(logits)} from 3 of whole logits"
    return len(results) == len(logits) == 1, found


def crowd(folder: str, args: argparse.Namespace) -> tuple[bool, str]:
    """One call, with memory read as each tenth of the results comes in."""
    draw = random.Random(0)
    sizes = [(draw.randint(1, 60), draw.randint(1, 16)) for _ in range(args.requests)]
    demand = sum(map(sum, sizes))
    with load(folder, args, demand // 10) as model:
        common = tokens(model, draw, 60)
        prompts = [common[:n] if draw.random() < 0.2 else tokens(model, draw, n) for n, _ in sizes]
        samplings = [
            Sampling(max_new_tokens=new, temperature=draw.choice([0.0, 1.0]), ignore_eos=True)
            for _, new in sizes
        ]
        whole, readings = set(), []
        for count, (index, done) in enumerate(model.as_completed(prompts, sampling=samplings), 1):
            if (done.prompt_token_ids, len(done.token_ids)) == (prompts[index], sizes[index][1]):
                whole.add(index)
            if 10 * count % len(prompts) < 10:
                readings.append(round(memory(model)))
        pool = model._engine.scheduler.pool
        lost, leaked = len(prompts) - len(whole), pool.count - pool.available
        cache = f"a cache of {model._engine.capacity} tokens for a demand of {demand}"
    found = f"{len(prompts)} requests, {cache}: {lost} lost, {leaked} pages leaked; MB: {readings}"
    return lost == leaked == 0, found


def score(folder: str, args: argparse.Namespace) -> tuple[bool, str]:
    with load(folder, args, args.tokens) as model:
        prompt = tokens(model, random.Random(0), args.tokens)
        if model.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(model.device)
        before, start = memory(model), time.perf_counter()
        [scores] = model.score([prompt])
        seconds, extra = time.perf_counter() - start, memory(model, peak=True) - before
    whole = len(scores.logprobs) == args.tokens - 1 and bool(scores.logprobs.isfinite().all())
    return whole, f"{args.tokens} tokens in {seconds:.2f} s, with {extra:.0f} MB more at the peak"


def queue(folder: str, args: argparse.Namespace) -> tuple[bool, str]:
    """Processor time outside the forward passes, the least of three rounds."""
    draw, inside = random.Random(0), []
    spent: dict[int, list[float]] = {args.requests // 10: [], args.requests: []}
    with load(folder, args, 32768) as model:
        runner, launch = model._engine.runner, model._engine.runner.launch

        def timed(plan: Plan) -> Launched:
            start = time.process_time()
            launched = launch(plan)
            inside.append(time.process_time() - start)
            return launched

        gc.freeze()  # or a full collection would charge a round for every imported library
        with patch.object(runner, "launch", timed):
            for count in [*spent] * 3:
                prompts = [tokens(model, draw, 1) for _ in range(count)]
                inside.clear()
                start = time.process_time()
                model.generate(prompts, 4, ignore_eos=True)
                spent[count].append((time.process_time() - start - sum(inside)) / count)
        gc.unfreeze()
    return True, ", ".join(f"{min(s) * 1e6:.0f} us each of {count}" for count, s in spent.items())


def main() -> int:
    measures = {measure.__name__: measure for measure in (repeat, crowd, score, queue)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--only", default="repeat,crowd,score")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--tokens", type=int, default=100_000)
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - measures.keys():
        parser.error(f"--only takes {', '.join(measures)}, not {', '.join(unknown)}")
    status = 0
    for name in args.only.split(","):
        for folder in args.folders if name == "repeat" else args.folders[:1]:
            start = time.perf_counter()
            try:
                passed, found = measures[name](folder, args)
            except Exception:  # the other measurements are still worth having
                passed, found = False, traceback.format_exc()
            status |= not passed
            seconds = time.perf_counter() - start
            print(f"{name}, {Path(folder).name}: {found} ({seconds:.1f} s in all)", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
