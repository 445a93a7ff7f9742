"""RMSNorm and LayerNorm, on the stream or on attention's queries and keys."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from archzoo.errors import ArchzooError
from archzoo.kernels import specs
from archzoo.layers.module import Module, parameter
from archzoo.layers.stream import Normed, Stream, expect

Size = int | tuple[int, ...]


def check_epsilon(eps: float) -> None:
    if not 0 <= eps < float("inf"):
        raise ArchzooError(f"a norm's epsilon cannot be {eps}")


class Norm(Module):
    def __init__(self, size: Size, eps: float, centered: bool, bias: bool, offset: float) -> None:
        super().__init__()
        check_epsilon(eps)
        shape = size if isinstance(size, tuple) else (size,)
        self.weight = parameter(*shape)
        self.bias = parameter(*shape) if bias else None
        self.eps = float(eps)
        self.centered = centered
        self.offset = float(offset)

    def spec(self) -> specs.Norm:
        return specs.Norm(self.weight, self.bias, self.eps, self.centered, self.offset)

    def forward(self, x: Stream) -> Stream:
        expect(x, self.weight.numel(), self)
        return Normed(x, self.spec())

    def extra_repr(self) -> str:
        gain = f", gain {self.offset:g} + w" if self.offset else ""
        return f"{' x '.join(map(str, self.weight.shape))}, eps {self.eps:g}{gain}"


@dataclass(frozen=True)
class QKNorm:
    """A recipe for attention's `q_norm` and `k_norm`, from `per_head` or `over_all_heads`."""

    _make: Callable[[Size], Norm]
    _size: Callable[[int, int], Size]

    def _build(self, heads: int, head_dim: int) -> Norm:
        return self._make(self._size(heads, head_dim))


def _per_head(make: Callable[[Size], Norm], shared: bool) -> QKNorm:
    return QKNorm(make, lambda heads, head_dim: head_dim if shared else (heads, head_dim))


class RMSNorm(Norm):
    """`x / rms(x) * (weight + offset)`, computed in fp32."""

    def __init__(self, size: Size, eps: float, *, offset: float = 0.0) -> None:
        super().__init__(size, eps, centered=False, bias=False, offset=offset)

    @classmethod
    def per_head(cls, eps: float, *, offset: float = 0.0, shared: bool = True) -> QKNorm:
        """Norm each head alone, with one gain for all heads or (not `shared`) one for each."""
        return _per_head(partial(cls, eps=eps, offset=offset), shared)

    @classmethod
    def over_all_heads(cls, eps: float) -> QKNorm:
        """Norm the whole query projection as one vector, and the key projection likewise."""
        return QKNorm(partial(cls, eps=eps), lambda heads, head_dim: heads * head_dim)


class LayerNorm(Norm):
    """`(x - mean(x)) / std(x) * weight + bias`, computed in fp32."""

    def __init__(self, size: Size, eps: float, *, bias: bool = True) -> None:
        super().__init__(size, eps, centered=True, bias=bias, offset=0.0)

    @classmethod
    def per_head(cls, eps: float, *, bias: bool = True, shared: bool = True) -> QKNorm:
        """Norm each head alone, with one gain for all heads or (not `shared`) one for each."""
        return _per_head(partial(cls, eps=eps, bias=bias), shared)
