"""Time decoding under a steering intercept, and with an adapter for each request.

    python scripts/post_training_speed.py SHAPE [--adapters 8] [--rank 16] [--batch 32]

SHAPE needs only a config.json: the weights and the adapters are random.
"""

import argparse
import tempfile
from itertools import cycle
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import archzoo
from archzoo.bench.workloads import measure, workload


def save_adapter(shape: str, rank: int, folder: Path) -> None:
    """LoRA on every projection of the blocks, as PEFT saves it."""
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shape))
    tensors, targets = {}, set()
    for path, module in base.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not base.get_output_embeddings():
            targets.add(path.rpartition(".")[2])
            sizes = {"A": (rank, module.in_features), "B": (module.out_features, rank)}
            for factor, size in sizes.items():
                tensors[f"base_model.model.{path}.lora_{factor}.weight"] = torch.randn(size) / 100
    LoraConfig(r=rank, target_modules=sorted(targets)).save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors")


def speed(model: archzoo.Model, batch: int, adapters: list[str | None]) -> float:
    """Of the workload decode-N, whose requests take the adapters in turn."""

    def generate(prompts: list[list[int]], counts: list[int], options: object) -> None:
        sampling = [
            archzoo.Sampling(max_new_tokens=count, ignore_eos=True, adapter=adapter)
            for count, adapter in zip(counts, cycle(adapters))
        ]
        model.generate(prompts, sampling=sampling)

    return measure(workload(f"decode-{batch}"), generate, model._vocab)


def report(name: str, found: float, plain: float) -> None:
    print(f"{name}: {found:,.0f} tok/s, {found / plain:.1%} of {plain:,.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    room = 1024 * given.batch
    with archzoo.load(given.shape, given.device, random_weights=True, cache_tokens=room) as model:
        config = AutoConfig.from_pretrained(given.shape).get_text_config()
        direction = torch.randn(config.hidden_size).to(model.device, model.dtype) / 100
        plain = speed(model, 1, [None])
        with model.intercept(config.num_hidden_layers // 2, lambda h, span: h + direction):
            report("decode-1, steered", speed(model, 1, [None]), plain)

        plain, names = speed(model, given.batch, [None]), list(map(str, range(given.adapters)))
        with tempfile.TemporaryDirectory() as folder:
            save_adapter(given.shape, given.rank, Path(folder))
            for name in names:
                model.add_adapter(name, folder)
        found = speed(model, given.batch, [*names])
        report(f"decode-{given.batch}, {len(names)} adapters of rank {given.rank}", found, plain)


if __name__ == "__main__":
    main()
