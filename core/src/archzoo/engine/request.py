"""What goes into the engine, and what comes out."""

from array import array
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from archzoo.engine.constraints import Constraint
from archzoo.engine.kv_cache.routed_experts import ExpertIds
from archzoo.engine.sampling import Processor, Sampling
from archzoo.layers.stream import Stream
from archzoo.lora.stack import NamedAdapter

FinishReason = Literal["stop", "length"]

HiddenHook = Callable[[int, Stream], Tensor]
"""From a first position and a copy of the hidden states, to the rows that replace them."""

Site = int | tuple[int, str]
"""`EMBEDDED`, the stream that enters a block, or the output of a block's "attention" or "mlp"."""

Probe = Callable[[int, slice, Any], None]
"""Takes a first position, the request's rows of the step, and what a layer gives `Step.probes`."""

_GREEDY = Sampling()


class RowConsumer(NamedTuple):
    """`take` gets results for every position from `first` on, as (position, rows).

    Rows come in order, but begin again if the request is preempted.
    """

    kind: Literal["normed", "logits", "fp32 logits"]
    take: Callable[[int, Tensor], None]
    first: int = 0


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Request:
    """One sequence to run. The engine trusts it: `api` has checked it."""

    id: int
    """Unique among the requests of its client."""
    prompt: "array[int]"
    max_new_tokens: int = 0
    """With 0, the prompt is only prefilled, for `consumer` or `hooks`."""
    sampling: Sampling = _GREEDY
    """The engine reads the options that act on logits; the fields here decide the rest."""
    adapter: NamedAdapter | None = None
    seed: bytes = bytes(8)
    end_tokens: Set[int] = frozenset()
    processors: Sequence[Processor] = ()
    constraint: Constraint | None = None
    streams: bool = False
    """Whether each step gives an output, or only the last."""
    consumer: RowConsumer | None = None
    hooks: Mapping[Site, Sequence[HiddenHook]] = field(default_factory=dict)
    probes: Mapping[nn.Module, Probe] = field(default_factory=dict)
    routing_shape: tuple[int, int] | None = None
    """The MoE layers and their top_k, if it reports each token's experts."""
    blocks: range | None = None
    """If given, only these blocks run, and nothing is generated."""
    placeholders: int = 0
    """Leading tokens that only hold the place of input embeddings."""
    rope_length: int | None = None
    """The length that dynamic RoPE scaling goes by, if not the prompt's."""


class Output(NamedTuple):
    """What a request has gained since its last output."""

    id: int
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    routed_experts: Sequence[ExpertIds]
    drafted_tokens: int
    accepted_tokens: int
    finish_reason: FinishReason | None
    error: Exception | None
