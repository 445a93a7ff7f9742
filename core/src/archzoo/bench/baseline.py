"""transformers' own `generate`, for comparison."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from archzoo.bench.workloads import Generate, Workload
from archzoo.errors import ArchzooError

BATCH = 32
"""Requests of unequal lengths, or with many prompt tokens in all, run in batches of this many."""


def shortened(load: Workload) -> Workload:
    """Decoding is timed over fewer tokens, which favours the baseline and spares minutes."""
    if load.figure != "decode":
        return load
    new = 33 if len(load.lengths) == 1 else 17
    return replace(load, lengths=tuple((prompt, new) for prompt, _ in load.lengths))


def transformers_generate(
    folder: Path, device: torch.device, dtype: torch.dtype, random_weights: bool
) -> Generate:
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
    from transformers.utils import logging

    logging.disable_progress_bar()
    model: Any
    try:
        if random_weights:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            with device:
                model = AutoModelForCausalLM.from_config(
                    config, dtype=dtype, trust_remote_code=False
                )
        else:
            model = AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, trust_remote_code=False
            )
    except (OSError, ValueError) as error:
        raise ArchzooError(f"transformers cannot load this model: {error}") from error
    model = model.to(device).eval()
    model.generation_config = GenerationConfig(pad_token_id=0)  # and so no end token

    def generate(prompts: list[list[int]], counts: list[int], options: Mapping[str, Any]) -> None:
        sampling = {key: value for key, value in options.items() if key not in ("n", "logprobs")}
        if sampling:
            sampling = {
                "do_sample": True,
                "top_k": 0,
                "num_return_sequences": options.get("n", 1),
            } | sampling
        uniform = len(set(counts)) == 1 and len(prompts) * len(prompts[0]) <= 1 << 17
        size = len(prompts) if uniform else BATCH
        for start in range(0, len(prompts), size):
            batch, new = prompts[start : start + size], max(counts[start : start + size])
            width = max(map(len, batch))
            ids = torch.tensor([[-1] * (width - len(p)) + p for p in batch], device=device)
            output = model.generate(
                ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=new, **sampling
            )
            assert len(output.tolist()[0]) == width + new

    return generate
