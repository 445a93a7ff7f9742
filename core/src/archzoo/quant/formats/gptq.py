"""GPTQ and AWQ: unsigned codes in `qweight`, with `scales` and `qzeros` for groups of inputs."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, Self

import torch
from pydantic import AliasChoices, Field, PositiveInt, field_validator, model_validator
from torch import Tensor

from archzoo.errors import BadCheckpoint
from archzoo.kernels.specs import cdiv
from archzoo.quant.bits import Window, code_dtype, recentred, unpack, unpack_window, words
from archzoo.quant.formats.base import Format
from archzoo.quant.matrix import Affine, Codes, column_groups
from archzoo.quant.stored import (
    FLOATS,
    LazyTensor,
    Unclaimed,
    checked,
    matches,
    matrix_shape,
    parsed,
)

GroupSize = PositiveInt | Literal[-1]
"""-1 is a whole row."""
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
"""A word with a 1 in each field."""
_OLD_3_BIT_OFFSETS = 0x24924924, 0x92492492, 0x49249249
"""What GPTQModel before 6.1 subtracted from each three words of 3-bit zero points."""
_REGEX = re.compile(r"[*^$|(\[?+\\]")
_GPTQMODEL = re.compile(r"gptqmodel:(\d{1,9})\.(\d{1,9})", re.IGNORECASE)


class _Grouped(Format):
    """What GPTQ's and AWQ's configs share."""

    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    pack_dtype: Literal["int32", "torch.int32"] | None = None
    dynamic: dict[str, dict[str, Any] | bool] | None = None
    """Overrides by pattern; the first that matches wins."""
    extra_config: dict[str, dict[str, Any]] | None = None
    """AutoRound's overrides, by part of a module's name or else by pattern."""

    @cached_property
    def _named(self) -> dict[str, dict[str, Any]]:
        """Less the modules left unquantised, which are never asked about."""
        entries = (self.extra_config or {}).items()
        return {key: changes for key, changes in entries if changes.get("bits") not in (16, 32)}

    @cached_property
    def _patterns(self) -> dict[str, dict[str, Any] | bool]:
        patterns = {f".*(?:{key})": v for key, v in self._named.items() if _REGEX.search(key)}
        return {**(self.dynamic or {}), **patterns}

    def _overrides(self, module: str) -> Iterator[dict[str, Any] | bool]:
        """Those that apply. Names are looked up, since there may be one for every expert."""
        parts = module.split(".")
        for size in range(len(parts), 0, -1) if self._named else ():
            for start in range(len(parts) - size + 1):
                if changes := self._named.get(".".join(parts[start : start + size])):
                    yield changes
        for pattern, override in self._patterns.items():
            if matches(pattern.removeprefix("+:").removeprefix("-:"), module):
                yield override

    def _overridden(self, module: str) -> Self:
        changes = next(self._overrides(module), None)
        if not isinstance(changes, dict):
            return self
        own = self.model_dump(exclude={"dynamic", "extra_config"}) | changes
        return parsed(type(self), own, f"the quantisation config's override for {module}")


class Gptq(_Grouped):
    bits: Literal[2, 3, 4, 8] = Field(validation_alias=AliasChoices("bits", "w_bit", "wbits"))
    desc_act: bool = False
    sym: bool | None = None
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None
    """The newer name of `checkpoint_format`."""
    is_marlin_format: Literal[False] = False
    meta: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _one_version(self) -> Self:
        if self.format and self.checkpoint_format and self.format != self.checkpoint_format:
            raise ValueError("format and checkpoint_format differ; remove the wrong one")
        return self

    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Affine | None:
        if not tensor.name.endswith(".qweight"):
            return None
        module = tensor.name.removesuffix(".qweight")
        own = self._overridden(module)
        bits, (height, rows) = own.bits, matrix_shape(checked(tensor, "I32"))
        g_idx = unclaimed.take(f"{module}.g_idx")
        columns = g_idx.shape[0] if g_idx and g_idx.shape else height * 32 // bits
        width = columns if own.group_size == -1 else own.group_size
        checked(tensor, shape=(words(columns, bits), rows))
        count = cdiv(columns, width)
        scales = unclaimed.need(f"{module}.scales", *FLOATS, shape=(count, rows))
        qzeros = unclaimed.need(f"{module}.qzeros", "I32", shape=(count, words(rows, bits)))
        if own.desc_act and g_idx is None and count > 1:
            raise BadCheckpoint(f"the checkpoint lacks {module}.g_idx, which desc_act needs")
        symmetric = own._is_centred(qzeros, rows)

        def with_scales(codes: Tensor, device: torch.device | None) -> Codes:
            zeros = None
            if not symmetric:
                zeros = own._zero_points(qzeros.read(device), rows)
                zeros = recentred(zeros, bits).view(torch.int8).T
            return Codes(recentred(codes, bits), scales.read(device).T, zeros)

        def decode(device: torch.device) -> Codes:
            return with_scales(unpack(tensor.read(device).T, bits, columns), device)

        def decode_part(device: torch.device, window: Window) -> Codes:
            return with_scales(unpack_window(tensor.read().T, bits, window, device), None)

        return Affine(
            f"{module}.weight",
            (rows, columns),
            code_dtype(bits),
            scales.dtype or torch.float32,
            (1, width),
            decode,
            zeros=not symmetric,
            groups=column_groups(g_idx, columns, width),
            decode_part=decode_part,
        )

    def _zero_points(self, qzeros: Tensor, count: int) -> Tensor:
        """Version 1 stores each less one, and a zero point of 0 borrows from the next in its word.

        Only at 3 bits, where fields straddle words, does each field wrap around by itself.
        """
        bits = self.bits
        if "gptq_v2" in (self.format, self.checkpoint_format):
            return unpack(qzeros, bits, count)
        if bits != 3:
            return unpack((qzeros.long() + _ONES[bits]).int(), bits, count)
        writer = _GPTQMODEL.search(str((self.meta or {}).get("quantizer")))
        if writer and (int(writer[1]), int(writer[2])) < (6, 1):
            offsets = torch.tensor(_OLD_3_BIT_OFFSETS, device=qzeros.device)
            offsets = offsets.repeat(cdiv(qzeros.shape[1], 3))[: qzeros.shape[1]]
            return unpack((qzeros + offsets).int(), bits, count)
        return unpack(qzeros, bits, count) + 1 & 7

    def _is_centred(self, qzeros: LazyTensor, count: int) -> bool:
        """Whether every zero point is the middle code.

        With `sym` it is, even if the config names the other version than the one that was stored.
        """
        stored, middle = qzeros.read(), 1 << self.bits - 1
        first = stored[:1]
        if not stored.eq(first).all():
            return False
        fields = set(unpack(first, self.bits, count)[0].tolist())
        if self.sym and fields in ({middle - 1}, {middle}):
            return True
        return bool(self._zero_points(first, count).eq(middle).all())


class Awq(_Grouped):
    """Symmetric checkpoints (`zero_point: false`) store their zero points too, all 8."""

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    version: Literal["gemm"] = Field(
        "gemm", validation_alias=AliasChoices("version", "format", "checkpoint_format")
    )
    backend: str | None = None

    @field_validator("version", mode="before")
    @classmethod
    def _any_case(cls, version: Any) -> Any:
        return version.lower() if isinstance(version, str) else version

    @field_validator("backend")
    @classmethod
    def _same_layout(cls, backend: str | None) -> str | None:
        if backend == "llm-awq":
            raise ValueError("its layout is not AWQ's gemm layout")
        return backend

    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Affine | None:
        if not tensor.name.endswith(".qweight"):
            return None
        module = tensor.name.removesuffix(".qweight")
        columns, eighth = matrix_shape(checked(tensor, "I32"))
        group_size = self._overridden(module).group_size
        width = columns if group_size == -1 else group_size
        count, rows = cdiv(columns, width), 8 * eighth
        scales = unclaimed.need(f"{module}.scales", *FLOATS, shape=(count, rows))
        qzeros = unclaimed.need(f"{module}.qzeros", "I32", shape=(count, eighth))

        def decode(device: torch.device) -> Codes:
            codes, zeros = (_outputs_in_order(held.read(device)) for held in (tensor, qzeros))
            return Codes(codes.T, scales.read(device).T, zeros.view(torch.int8).T)

        def decode_part(device: torch.device, window: Window) -> Codes:
            outputs, inputs = window
            held = tensor.read()[inputs, outputs.start // 8 : cdiv(outputs.stop, 8)]
            codes = _outputs_in_order(held.to(device)).T[outputs.start % 8 :]
            zeros = _outputs_in_order(qzeros.read()).view(torch.int8).T
            return Codes(codes[: outputs.stop - outputs.start], scales.read().T, zeros)

        return Affine(
            f"{module}.weight",
            (rows, columns),
            torch.uint8,
            scales.dtype or torch.float32,
            (1, width),
            decode,
            zeros=True,
            decode_part=decode_part,
        )


def _outputs_in_order(stored: Tensor) -> Tensor:
    """A word of AWQ's holds its four even outputs, and then its four odd ones."""
    codes: Tensor = unpack(stored, 4, 8 * stored.shape[1]).unflatten(1, (-1, 2, 4))
    return codes.mT.flatten(1)
