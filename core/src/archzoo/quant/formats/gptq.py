"""GPTQ and AWQ: unsigned codes in `qweight`, with `scales` and `qzeros` for groups of inputs."""

from typing import Any, Literal

import torch
from pydantic import AliasChoices, Field, PositiveInt, field_validator
from torch import Tensor

from archzoo.errors import ArchzooError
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


class Gptq(Format):
    bits: Literal[2, 3, 4, 8]
    group_size: GroupSize = 128
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    rotation: None = None
    dynamic: dict[str, dict[str, Any] | bool] | None = None
    """Overrides by pattern; the first that matches wins."""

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
            raise ArchzooError(f"the checkpoint lacks {module}.g_idx, which desc_act needs")
        less = int(self.checkpoint_format == "gptq")  # the first version stores each zero less one
        middle = {4: 0x88 - 0x11 * less, 8: 0x80 - less}.get(bits)
        plain = middle is not None and bool(
            qzeros.read().flatten().view(torch.uint8).eq(middle).all()
        )

        def beside(codes: Tensor, device: torch.device | None) -> Codes:
            zeros = None
            if not plain:
                zeros = unpack(qzeros.read(device), bits, rows) + less & (1 << bits) - 1
                zeros = recentred(zeros, bits).view(torch.int8).T
            return Codes(recentred(codes, bits), scales.read(device).T, zeros)

        def decode(device: torch.device) -> Codes:
            return beside(unpack(tensor.read(device).T, bits, columns), device)

        def decode_part(device: torch.device, window: Window) -> Codes:
            return beside(unpack_window(tensor.read().T, bits, window, device), None)

        return Affine(
            f"{module}.weight",
            (rows, columns),
            code_dtype(bits),
            scales.dtype or torch.float32,
            (1, width),
            decode,
            zeros=not plain,
            groups=column_groups(g_idx, columns, width),
            decode_part=decode_part,
        )

    def _overridden(self, module: str) -> "Gptq":
        for pattern, changes in (self.dynamic or {}).items():
            if matches(pattern.removeprefix("+:").removeprefix("-:"), module):
                own = self.model_dump(exclude={"dynamic"})
                own |= changes if isinstance(changes, dict) else {}
                return parsed(Gptq, own, f"the GPTQ override {pattern!r}")
        return self


class Awq(Format):
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: Literal[True] = True
    version: Literal["gemm"] = Field("gemm", validation_alias=AliasChoices("version", "format"))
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
        width = columns if self.group_size == -1 else self.group_size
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
