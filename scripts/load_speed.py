"""Time a checkpoint's way from the page cache to the device: archzoo against from_pretrained.

    python scripts/load_speed.py FOLDER_WITH_A_CONFIG [--dir DIR]

It writes a random bf16 checkpoint to a temporary folder. Each side is timed from the folder's name
until its weights are on the device; archzoo's cache and kernel compiles are left out.
"""

import argparse
import json
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from archzoo.checkpoint.source import Source
from archzoo.device import parse_device
from archzoo.loader.bindings import Alternatives, bind
from archzoo.loader.blueprint import Blueprint
from archzoo.loader.fill import load_weights
from archzoo.loader.match import match

SHARDS, BLOCK = 8, 2**23 + 7


def write(config: Path, folder: Path) -> int:
    """Each tensor repeats one random block from its own offset, so that this is only copying."""
    shutil.copyfile(config, folder / "config.json")
    plan = Blueprint.read(Source(folder), None)
    rules = bind(plan.module, plan.architecture._weight_map(plan.config))
    shapes = {
        b.name: b.shape()
        for ways in rules
        for b in ways[0]
        if not (plan.module.head.tied and b.slots[0].name == "head.weight")
    }
    block = torch.randn(BLOCK).mul_(0.02).bfloat16().view(torch.int16).repeat(2).numpy()
    files = [f"model-{n + 1:05}-of-{SHARDS:05}.safetensors" for n in range(SHARDS)]
    places, sizes = {}, dict.fromkeys(files, 0)
    for name in sorted(shapes, key=lambda name: -prod(shapes[name])):
        places[name] = min(sizes, key=sizes.__getitem__)
        sizes[places[name]] += 2 * prod(shapes[name])

    def write_shard(file: str) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        names, end = sorted(name for name in shapes if places[name] == file), 0
        for name in names:
            start, end = end, end + 2 * prod(shapes[name])
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                count, offset = prod(shapes[name]), hash(name) % BLOCK
                for done in range(0, count, BLOCK):
                    out.write(block[offset : offset + min(BLOCK, count - done)].data)

    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(write_shard, files))
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(sizes.values())


def load_ours(folder: Path, device: torch.device) -> list[Alternatives]:
    source = Source(folder)
    plan = Blueprint.read(source, None)
    weight_map = plan.architecture._weight_map(plan.config)
    rules = bind(plan.module, weight_map)
    with plan.tensors(source, rules) as tensors:
        matches = match(rules, tensors, weight_map.ignore, plan.module.head.tied)
        load_weights(plan.module, matches, device, torch.bfloat16)
    return rules


def load_theirs(folder: Path, device: torch.device) -> Any:
    if find_spec("accelerate") is None:
        print("device_map needs accelerate; loading on the CPU and then moving")
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        return model.to(device)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map=device.type
    )


def private_memory() -> int:
    """Resident bytes that no file backs; all resident bytes where the kernel does not say."""
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    sizes = {words[0]: int(words[1]) * 1024 for words in lines if words[-1] == "kB"}
    return sizes["RssAnon:"] + sizes["RssShmem:"] if "RssAnon:" in sizes else sizes["VmRSS:"]


def timed(label: str, load: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    samples, done = [private_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(private_memory())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    loaded = load()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - start
    done.set()
    peak = max(*samples, private_memory())
    print(
        f"{label}: {seconds:.2f} s; peak private memory {peak / 1e9:.2f} GB, "
        f"{(peak - samples[0]) / 1e9:.2f} GB more than before",
        flush=True,
    )
    return loaded, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dir", help="where to write the checkpoint")
    arguments, device = parser.parse_args(), parse_device("auto")
    with TemporaryDirectory(dir=arguments.dir) as temporary:
        folder, start = Path(temporary), time.perf_counter()
        size = write(arguments.folder / "config.json", folder)
        print(f"wrote {size / 1e9:.2f} GB in {time.perf_counter() - start:.1f} s", flush=True)
        # Neither side pays for imports or for the device's context.
        with torch.device("meta"):
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        torch.zeros(1, device=device).cpu()
        rules, ours = timed("archzoo", lambda: load_ours(folder, device), device)
        model, theirs = timed("from_pretrained", lambda: load_theirs(folder, device), device)
        state = model.state_dict()
        bindings = [binding for ways in rules for binding in ways[0]]
        if unequal := [b.name for b in bindings if not torch.equal(b.export(), state[b.name])]:
            raise SystemExit(f"the weights differ: {unequal}")
        print(f"{len(bindings)} tensors are equal on {device}; {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
