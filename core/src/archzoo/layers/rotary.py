"""Rotary position embeddings and their scalings."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from archzoo.errors import ArchzooError
from archzoo.layers.module import Module
from archzoo.layers.rope_spec import RopeSpec
from archzoo.layers.stream import Step, Stream


class Rotary(Module):
    """RoPE: rotates queries and keys by their position. Give each attention layer its own.

    `width` is the number of dimensions that are rotated, where a config states it. Under
    LongRoPE, `recompute` makes a request that grows past the original length compute all its keys
    anew with the long factors; otherwise its earlier keys stay as they are.

    For a rotation that depends on length in another way, subclass it and override `frequencies`
    or `gain`, and `regime`.
    """

    base: Tensor
    """The fixed frequencies: fp32 [width / 2]."""
    _long: Tensor
    _powers: Tensor

    def __init__(
        self, spec: RopeSpec, *, width: int | None = None, recompute: bool = False
    ) -> None:
        super().__init__()
        self.spec = spec
        self._given_width = width
        self._head_dim: int | None = None
        self._recompute_past = (
            spec.original_length if recompute and spec.kind == "longrope" else None
        )

    def frequencies(self, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        """Radians per position: fp32 [width / 2], or [tokens, width / 2]. No host syncs."""
        spec = self.spec
        if spec.kind not in ("dynamic", "longrope"):
            return self.base
        assert spec.factor is not None and spec.original_length is not None
        length = torch.maximum(prompt_lengths, positions + 1)[:, None]
        if spec.kind == "longrope":
            return torch.where(length > spec.original_length, self._long, self.base)
        # The base grows by stretch ** (width / (width - 2)).
        excess = (length - spec.original_length).clamp_(min=0)
        stretch = (excess * (spec.factor / spec.original_length)).add_(1)
        return self.base * stretch**self._powers

    def gain(self, positions: Tensor, prompt_lengths: Tensor) -> float | Tensor:
        """The factor on cosines and sines: a number, or fp32 [tokens]."""
        return self._gain

    def regime(self, length: int) -> Hashable:
        """Equal for two prompt lengths exactly when they give the same rotation."""
        limit = self.spec.original_length or 0
        if self.spec.kind == "dynamic":
            return max(length, limit)
        return self.spec.kind == "longrope" and length > limit

    def extra_repr(self) -> str:
        spec = self.spec
        scaling = "" if spec.kind == "default" else f", {spec.kind} x {spec.factor or 1:g}"
        pairs = "interleaved" if spec.interleaved else "half"
        return f"{self.width} wide, {pairs}, base {spec.theta:g}{scaling}"

    def _fit(self, head_dim: int) -> None:
        """Work out the frequencies, once attention has said how large a head is."""
        if self._head_dim == head_dim:
            return
        if self._head_dim is not None:
            raise ArchzooError("one Rotary cannot serve heads of two sizes; make one for each")
        self._head_dim = head_dim
        spec, width = self.spec, self._given_width
        if spec.kind == "proportional" and width is None:
            width = head_dim
        self.width = width = int(head_dim * (spec.partial or 1)) if width is None else width
        if self._given_width is None and width < head_dim and spec.kind in ("default", "linear"):
            self.width += width % 2  # as in transformers, an odd share rotates one dimension more
        if self.width % 2 or not (2 if spec.kind == "dynamic" else 0) < width <= head_dim:
            raise ArchzooError(f"RoPE cannot rotate {width} dimensions of a head of {head_dim}")
        periods = spec.theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        self._gain = _gain(spec)
        self.register_buffer("base", _scaled(spec, periods), persistent=False)
        if spec.kind == "longrope":
            self.register_buffer("_long", _divided(periods, spec.long_factor), persistent=False)
        if spec.kind == "dynamic":
            powers = -torch.arange(0, width, 2, dtype=torch.float32) / (width - 2)
            self.register_buffer("_powers", powers, persistent=False)
        # Layers with equal settings share one table a step. A subclass may add settings.
        settings = {k: v for k, v in vars(self).items() if k not in vars(Module())}
        settings |= {name: buffer.tolist() for name, buffer in self.named_buffers()}
        # The repr of a learned or a long tensor does not tell it from another.
        opaque = [*self.parameters(), *(v for v in settings.values() if isinstance(v, Tensor))]
        self._key: tuple[object, object] = type(self), object() if opaque else repr(settings)

    def _rotation(self, step: Step, delay: int = 0) -> Tensor:
        def compute() -> Tensor:
            positions, lengths = step.batch.device.positions, step.batch.device.prompt_lengths
            frequencies = self.frequencies(positions, lengths).float().contiguous()
            gain = self.gain(positions, lengths)
            positions = positions - delay if delay else positions
            if isinstance(gain, Tensor):
                return step.backend.rotation(positions, frequencies, 1.0) * gain.float()[:, None]
            return step.backend.rotation(positions, frequencies, float(gain))

        return step.batch.once((self._key, delay), compute)


class RotaryTable(Module):
    """RoPE for an operation of your own: from any stream to its tokens' cosines and then sines.

    The result is fp32 [tokens, width], for heads of `head_dim` of which `width` are rotated. With
    `delay`, the angles are those of a position that much earlier.
    """

    def __init__(self, rotary: Rotary, head_dim: int, *, delay: int = 0) -> None:
        super().__init__()
        rotary._fit(head_dim)
        self.rotary, self.width, self.delay = rotary, rotary.width, delay

    def forward(self, x: Stream) -> Stream:
        table = self.rotary._rotation(x._step, self.delay)
        return Stream(x._step, tuple(table.shape), table)


def _scaled(spec: RopeSpec, periods: Tensor) -> Tensor:
    plain, factor, length = 1 / periods, spec.factor or 1.0, spec.original_length or 1
    if spec.kind == "linear":
        return plain / factor
    if spec.kind == "proportional":
        rotated = torch.arange(len(periods)) < int((spec.partial or 1) * len(periods))
        return plain * rotated / factor
    if spec.kind == "longrope":
        return _divided(periods, spec.short_factor)
    if spec.kind == "llama3":
        assert spec.low_freq_factor is not None and spec.high_freq_factor is not None
        turns = length / (2 * math.pi / plain)
        band = max(spec.high_freq_factor - spec.low_freq_factor, 1e-30)
        kept = ((turns - spec.low_freq_factor) / band).clamp(0, 1)
    elif spec.kind == "yarn":
        low, high = (
            len(periods) * math.log(length / (2 * math.pi * turns)) / math.log(spec.theta)
            for turns in (spec.beta_fast, spec.beta_slow)
        )
        if spec.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(periods) - 1)
        kept = 1 - ((torch.arange(len(periods)) - low) / (high - low or 1e-3)).clamp(0, 1)
        kept *= spec.extrapolation_factor
    else:
        return plain
    return (1 - kept) * plain / factor + kept * plain


def _divided(periods: Tensor, factors: tuple[float, ...] | None) -> Tensor:
    if factors is None or len(factors) != len(periods):
        raise ArchzooError(
            f"LongRoPE's short_factor and long_factor need {len(periods)} entries each, "
            f"not {len(factors or ())}"
        )
    return 1 / (torch.tensor(factors, dtype=torch.float32) * periods)


def _gain(spec: RopeSpec) -> float:
    if spec.kind not in ("yarn", "longrope"):
        return 1.0
    if spec.attention_factor is not None:
        return spec.attention_factor
    growth = math.log(max(spec.factor or 1.0, 1.0))
    if spec.kind == "longrope":
        return math.sqrt(1 + growth / math.log(spec.original_length or 2))
    gain = 1 + 0.1 * growth
    if spec.mscale and spec.mscale_all_dim:
        gain = (1 + 0.1 * spec.mscale * growth) / (1 + 0.1 * spec.mscale_all_dim * growth)
    return gain * spec.attn_factor
