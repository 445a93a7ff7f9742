"""Giving a model memory on its device, and streaming weights into it."""

from collections.abc import Sequence

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor, nn

from archzoo.checkpoint.matching import TIED, Match
from archzoo.errors import ArchzooError, warn
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.linear import Linear
from archzoo.layers.norm import Norm


def load_weights(
    model: CausalLM,
    matches: Sequence[Match],
    device: torch.device,
    dtype: torch.dtype,
    transposed: bool = False,
) -> None:
    """Fill the model one tensor at a time, with a progress bar if stderr is a terminal."""
    if model.head.tied:
        matches = _settle_tie(model, matches)
    allocate(model, device, dtype, transposed)
    console = Console(stderr=True)
    columns = TextColumn("Loading weights"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    sizes = [torch.Size(tensor.shape).numel() * dtype.itemsize for _, tensor in matches]
    quiet = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, disable=quiet) as progress:
        task = progress.add_task("", total=sum(sizes))
        for (binding, tensor), size in zip(matches, sizes, strict=True):
            binding.load(tensor.read())
            progress.advance(task, size)


def randomize(
    model: CausalLM, device: torch.device, dtype: torch.dtype, transposed: bool = False
) -> None:
    """Weights for benchmarks: normal with standard deviation 0.02, and norms that do no scaling."""
    allocate(model, device, dtype, transposed)
    generator = torch.Generator(device).manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(std=0.02, generator=generator)
    for module in model.modules():
        if isinstance(module, Norm):
            module.weight.fill_(1 - module.offset)


def weight_bytes(model: CausalLM, dtype: torch.dtype) -> int:
    return sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize


def allocate(
    model: CausalLM, device: torch.device, dtype: torch.dtype, transposed: bool = False
) -> None:
    """Give parameters uninitialised memory and move buffers; what was shared stays shared.

    With `transposed`, projections keep their shape but lie in memory column by column.
    """
    by_columns = {m.weight for m in model.modules() if transposed and isinstance(m, Linear)}
    placed: dict[Tensor, Tensor] = {}
    try:
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter not in placed:
                    memory = torch.empty(parameter.shape, device=device, dtype=dtype)
                    if parameter in by_columns:
                        memory = memory.view(memory.mT.shape).mT
                    placed[parameter] = nn.Parameter(memory, requires_grad=False)
                setattr(module, name, placed[parameter])
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer not in placed:
                    placed[buffer] = buffer.to(device)
                setattr(module, name, placed[buffer])
    except torch.OutOfMemoryError:
        raise ArchzooError(
            f"the weights need {weight_bytes(model, dtype) / 1e9:.1f} GB, more than is free on "
            f"{device}; use a 16-bit dtype or another device"
        ) from None


def _settle_tie(model: CausalLM, matches: Sequence[Match]) -> Sequence[Match]:
    """A head stored beside the embedding that it is tied to is a copy, or else its own weight."""
    pair = [match for match in matches if match[0].slots[0].name in TIED]
    if len(pair) < 2:
        return matches
    (_, first), (_, second) = pair
    if torch.equal(first.read(), second.read()):
        return [match for match in matches if match is not pair[1]]
    warn(f"the config ties {first.name} and {second.name}, but they differ; keeping both")
    model.head.tied = False
    model.head.weight = nn.Parameter(torch.empty_like(model.head.weight), requires_grad=False)
    return matches
