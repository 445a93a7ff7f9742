"""Compiling kernels on many threads, where launching them would compile one after another."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode

from archzoo.kernels.triton.gpu import Gpu

_ZEROED: dict[object, Callable[..., Any]] = {
    torch.empty: torch.zeros,
    torch.empty_like: torch.zeros_like,
    torch.Tensor.new_empty: torch.Tensor.new_zeros,
}


class _ZeroedOutputs(TorchFunctionMode):
    """No kernel writes its outputs, and torch code may use them as indices."""

    def __torch_function__(
        self,
        func: Any,
        types: Sequence[Any],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _ZEROED.get(func, func)(*args, **kwargs or {})


def precompile(gpu: Gpu, steps: Callable[[], None]) -> None:
    """Call `steps` with no kernel launched, and compile those that it asks for."""

    def dry_run() -> None:
        with triton.AsyncCompileMode(threads), _ZeroedOutputs():
            steps()

    def build_launcher(kernel: Any) -> None:
        triton.runtime.driver.active.launcher_cls(
            kernel.src, kernel.metadata
        )  # runs the C compiler

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
        gpu.compiling = requested = []
        try:
            copy_context().run(dry_run)  # or an error could leave Triton's mode set
        finally:
            gpu.compiling = None
        new = {future.result() for future in requested if isinstance(future, triton.FutureKernel)}
        list(threads.map(build_launcher, new))
