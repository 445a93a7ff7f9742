"""What a plugin writes when transformers has no class for its family, or a faulty one.

`Architecture(reference="module:function")` names a function `(config, tensors)`. Only this suite
imports the module, which may import transformers and `archzoo_conformance`.

- `config` is config.json as a dict, untouched by the plugin's own `Config`.
- `tensors` maps the checkpoint's names to its tensors, in the stored dtype: call `.float()`
  before arithmetic. They are mapped from disk, so views and renames cost no memory.

It returns a `Twin`, a `Plain`, or None for transformers' own class. A subclass of `Plain` is itself
such a function, and so, for a `Draft`, is one of `PlainDraft`.

An `Mtp`'s reference returns a `PlainDraft`, or a `Twin` whose blocks and final norm are the MTP
layer's. That twin also has the tensors `enorm.weight`, `hnorm.weight` and `eh_proj.weight`; with
several residual streams, `e_proj.weight` and `h_proj.weight` in place of the last.

A reference proves something only if it shares nothing with the plugin. Spell out each tensor's
name and layout, and let the *config* say which tensors exist: `if name in tensors` would forgive a
plugin that drops a bias. (It is fine for telling two layouts of the same weights apart.) A tiny
checkpoint holds random values under the names that the weight map asks for, so any name, order
or transposition on which the two disagree fails.

Read a key as `config.get(key, default)`, with the original code's default, and the plugin's default
is checked against it; with `config[key]` that case is skipped. Raise `Unsupported` for a config
that the reference cannot express.

A module-level list `KNOWN_FAULTS` of `KnownFault`, beside the function, says where the reference
itself is wrong.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor


class Unsupported(Exception):
    """The reference cannot express this config. The case is skipped, with this message."""


@dataclass(frozen=True)
class Twin:
    """The same model as a checkpoint of another family, which transformers has.

    Its blocks and their parts are found without help. Its own rotary scalings are decoded by
    transformers' `generate`.
    """

    config: Mapping[str, Any]
    """The twin's config.json, with its `model_type`."""
    tensors: Mapping[str, Tensor]
    """Under the twin's names. Every weight of the twin must be here."""
    prepare: Callable[[Any, int, int], Mapping[str, Any] | None] | None = None
    """`prepare(model, tokens, prompt_length)` runs before each forward pass, for what the twin's
    config cannot say. It may edit the transformers model (which is reused, so add no hook twice)
    and return more arguments for `forward`, such as `position_ids` or an `attention_mask` in
    `model.dtype`. The one pass then stands for decoding too: see `Plain.prompt_length`."""

    @classmethod
    def renaming(
        cls, config: Mapping[str, Any], tensors: Mapping[str, Tensor], names: Mapping[str, str]
    ) -> "Twin":
        """Only the tensors that begin with a key of `names`. The first such becomes its value."""
        starts = {
            name: next((old for old in names if name.startswith(old)), None) for name in tensors
        }
        return cls(
            config,
            {names[old] + n.removeprefix(old): tensors[n] for n, old in starts.items() if old},
        )


class Plain(ABC):
    """A reference in straight-line torch, for one sequence and with no cache.

    Give it methods named `norm`, `attention` and `mlp`, each with its input [tokens, hidden] as
    the first argument, and call them from `block` and `head`: a fault is then traced to the part,
    not only to the block. Any other arguments are yours.

    Compute in `self.dtype`, the dtype of `weight()`, rounding about where transformers would
    (angles, softmax and norms in fp32, cast back): its error there is the bound for the plugin's.
    """

    dtype: torch.dtype = torch.float32
    prompt_length: int = 0
    """The first this many tokens were the prompt, and the rest were decoded one at a time. Only
    rotary that depends on length needs it: each position gets what generation would give it."""

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.config = config
        self.tensors = tensors

    def weight(self, name: str) -> Tensor:
        """A stored tensor in `self.dtype`. Ask each time, so that a large model fits in memory."""
        return self.tensors[name].to(self.dtype)

    @abstractmethod
    def blocks(self) -> int:
        """How many blocks there are."""

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """From token ids [tokens] to the stream [tokens, hidden] that enters block 0."""

    @abstractmethod
    def block(self, h: Tensor, index: int) -> Tensor:
        """From the stream that enters a block to the stream that leaves it."""

    @abstractmethod
    def head(self, h: Tensor) -> Tensor:
        """From the stream that leaves the last block, through the final norm, to the logits."""


class PlainDraft(ABC):
    """A `Draft`'s reference in straight-line torch, for one sequence and with no cache.

    Row t has the state at position t and the token at t + 1, and predicts the token at t + 2.
    The suite makes the target. As in `Plain`, compute in `self.dtype`.

    An MTP layer's target is its own family, whose tensors are among `tensors`. Its hidden states
    have one more entry, last: the output of the final norm.
    """

    dtype: torch.dtype = torch.float32
    target_embedding: Tensor
    """The target's table, for a checkpoint that has none. The suite sets it."""

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.config = config
        self.tensors = tensors

    def weight(self, name: str) -> Tensor:
        return self.tensors[name].to(self.dtype)

    def extra_tensors(self) -> Mapping[str, Tensor]:
        """What a checkpoint holds beside its weights, such as a map of token ids."""
        return {}

    def target_sizes(self) -> tuple[int, int]:
        """The vocabulary size and the hidden size of the target that the config asks for."""
        return self.config["vocab_size"], self.config["hidden_size"]

    @abstractmethod
    def read(self, hidden_states: Sequence[Tensor]) -> Tensor:
        """The states [tokens, width], from what enters each target block and leaves the last."""

    @abstractmethod
    def step(self, ids: Tensor, states: Tensor) -> Tensor:
        """The stream before the final norm, in one causal pass over all rows."""

    def carry(self, h: Tensor) -> Tensor:
        """The state for the next proposal, from a row of that stream."""
        return h

    @abstractmethod
    def head(self, h: Tensor) -> Tensor:
        """Logits over the target's vocabulary, with -inf for the tokens that the draft lacks."""


@dataclass(frozen=True)
class KnownFault:
    """Configs on which a reference is wrong. They are mended if they can be, or else skipped."""

    model_type: str | None
    """In the config that the reference runs (for a twin, the twin's); None for every family."""
    reason: str
    _: KW_ONLY
    when: Callable[[Mapping[str, Any]], object]
    """Whether that config meets the fault."""
    versions: str = ""
    """The faulty versions, as ">=5,<5.30": of transformers, or for a `Plain` of its package."""
    mend: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """A config with which the reference computes the right thing."""
