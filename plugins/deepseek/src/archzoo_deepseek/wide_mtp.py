"""An MTP layer for several residual streams, which reads them all and passes them all on."""

from collections.abc import Sequence

from archzoo import DraftLM, Module, Stream
from archzoo.layers import ColumnLinear, Embedding, Head


class WideMtp(DraftLM):
    """Each normed stream goes through `state_proj`, and gains `embed_proj` of the normed embedding.

    `state_norm` takes all streams, and `norm` makes one of them for the head.
    """

    def __init__(
        self,
        *,
        vocab: int,
        hidden: int,
        streams: int,
        block: Module,
        embed_norm: Module,
        state_norm: Module,
        norm: Module,
    ) -> None:
        embed, head, wide = Embedding(vocab, hidden), Head(hidden, vocab), streams * hidden
        super().__init__(embed=embed, blocks=[block], norm=norm, head=head, target_hidden=wide)
        self.embed_norm, self.state_norm = embed_norm, state_norm
        self.embed_proj, self.state_proj = (ColumnLinear(hidden, hidden) for _ in range(2))

    def target_layers(self, blocks: int) -> Sequence[int]:
        return [blocks]

    def read(self, streams: Stream) -> Stream:
        return streams

    def step(self, embedded: Stream, state: Stream) -> Stream:
        token = self.embed_proj(self.embed_norm(embedded)).tensor()
        each = self.state_proj(state.like(self.state_norm(state).tensor().view(-1, token.shape[1])))
        joined = each.tensor().unflatten(0, (len(token), -1)) + token[:, None]
        h: Stream = self.blocks[0](state.like(joined.flatten(1)))
        return h
