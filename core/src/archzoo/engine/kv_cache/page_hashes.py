"""The hashes under which the prefix cache knows pages and recurrent states."""

import hashlib
from collections.abc import Sequence

from archzoo.engine.sequence import SequenceState
from archzoo.layers.rotary import Rotary


class PageHasher:
    """A hash covers all that a page's KV depends on: the tokens so far, adapter and RoPE regime."""

    def __init__(self, page_size: int, rotaries: Sequence[Rotary], lookahead: int = 0) -> None:
        self.page_size = page_size
        self.lookahead = lookahead
        """Later tokens that a slot depends on too, as a draft's KV may."""
        self._rotaries = list({rotary._key: rotary for rotary in rotaries}.values())
        self.recompute_past = {r._recompute_past for r in rotaries if r._recompute_past}
        """Lengths past which RoPE changes for the earlier tokens too."""

    def of(self, seq: SequenceState, index: int) -> bytes:
        """The hash of a sequence's page number `index`."""
        hashes = seq.page_hashes
        while len(hashes) <= index:
            hashes.append(self._digest(seq, len(hashes), self.lookahead))
        return hashes[index]

    def of_state(self, seq: SequenceState, index: int) -> bytes:
        """The hash of the recurrent state after that page.

        It leaves out the next token, which may be unread when the state is saved. A draft's own
        state may so have seen another one, and that can only cost some proposals.
        """
        return self._digest(seq, index, 0) if self.lookahead else self.of(seq, index)

    def must_recompute(self, seq: SequenceState) -> bool:
        """Whether the sequence has grown into a RoPE regime that outdates its KV."""
        return any(seq.rope_length <= at < seq.length for at in self.recompute_past)

    def _digest(self, seq: SequenceState, index: int, lookahead: int) -> bytes:
        end = (index + 1) * self.page_size
        lengths = seq.rope_length, max(seq.rope_length, end)
        regimes = [rotary.regime(length) for rotary in self._rotaries for length in lengths]
        before = self.of(seq, index - 1) if index else _salt(seq)
        tokens = seq.tokens[end - self.page_size : end + lookahead]
        content = before + tokens.tobytes() + repr(regimes).encode()
        return hashlib.blake2b(content, digest_size=16).digest()


def _salt(seq: SequenceState) -> bytes:
    """A sequence that reports its experts can only use pages whose experts were noted."""
    return repr((seq.adapter_id, seq.request.routing_shape)).encode()
