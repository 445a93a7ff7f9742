"""One benchmark run and its report."""

import gc
import platform
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from archzoo.api.model import Model
from archzoo.bench import baseline, workloads
from archzoo.bench.bandwidth import read_bandwidth, step_bytes
from archzoo.bench.workloads import Workload
from archzoo.engine.sampling import Sampling
from archzoo.layers.module import held_bytes


@dataclass
class Result:
    workload: str
    unit: str
    archzoo: float | None = None
    transformers: float | None = None
    speedup: float | None = None
    step_ms: float | None = None
    bandwidth_share: float | None = None
    skipped: str | None = None


@dataclass
class Report:
    model: str
    device: str
    dtype: str
    backend: str
    versions: dict[str, str]
    read_bytes_per_second: float
    weight_bytes: int
    cache_bytes: int
    peak_bytes: int | None = None
    """The most that torch held on the GPU; None on a CPU."""
    results: list[Result] = field(default_factory=list)
    schema: int = 1


def benchmark(
    name: str,
    model: Model,
    loads: Sequence[Workload],
    against: Callable[[], workloads.Generate] | None,
    progress: Callable[[str], None],
) -> Report:
    """Time the model, close it, and then time the baseline in the memory that it freed."""
    on_gpu, vocab = model.device.type == "cuda", model._vocab
    report = _time_model(name, model, loads, progress)
    model.close()
    if against is not None:
        generate = against()
        for load, result in zip(loads, report.results, strict=True):
            if result.archzoo is not None:
                progress(f"{load.name} with transformers")
                result.transformers = workloads.measure(baseline.shortened(load), generate, vocab)
                ratio = result.archzoo / result.transformers
                result.speedup = 1 / ratio if load.figure == "latency" else ratio
        del generate
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()
    return report


def _time_model(
    name: str, model: Model, loads: Sequence[Workload], progress: Callable[[str], None]
) -> Report:
    engine, device = model._engine, model.device
    module, on_gpu = engine.runner.model, device.type == "cuda"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    report = Report(
        name,
        torch.cuda.get_device_name(device) if on_gpu else cpu,
        str(model.dtype).removeprefix("torch."),
        model.backend,
        _versions(),
        read_bandwidth(device, engine.runner.backend),
        held_bytes(module),
        engine.runner.kv_cache.nbytes,
    )
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)

    def generate(prompts: list[list[int]], counts: list[int], options: Mapping[str, Any]) -> None:
        own = {n: Sampling(max_new_tokens=n, ignore_eos=True, **options) for n in set(counts)}
        completions = model.generate(prompts, sampling=[own[n] for n in counts], progress=False)
        assert [len(c.token_ids) for c in completions[:: options.get("n", 1)]] == counts

    draw = random.Random(1)  # all ranks must draw the same prompts
    for load in loads:
        report.results.append(result := Result(load.name, load.unit))
        if load.longest > (room := min(model.max_length, engine.capacity)):
            result.skipped = f"needs sequences of {load.longest} tokens; there is room for {room}"
            continue
        progress(load.name)
        result.archzoo = workloads.measure(load, generate, model._vocab, draw)
        if load.figure == "decode":
            seconds = len(load.lengths) / result.archzoo
            result.step_ms = 1000 * seconds
            result.bandwidth_share = (
                step_bytes(module, load) / seconds / report.read_bytes_per_second
            )
    report.peak_bytes = torch.cuda.max_memory_reserved(device) if on_gpu else None
    return report


def _versions() -> dict[str, str]:
    found = {}
    for package in "archzoo-core", "torch", "triton", "transformers":
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
