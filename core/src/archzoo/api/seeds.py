"""From a call's `seed` to the seed of each sequence."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import torch

from archzoo.api.requests import Input
from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.sampling import Sampling


def sequence_seeds(
    inputs: Sequence[Input], samplings: Sequence[Sampling], coordinator: Coordinator
) -> list[list[bytes]]:
    """For each prompt, a seed for each of its `n` samples.

    It is a hash of `seed`, the prompt, and how many samples of that prompt came before. So all
    samples are independent, and none depends on the other prompts or on their order.
    """
    seeds = [_call_seed(sampling) for sampling in samplings]
    if any(sampling.seed is None and sampling.temperature for sampling in samplings):
        seeds = coordinator.share("drawing seeds", seeds)
    repeats = defaultdict[bytes, list[int]](list)
    for index, (prompt, sampling) in enumerate(zip(inputs, samplings, strict=True)):
        if sampling.temperature:
            repeats[_digest(f"{seeds[index]}:".encode() + _content(prompt), 16)].append(index)
    found = [[bytes(8)] * sampling.n for sampling in samplings]
    for key, indices in repeats.items():
        if len({id(samplings[index]) for index in indices}) > 1:
            indices.sort(key=lambda index: samplings[index]._fingerprint())
        samples = [(index, own) for index in indices for own in range(samplings[index].n)]
        for number, (index, own) in enumerate(samples):
            found[index][own] = _digest(key + number.to_bytes(8, "little"), 8)
    return found


def _call_seed(sampling: Sampling) -> int:
    if sampling.seed is None and sampling.temperature:
        return int(torch.randint(2**62, (), device="cpu"))
    return sampling.seed or 0


def _content(prompt: Input) -> bytes:
    if prompt.vectors is None:
        return prompt.ids.tobytes()
    return prompt.vectors.cpu().contiguous().view(torch.uint8).numpy().tobytes()


def _digest(data: bytes, size: int) -> bytes:
    return hashlib.blake2b(data, digest_size=size).digest()
