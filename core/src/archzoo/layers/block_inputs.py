"""What a block can read beside its stream: the token ids, and values from earlier blocks."""

import torch
from torch import Tensor

from archzoo.errors import ArchzooError
from archzoo.layers.module import Module
from archzoo.layers.stream import Stream, expect


class TokenIds(Module):
    """From any stream to its tokens' ids, int32 [tokens], as an `Embedding` takes them.

    A model that has one refuses prompts that are given as vectors.
    """

    def forward(self, h: Stream) -> Stream:
        ids = h._step.carried[TokenIds]
        return Stream(h._step, tuple(ids.shape), ids)


class Carry(Module):
    """A value [tokens, width] that `enter` or a block puts, and later blocks or `leave` get.

    Make it an attribute of every module that uses it. It lasts for one forward pass, and under PP
    it is sent from stage to stage with the stream.
    """

    _dtype: torch.dtype | None = None
    """Of its values, if it is not the model's."""

    def __init__(self, width: int) -> None:
        super().__init__()
        if not isinstance(width, int) or width < 1:
            raise ArchzooError(f"a Carry cannot have the width {width!r}")
        self.width = width

    def put(self, value: Stream) -> None:
        expect(value, self.width, self).carried[self] = value.tensor()

    def get(self, h: Stream) -> Stream:
        """The latest value that was put in the forward pass of `h`."""
        if (value := h._step.carried.get(self)) is None:
            raise ArchzooError(
                "a Carry was read before any value was put; put one in `enter` or an earlier "
                "block, and make the Carry an attribute of that module"
            )
        return self._stream(h, value)

    def extra_repr(self) -> str:
        return str(self.width)

    def _stream(self, h: Stream, value: Tensor) -> Stream:
        return h.like(value)

    def _columns(self, dtype: torch.dtype) -> int:
        """The width of a value's bytes, viewed as `dtype`."""
        return self.width * (self._dtype or dtype).itemsize // dtype.itemsize
