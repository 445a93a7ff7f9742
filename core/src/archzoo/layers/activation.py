"""Activations, under the names that configs use."""

from dataclasses import dataclass

from archzoo.errors import ArchzooError, Unsupported
from archzoo.kernels.specs import Act, Function

_FUNCTIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
    "sigmoid": "sigmoid",
}


@dataclass(frozen=True)
class Activation:
    """A gate with limits: `f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`."""

    name: str
    limit: float | None = None
    up_offset: float = 0.0
    alpha: float = 1.0
    """With "silu", `f(x)` is `x * sigmoid(alpha * x)`."""


def resolve(act: str | Activation, gated: bool) -> Act:
    act = Activation(act) if isinstance(act, str) else act
    if act.name not in _FUNCTIONS:
        raise Unsupported(
            f"the activation {act.name!r} is not supported; known: {', '.join(_FUNCTIONS)}"
        )
    if not gated and (act.limit is not None or act.up_offset):
        raise ArchzooError("an activation's limit and up_offset need a gated layer")
    function = _FUNCTIONS[act.name]
    if act.alpha != 1 and function != "silu":
        raise ArchzooError(f"an activation's alpha needs 'silu', not {act.name!r}")
    return Act(function if act.alpha == 1 else float(act.alpha), gated, act.limit, act.up_offset)
