"""Compiling kernels on many threads, where launching them would compile one after another."""

import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode

from archzoo.kernels.triton.gpu import Gpu

_ALLOCATORS = torch.empty, torch.empty_like, torch.Tensor.new_empty


class _ZeroedOutputs(TorchFunctionMode):
    """No kernel writes its outputs, and torch code may use them as indices."""

    def __torch_function__(
        self,
        func: Any,
        types: Sequence[Any],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _ALLOCATORS:
            result.detach().zero_()
        return result


def precompile(gpu: Gpu, steps: Callable[[], None]) -> None:
    """Call `steps` with none of `gpu`'s kernels launched, and compile those that it asks for.

    Triton's asynchronous mode is set in a context of its own, so a plugin's kernels never see it.
    """
    context, requested = copy_context(), dict[Hashable, Any]()

    def request(compile_: partial[Any]) -> None:
        if (key := _signature(compile_)) not in requested:
            requested[key] = context.run(compile_)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
        context.run(triton.AsyncCompileMode(threads).__enter__)
        gpu.compile_only = request
        try:
            with _ZeroedOutputs():
                steps()
        finally:
            gpu.compile_only = None
        new = {
            future.result()
            for future in requested.values()
            if isinstance(future, triton.FutureKernel)
        }
        list(threads.map(_build_launcher, new))


def _signature(launch: partial[Any]) -> tuple[Any, ...]:
    """The same for each block's launches. Triton's own key for a pending kernel is slow to make."""
    arguments = (
        value if isinstance(value, int | tuple) else getattr(value, "dtype", type(value))
        for value in launch.args
    )
    return launch.func, *arguments, *launch.keywords.items()


def _build_launcher(kernel: Any) -> None:
    """Triton would run the C compiler for this at the kernel's first launch."""
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
