"""The slots that hold sequences' recurrent states, and states saved for the prefix cache."""

from archzoo.engine.kv_cache.page_hashes import PageHasher
from archzoo.engine.kv_cache.page_pool import PagePool
from archzoo.engine.sequence import NO_SLOT, SequenceState


class StateSlots:
    """A sequence owns one slot. A chunk that ends on a page boundary writes to a spare one instead.

    That slot is published under the page's hash. The next chunk reads it and writes to the
    sequence's own, so saving a state copies nothing.
    """

    def __init__(self, slots: int, hasher: PageHasher) -> None:
        self._slots, self._hasher = slots, hasher
        self.reset()

    @property
    def has_room(self) -> bool:
        return self.pool.available > 0

    def reset(self) -> None:
        self.pool = PagePool(self._slots)
        self._read: list[int] = []
        self._saved: list[SequenceState] = []
        self._saving: set[bytes] = set()
        """The hashes of the prompts' states that this step saves."""

    def is_saving_for(self, seq: SequenceState, pages: int) -> bool:
        """Whether this step saves a state, within `pages`, that the sequence could start from."""
        if not self._saving:
            return False
        hashes = (self._hasher.of_state(seq, index) for index in reversed(range(pages)))
        best = next((h for h in hashes if h in self.pool or h in self._saving), None)
        return best is not None and best not in self.pool

    def open(self, seq: SequenceState, saved: bytes | None) -> bool:
        """Give a sequence its slot, and the state with this hash. False if no slot is free."""
        seq.state_out = NO_SLOT if saved is None else self.pool.share(saved)
        if self.has_room:
            seq.state = self.pool.take()
        return seq.state != NO_SLOT

    def advance(self, seq: SequenceState) -> None:
        """Choose the slots of a chunk that ends at `seq.computed`."""
        seq.state_in, seq.state_out = seq.state_out, seq.state
        if seq.state_in not in (NO_SLOT, seq.state):
            self._read.append(seq.state_in)
        on_boundary = not seq.computed % self._hasher.page_size
        if on_boundary and not seq.skips_prefix_cache and self.has_room:
            seq.state_out = self.pool.take()
            self._saved.append(seq)
            if seq.computed <= seq.prompt_length:
                self._saving.add(self._hash(seq, seq.computed))

    def end_step(self) -> None:
        """Publish saved states only now: in a step, none may read a slot that another writes."""
        for seq in self._saved:
            if seq.computed <= len(seq.tokens):
                self._publish(seq, seq.state_out, seq.computed)
        self.pool.release(self._read)
        self._read, self._saved, self._saving = [], [], set()

    def chain(self, seq: SequenceState, proposals: int) -> int:
        """Take a slot for the state after each proposal, and return how many were to be had."""
        seq.state_chain = [self.pool.take() for _ in range(min(proposals, self.pool.available))]
        return len(seq.state_chain)

    def keep(self, seq: SequenceState, accepted: int) -> None:
        """After `end_step`, go on from the state after the last accepted proposal."""
        held, chain, seq.state_chain = {seq.state, seq.state_out}, seq.state_chain, []
        for position, slot in enumerate(chain[:accepted], seq.computed + 1):
            seq.state_out = slot
            if position % self._hasher.page_size:
                seq.state = slot
            else:
                self._publish(seq, slot, position)
        self.pool.release(sorted({*held, *chain} - {seq.state, seq.state_out}))

    def release(self, seq: SequenceState) -> None:
        self.pool.release(sorted({seq.state, seq.state_out} - {NO_SLOT}))

    def _publish(self, seq: SequenceState, slot: int, position: int) -> None:
        self.pool.publish(slot, latest := self._hash(seq, position))
        if position > seq.prompt_length:
            self.pool.demote(seq.answer_state)  # or long answers would evict every prompt's state
            seq.answer_state = latest

    def _hash(self, seq: SequenceState, position: int) -> bytes:
        return self._hasher.of_state(seq, position // self._hasher.page_size - 1)
