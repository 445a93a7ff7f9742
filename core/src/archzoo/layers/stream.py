"""The lazy residual stream.

A norm, a sub-layer's last projection and `+` compute nothing; they return a description. The next
input projection resolves them together, so the backend can fuse them into few kernels.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from archzoo.errors import ArchzooError
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import Add, Norm


@dataclass(frozen=True)
class Step:
    """What one forward pass needs beside the weights. Every stream value carries it."""

    backend: Backend
    batch: Batch
    caches: Mapping[torch.nn.Module, Any]
    """The KV cache or recurrent state of each `StatefulLayer`."""
    dtype: torch.dtype
    probes: tuple[Callable[[torch.nn.Module, Callable[[], Any]], None], ...] = ()
    """A router gives each a way to get its routing, and attention its queries and keys."""
    carried: dict[object, Tensor] = field(default_factory=dict)
    """The value of each `Carry` that has one, and the token ids."""


class Stream:
    """Activations [tokens, width], perhaps not computed yet. A value never changes.

    Streams add to each other and scale by numbers lazily. `tensor()` and any torch function give
    a plain tensor, and `like()` is the way back.
    """

    def __init__(self, step: Step, shape: tuple[int, ...], value: Tensor | None = None) -> None:
        self._step = step
        self._value = value
        self.shape = shape

    @property
    def positions(self) -> Tensor:
        """Each token's position in its own sequence: int32 [tokens]."""
        return self._step.batch.device.positions

    def tensor(self) -> Tensor:
        """The computed value. Do not modify it in place."""
        if self._value is None:
            self._value = self._resolve()
        return self._value

    @property
    def runs_kernels(self) -> bool:
        """Whether Triton runs this step: for a kernel that is no `Op`'s, such as a router's."""
        return self._step.backend.runs_kernels

    def like(self, tensor: Tensor) -> "Stream":
        """Wrap a tensor [tokens, width] as a value of the same step, in the model's dtype."""
        if not isinstance(tensor, Tensor) or tensor.ndim != 2:
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ArchzooError(f"like() takes a tensor [tokens, width], not {found}")
        return Stream(self._step, tuple(tensor.shape), tensor.to(self._step.dtype).contiguous())

    def split(self, *widths: int) -> list["Stream"]:
        """Its columns, in runs of these widths. Under TP, a projection's parts stay sharded."""
        if sum(widths) != self.shape[-1] or min(widths) < 1:
            raise ArchzooError(f"a stream of width {self.shape[-1]} does not split into {widths}")
        return self._pieces(widths)

    def concat(self, *others: "Stream") -> "Stream":
        """These streams side by side. Under TP, the result is sharded if they all are."""
        return self.like(torch.cat([x.tensor() for x in (self, *others)], 1))

    def __add__(self, other: "Stream | Tensor | float") -> "Stream":
        if not isinstance(other, Stream) or other.shape != self.shape:
            return self.like(self.tensor() + _plain(other))
        return other._added_to(self)

    def __mul__(self, other: "Stream | Tensor | float") -> "Stream":
        if isinstance(other, int | float):
            return self if other == 1 else Sum(None, self, float(other))
        return self.like(self._step.backend.multiply(self.tensor(), _plain(other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Stream":
        return self * -1.0

    def __sub__(self, other: "Stream | Tensor | float") -> "Stream":
        return self + -other

    def __rsub__(self, other: Tensor | float) -> "Stream":
        return -self + other

    def __rtruediv__(self, other: Tensor | float) -> "Stream":
        return self.like(other / self.tensor())

    def __truediv__(self, other: "Stream | Tensor | float") -> "Stream":
        if isinstance(other, int | float):
            return self * (1 / other)
        return self.like(self.tensor() / _plain(other))

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return function(*_plain(args), **{k: _plain(v) for k, v in (kwargs or {}).items()})

    def _pieces(self, widths: tuple[int, ...]) -> list["Stream"]:
        return [self.like(piece) for piece in self.tensor().split(list(widths), 1)]

    def _added_to(self, other: "Stream") -> "Stream":
        # The operand that is still pending becomes the branch, whose add can be fused.
        base, branch = (self, other) if self._value is not None else (other, self)
        if isinstance(branch, Sum) and branch._value is None and branch.base is None:
            return Sum(base, branch.branch, branch.scale)
        return Sum(base, branch, 1.0)

    def _resolve(self) -> Tensor:
        raise NotImplementedError

    def _parts(self) -> Tensor:
        """The value as partial sums [parts, tokens, width]."""
        return self.tensor()[None]

    def _normalized(self, norm: Norm) -> Tensor:
        step = self._step
        self._value, normed = step.backend.add_norm(self._parts(), step.dtype, None, Add(), norm)
        assert normed is not None
        return normed

    def _as_input(self) -> tuple[Tensor, Norm | None]:
        """The value as an input projection takes it: a tensor, and a norm still to apply."""
        return self.tensor(), None


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_plain(item) for item in value)
    return value.tensor() if isinstance(value, Stream) else value


def probed(x: Stream, probe: Callable[[torch.nn.Module, Callable[[], Any]], None]) -> Stream:
    """The same value, in a step with one more probe."""
    return Stream(replace(x._step, probes=(*x._step.probes, probe)), x.shape, x.tensor())


def expect(x: Stream, width: int, layer: object) -> Step:
    """Check a layer's input, so that a plugin's mistake never reaches a kernel."""
    name = type(layer).__name__
    if not isinstance(x, Stream):
        raise ArchzooError(f"{name} takes a Stream, not {type(x).__name__}; use h.like(tensor)")
    if x.shape[-1] != width:
        raise ArchzooError(f"{name} takes a stream of width {width}, not {x.shape[-1]}")
    return x._step


class Normed(Stream):
    """A norm not yet applied."""

    def __init__(self, inner: Stream, norm: Norm) -> None:
        super().__init__(inner._step, inner.shape)
        self.inner = inner
        self.norm = norm

    def _resolve(self) -> Tensor:
        value = self.inner._normalized(self.norm)
        del self.inner
        return value

    def _as_input(self) -> tuple[Tensor, Norm | None]:
        if self._value is None and self._step.backend.fuses(self.shape[0]):
            return self.inner.tensor(), self.norm
        return self.tensor(), None


class Product(Stream):
    """A sub-layer's last projection, not yet run. `run` behaves as `Backend.out_proj`."""

    def __init__(
        self, step: Step, shape: tuple[int, ...], run: Callable[[Add | None], Tensor]
    ) -> None:
        super().__init__(step, shape)
        self.run = run
        self._split: Tensor | None = None

    def _resolve(self) -> Tensor:
        if self._split is None:
            return self.run(Add())
        return self._step.backend.add_norm(self._split, self._step.dtype, None, Add(), None)[0]

    def _parts(self) -> Tensor:
        if self._value is not None:
            return self._value[None]
        if self._split is None:
            self._split = self.run(None)
        return self._split


class Sum(Stream):
    """`base + scale * branch`, not yet added."""

    def __init__(self, base: Stream | None, branch: Stream, scale: float) -> None:
        super().__init__(branch._step, branch.shape)
        self.base = base
        self.branch = branch
        self.scale = scale

    def _resolve(self) -> Tensor:
        return self._add(None)[0]

    def _normalized(self, norm: Norm) -> Tensor:
        if self._value is None:
            self._value, normed = self._add(norm)
            if normed is not None:
                return normed
        return super()._normalized(norm)

    def _first_product(self) -> Product | None:
        """The base, if it is a projection that has not run."""
        return self.base if isinstance(self.base, Product) and self.base._value is None else None

    def _add(self, norm: Norm | None) -> tuple[Tensor, Tensor | None]:
        step, branch, branch_norm = self._step, self.branch, None
        add = Add(None if self.base is None else self.base.tensor(), self.scale)
        pending = branch._value is None
        fused = pending and step.backend.fuses(self.shape[0])
        if fused and isinstance(branch, Product):
            result: tuple[Tensor, Tensor | None] = branch.run(add), None
        elif fused and isinstance(branch, Sum) and (first := branch._first_product()):
            # As for routed and shared experts: `(h + a) + b` fuses both adds, `h + (a + b)` one.
            base = Sum(self.base, first, self.scale)
            result = Sum(base, branch.branch, self.scale * branch.scale)._add(norm)
        else:
            if pending and isinstance(branch, Normed):
                branch_norm, branch = branch.norm, branch.inner
            result = step.backend.add_norm(branch._parts(), step.dtype, branch_norm, add, norm)
        del self.base, self.branch  # or the stream would keep every earlier block alive
        return result
