"""What the model object hands to its user."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from archzoo.tokenizer.tools import ToolCall


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    """Without the end token or the stop string; empty if there is no tokenizer."""
    content: str = ""
    """The answer alone: the text without thinking, tool calls and their markup."""
    reasoning: str | None = None
    """What the model thought first, if anything."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int]
    """The new tokens, with the one that ended them."""
    prompt_token_ids: list[int]
    """Empty if the prompt was input embeddings."""
    finish_reason: Literal["stop", "length"]
    stop_reason: str | int | None = None
    """The stop string, or else the id of the token, that ended it; None if it was cut short."""
    logprobs: list[float] | None = None
    """One for each new token, if asked for."""
    top_logprobs: list[dict[int, float]] | None = None
    """For each new token, the likeliest ids with their log-probabilities, best first."""
    routed_experts: Tensor | None = field(default=None, compare=False)
    """If asked for, int32 [tokens, MoE layers, top_k] on the CPU: for the prompt's tokens, and all
    new ones but the last."""
    drafted_tokens: int = field(default=0, compare=False)
    """How many tokens a draft proposed."""
    accepted_tokens: int = field(default=0, compare=False)
    """How many of those were kept."""


@dataclass(kw_only=True, slots=True)
class Delta:
    """What one sample has gained since its last delta. The pieces join to its `Completion`."""

    index: int
    """Of the sample, as in the results of `generate`."""
    text: str
    """Whole characters. What may yet be part of one, or of a stop string, is held back."""
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    content: str
    """The part of the answer in it."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that have just become whole."""
    finish_reason: Literal["stop", "length"] | None = None
    """Set in a sample's last delta, as is `completion`."""
    completion: Completion | None = None


class Top(NamedTuple):
    """The likeliest tokens at each position, best first. Both are [tokens, top_k]."""

    logprobs: Tensor
    token_ids: Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores:
    logprobs: Tensor
    """Float32 [tokens]: log p(token | earlier tokens), from index `start` on."""
    is_greedy: bool
    """Whether every one of those tokens was the likeliest."""
    top: Top | None = None


class Span(NamedTuple):
    """Which rows an `intercept` function has: positions `start` to `end` of one sequence."""

    sequence: int
    """The index of that sequence's result in the call."""
    start: int
    end: int
    prompt_length: int
