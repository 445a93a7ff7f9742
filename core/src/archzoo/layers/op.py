"""A plugin's own operation, in plain torch and perhaps as a kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from archzoo.errors import ArchzooError
from archzoo.layers.parallel.sharding import Shardable
from archzoo.layers.stream import Stream


class Op(Shardable):
    """An operation that core lacks. It takes streams and hands their tensors to your code.

    `reference` is plain torch and defines the result, [tokens, width]. Define `kernel` with the
    same signature, and it runs in its place wherever Triton does.
    """

    kernel: Callable[..., Tensor]

    def reference(self, *tensors: Any) -> Tensor:
        raise ArchzooError(f"{type(self).__name__} must define reference(), in plain torch")

    def forward(self, x: Stream, *more: Stream) -> Stream:
        backend = x._step.backend
        has_reference = type(self).reference is not Op.reference
        fast = has_reference and backend.runs_kernels and hasattr(self, "kernel")
        run = self.kernel if fast else self.reference
        tensors = self._local_inputs(x, *more)
        return self._output(x, backend.custom(type(self).__name__, lambda: run(*tensors)))
