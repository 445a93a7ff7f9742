"""Activations, under the names that configs use."""

from dataclasses import dataclass
from math import inf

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
    limit_after: bool = False
    """Makes the first factor `min(f(gate), limit)`."""
    soft_caps: tuple[float, float] | None = None
    """In a limit's place, with "silu": `cap(gate) * sigmoid(gate) * (cap(up) + up_offset)`. These
    are the gate's and up's `c` in `cap(x) = c * tanh(x / c)`."""


def resolve(act: str | Activation, gated: bool) -> Act:
    act = Activation(act) if isinstance(act, str) else act
    if act.name not in _FUNCTIONS:
        raise Unsupported(
            f"the activation {act.name!r} is not supported; known: {', '.join(_FUNCTIONS)}"
        )
    if not gated and (act.limit is not None or act.up_offset or act.soft_caps):
        raise ArchzooError("an activation's limit, soft_caps and up_offset need a gated layer")
    function = _FUNCTIONS[act.name]
    if act.alpha != 1 and function != "silu":
        raise ArchzooError(f"an activation's alpha needs 'silu', not {act.name!r}")
    if (caps := act.soft_caps) is not None:
        if function != "silu" or act.alpha != 1 or act.limit is not None:
            raise ArchzooError("an activation's soft_caps need 'silu', with no alpha and no limit")
        if len(caps) != 2 or not all(0 < cap < inf for cap in caps):
            raise ArchzooError(
                f"an activation's soft_caps must be two positive numbers, not {caps}"
            )
    bounds = act.limit, act.up_offset, act.limit_after, caps
    return Act(function if act.alpha == 1 else float(act.alpha), gated, *bounds)
