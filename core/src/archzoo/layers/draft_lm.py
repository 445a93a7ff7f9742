"""The base class of a draft model that reads its target's hidden states, as EAGLE does."""

from collections.abc import Iterable, Sequence

from archzoo.errors import ArchzooError, BadRequest
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Embedding, Head
from archzoo.layers.module import Module
from archzoo.layers.stream import Stream


class DraftLM(CausalLM):
    """From a state at position t and the token at t + 1, it predicts the token at t + 2.

    The state comes from the target where the target has seen position t, and further ahead from
    the draft's own step before. `embed` is the target's unless the checkpoint holds another.
    `target_hidden` is the width of the target that the draft was trained for.
    """

    _borrows_embedding = False

    def __init__(
        self,
        *,
        embed: Embedding,
        blocks: Iterable[Module],
        norm: Module | None,
        head: Head,
        target_hidden: int,
    ) -> None:
        if head.tied:
            raise ArchzooError("a draft's head cannot be tied to its embedding")
        super().__init__(embed=embed, blocks=blocks, norm=norm, head=head)
        self.target_hidden = target_hidden

    def target_layers(self, blocks: int) -> Sequence[int]:
        """The streams to read from a target of this many blocks, numbered as in `hidden_states`."""
        raise ArchzooError(f"{type(self).__name__} must define target_layers()")

    def read(self, streams: Stream) -> Stream:
        """The state, from those streams side by side."""
        raise ArchzooError(f"{type(self).__name__} must define read()")

    def step(self, embedded: Stream, state: Stream) -> Stream:
        """The stream before the final norm, from the next token's embedding and the state."""
        raise ArchzooError(f"{type(self).__name__} must define step()")

    def carry(self, h: Stream) -> Stream:
        """The state for the next step, from that stream."""
        return h

    def forward(self, tokens: Stream) -> Stream:
        raise BadRequest(
            f"{type(self).__name__} is a draft, which cannot run alone; pass it as draft="
        )

    def _borrow_embedding(self) -> None:
        """Drop `embed`, in favour of the target's."""
        del self.embed
        self._borrows_embedding = True
