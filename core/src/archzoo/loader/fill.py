"""Streaming weights into a model."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor, nn

from archzoo.errors import BadRequest, warn
from archzoo.kernels.specs import Packed
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Embedding, Head
from archzoo.layers.linear import Linear
from archzoo.layers.module import has_memory, parameter, random_integers
from archzoo.layers.moe import Router
from archzoo.layers.norm import Norm
from archzoo.loader.allocate import allocate
from archzoo.loader.bindings import Binding
from archzoo.loader.match import TIED, Match
from archzoo.loader.params import ParamSlice, plain_memory, slices_of
from archzoo.loader.quantised import quantised_layouts, stored_layouts
from archzoo.loader.tp_slices import own_parts
from archzoo.quant.matrix import Affine, Quantised
from archzoo.quant.quantiser import Quantiser
from archzoo.quant.stored import LazyTensor

_UPLOADED_WHOLE = 1 << 30


def load_weights(
    model: CausalLM,
    matches: Sequence[Match],
    device: torch.device,
    dtype: torch.dtype,
    transposed: bool = False,
    quantiser: Quantiser | None = None,
    between: Callable[[], None] = lambda: None,
) -> None:
    """Fill the model one tensor at a time, with a progress bar if stderr is a terminal.

    Only what this rank holds is read. `between` is called before each tensor.
    """
    if model.head.tied:
        matches = _settle_tie(model, matches)
    if quantiser and any(isinstance(tensor, Quantised) for _, tensor in matches):
        raise BadRequest("this checkpoint is quantised already; load it without quantize")
    keep_fp32_routers(matches)
    matches = [
        part
        for match in matches
        for part in (
            [match] if _scales_span_ranks(match[0], quantiser) else own_parts(*match, device)
        )
    ]
    layouts = quantised_layouts(model, quantiser, dtype) | stored_layouts(matches, dtype)
    allocate(model, device, dtype, transposed, layouts)
    matches = [match for match in matches if any(slot.here for slot in match[0].slots)]
    console = Console(stderr=True)
    columns = TextColumn("Loading weights"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    sizes = [torch.Size(tensor.shape).numel() * dtype.itemsize for _, tensor in matches]
    quiet = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, disable=quiet) as progress:
        task = progress.add_task("", total=sum(sizes))
        for (binding, tensor), size in zip(matches, sizes, strict=True):
            between()
            _fill(binding, tensor, device, dtype, quantiser)
            progress.advance(task, size)


def keep_fp32_routers(matches: Iterable[Match]) -> None:
    """Have each router that is stored in fp32 held in fp32."""
    for binding, tensor in matches:
        module, attribute = binding.slots[0].module, binding.slots[0].attribute
        in_fp32 = tensor.dtype == torch.float32 and not isinstance(tensor, Quantised)
        if isinstance(module, Router) and attribute == "weight" and in_fp32:
            module.keep_fp32 = (*module.keep_fp32, "weight", "bias")


def randomize(
    model: CausalLM,
    device: torch.device,
    dtype: torch.dtype,
    transposed: bool = False,
    quantiser: Quantiser | None = None,
) -> None:
    """Weights for benchmarks: normal with standard deviation 0.02, and norms that do no scaling."""
    allocate(model, device, dtype, transposed, quantised_layouts(model, quantiser, dtype))
    generator = torch.Generator(device).manual_seed(0)
    for weight in filter(has_memory, model.parameters()):
        if weight.is_floating_point():
            weight.normal_(std=0.02, generator=generator)
    for slot in slices_of(model):
        if slot.integers is not None and slot.here and isinstance(slot.weight, Tensor):
            slot.weight.copy_(random_integers(slot.integers, slot.weight.shape, generator))
    for module in model.modules():
        if isinstance(module, Norm) and isinstance(module.weight, nn.Parameter):  # or a constant
            module.weight.fill_(1 - module.offset)
        elif quantiser and isinstance(module, Linear) and isinstance(module.weight, Packed):
            packed = module.weight
            stacked = [packed[e] for e in range(packed.shape[0])] if module.stack else None
            for matrix in filter(has_memory, stacked or [packed]):  # a stack is huge in 16 bits
                values = torch.empty(matrix.shape, device=device, dtype=dtype)
                values.normal_(std=0.02, generator=generator)
                quantiser.pack(values, device, dtype, out=matrix)


def _scales_span_ranks(binding: Binding, quantiser: Quantiser | None) -> bool:
    """Such a tensor is read whole, so that its codes do not depend on the number of ranks."""
    if quantiser is None or quantiser.group is not None:
        return False
    slot = binding.slots[0]
    if slot.place is None or isinstance(slot.module, Embedding | Head):
        return False
    return quantiser.per_tensor or slot.place.axis > slot.row_axis


def _fill(
    binding: Binding,
    tensor: LazyTensor,
    device: torch.device,
    dtype: torch.dtype,
    quantiser: Quantiser | None,
) -> None:
    packs = [isinstance(slot.weight, Packed) for slot in binding.slots]
    if quantiser or not all(packs):
        # Only what is small beside the model may lie on the device twice.
        direct = isinstance(tensor, Quantised) or prod(tensor.shape) <= _UPLOADED_WHOLE
        values = binding.to_out_in(tensor.read(device if direct else None))
        packed = quantiser.pack(values, device, dtype) if quantiser and any(packs) else None
        for _, window, own, _ in binding.pieces():
            own.spread(values[window], plain_memory)
            if packed is not None:
                _fill_packed(own, _within(packed, window), lambda part: part)
    if isinstance(tensor, Affine) and any(packs):
        _fill_packed(binding, tensor.packed(device), binding.to_out_in)


def _within(packed: Packed, window: tuple[int | slice, ...]) -> Packed:
    """Some rows, and some columns of 8-bit codes whose scales cover whole rows."""
    if not window:
        return packed
    rows = window[:-1]
    return Packed(packed.codes[window], packed.scales[rows])


def _fill_packed(binding: Binding, packed: Packed, to_out_in: Callable[[Tensor], Tensor]) -> None:
    for field in "codes", "scales", "zeros", "row_scales":
        if (tensor := getattr(packed, field)) is not None:
            binding.spread(to_out_in(tensor), partial(_packed_memory, field))


def _packed_memory(field: str, slot: ParamSlice) -> Tensor | None:
    return getattr(slot.weight, field, None)


def _settle_tie(model: CausalLM, matches: Sequence[Match]) -> Sequence[Match]:
    """A head stored beside the embedding that it is tied to is a copy, or else its own weight."""
    pair = [match for match in matches if match[0].slots[0].name in TIED]
    if len(pair) < 2:
        return matches
    (_, first), (_, second) = pair
    if torch.equal(first.read(), second.read()):
        return [match for match in matches if match is not pair[1]]
    if isinstance(first, Quantised) == isinstance(second, Quantised):
        warn(f"the config ties {first.name} and {second.name}, but they differ; keeping both")
    model.head.tied = False
    model.head.weight = parameter(*model.head.weight.shape)
    return matches
