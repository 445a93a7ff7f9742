"""Time vLLM on the workloads of `archzoo bench`, with random weights and its default options.

    python scripts/vllm_speed.py benchmarks/shapes/llama-8b decode-1 offline [--quantize fp8]

It needs vLLM and archzoo-core in one environment.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from archzoo.bench.workloads import Generate, measure, workload

MAX_LENGTH = 32768


def vllm_generate(folder: Path, quantize: str | None) -> Generate:
    from vllm import LLM, SamplingParams

    config = json.loads((folder / "config.json").read_bytes())
    model = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        quantization=quantize,
        max_model_len=min(config["max_position_embeddings"], MAX_LENGTH),
    )

    def generate(prompts: list[list[int]], counts: list[int], options: Mapping[str, Any]) -> None:
        common = {"temperature": 0.0, **options, "ignore_eos": True, "detokenize": False}
        common["logprobs"] = 0 if options.get("logprobs") else None
        own = {count: SamplingParams(max_tokens=count, **common) for count in set(counts)}
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = model.generate(inputs, [own[count] for count in counts], use_tqdm=False)
        made = [len(sample.token_ids) for result in results for sample in result.outputs]
        assert made == [count for count in counts for _ in range(options.get("n", 1))]

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path)
    parser.add_argument("workloads", nargs="+", type=workload)
    parser.add_argument("--quantize")
    arguments = parser.parse_args()
    generate = vllm_generate(arguments.shape, arguments.quantize)
    for load in arguments.workloads:
        print(f"{load.name}: {measure(load, generate, vocab=10000):,.1f} {load.unit}", flush=True)


if __name__ == "__main__":
    main()
