"""Drafts that read their target's hidden states, as EAGLE and MTP layers do."""

from collections.abc import Callable, Iterable, Sequence

from archzoo.errors import ArchzooError, BadRequest
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Embedding, Head
from archzoo.layers.linear import ColumnLinear
from archzoo.layers.module import Module
from archzoo.layers.stream import Stream


class DraftLM(CausalLM):
    """From a state at position t and the token at t + 1, it predicts the token at t + 2.

    The state comes from the target where the target has seen position t, and further ahead from
    the draft's own step before. `embed` is the target's unless the checkpoint holds another.
    `target_hidden` is the width of the target that the draft was trained for.
    """

    reads_normed = False
    """Whether the target's last stream, if that is all it reads, comes after the final norm."""

    _borrows_embedding = _borrows_head = False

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

    def _borrow_head(self) -> None:
        """`head` keeps only its sizes."""
        self.head.register_parameter("weight", None)
        self.head.bias, self._borrows_head = None, True


class MtpLM(DraftLM):
    """The usual multi-token prediction (MTP) layer: some blocks, with a norm after them.

    Their input is `proj` of the next token's embedding beside the state, each after its own norm.
    The state is what the target's head reads, and for further proposals the layer's own output.
    Map `embed_norm`, `state_norm`, `proj` and `norm`; the argument `norm` makes each of the three.
    """

    reads_normed = True

    def __init__(
        self, *, vocab: int, hidden: int, blocks: Iterable[Module], norm: Callable[[], Module]
    ) -> None:
        embed, head = Embedding(vocab, hidden), Head(hidden, vocab)
        super().__init__(embed=embed, blocks=blocks, norm=norm(), head=head, target_hidden=hidden)
        self.embed_norm, self.state_norm = norm(), norm()
        self.proj = ColumnLinear(2 * hidden, hidden)

    def target_layers(self, blocks: int) -> Sequence[int]:
        return [blocks]

    def read(self, streams: Stream) -> Stream:
        return streams

    def step(self, embedded: Stream, state: Stream) -> Stream:
        h = self.proj(self.embed_norm(embedded).concat(self.state_norm(state)))
        return self._run(h, range(len(self.blocks)))

    def carry(self, h: Stream) -> Stream:
        return h if self.norm is None else self.norm(h)
