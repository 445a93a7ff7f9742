"""Running Triton's kernels on a CPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def interpreted(device: torch.device) -> Iterator[None]:
    """As under TRITON_INTERPRET=1, which counts only if it was set before a kernel was imported."""
    if device.type != "cpu":
        yield
        return
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    of = cache(interpreter.InterpretedFunction)

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return of(kernel.fn).run(*args, **kwargs)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return of(function.fn).rewrite()(*args, **kwargs)

    def patch_tensor(tensor: Any, scope: Any, own: Any = interpreter._patch_lang_tensor) -> None:
        """Triton 3.6 calls `int` on an array of one value, which recent NumPy refuses."""
        own(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with (
        patch.multiple(JITFunction, run=run, __call__=call),
        patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
        _without_repeats(interpreter, tl),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # of NaN in padding rows
    ):
        # Triton's own functions, such as tl.cumsum, import the language as tl.core.
        scope = interpreter._patch_lang(tl.cumsum.fn)
        try:
            yield
        finally:
            scope.restore()


@contextmanager
def _without_repeats(interpreter: Any, tl: Any) -> Iterator[None]:
    """Most of the interpreter's time goes to describing the same few types again and again."""
    made: dict[object, Any] = {}
    numpy_dtype_of, builder = interpreter._get_np_dtype, interpreter.interpreter_builder
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__

    def numpy_dtype(dtype: Any) -> Any:
        if (key := dtype.name) not in made:
            made[key] = numpy_dtype_of(dtype)
        return made[key]

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        if (known := made.get(key := (element_ty.name, *shape))) is None:
            make_block(self, element_ty, shape)
            made[key] = vars(self).copy()
        else:
            self.__dict__.update(known, element_ty=element_ty)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if (known := made.get(key := (tensor, type.name))) is None:
            make_tensor(self, handle, type)
            made[key] = vars(self) | {"handle": None}
        else:
            self.__dict__.update(known, handle=handle, type=type, dtype=type.scalar)

    # It also tests each integer operation for overflow, but asserts the result only if debugging.
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        patch.object(builder, "options", options),
        patch.object(interpreter, "_get_np_dtype", numpy_dtype),
        patch.object(tl.block_type, "__init__", block_type),
        patch.object(tl.tensor, "__init__", tensor),
    ):
        yield
