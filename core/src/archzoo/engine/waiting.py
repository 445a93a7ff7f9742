"""The queue of sequences that wait to be admitted."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from archzoo.engine.sequence import Client, SequenceState
from archzoo.engine.stats import Stats


class _Priority(NamedTuple):
    """The lowest goes first."""

    running: int
    since: int
    """The step at which the client's first sequence got there, plus the tokens it has generated."""
    number: int
    client: Client


class WaitingQueue:
    """First come, first served within a client. The client with the fewest running goes first.

    Among equals, the one that has waited longest does. A preempted sequence lets new clients pass
    for as many steps as it has generated tokens, so short calls start soon and no call starves.
    """

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._queues: dict[Client, deque[SequenceState]] = {}
        self._priorities: dict[Client, _Priority] = {}
        self._order: list[_Priority] = []

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[SequenceState]:
        """Aborted sequences are among them until they reach the front."""
        return chain.from_iterable(self._queues.values())

    @property
    def clients(self) -> Iterable[Client]:
        return self._queues.keys()

    def extend(self, client: Client, sequences: Iterable[SequenceState]) -> None:
        self._queues.setdefault(client, deque()).extend(sequences)
        self.reorder(client)

    def push_front(self, seq: SequenceState) -> None:
        self._queues.setdefault(seq.client, deque()).appendleft(seq)
        self.reorder(seq.client, new_front=True)

    def pop(self, client: Client) -> None:
        """Remove a client's first sequence."""
        self._queues[client].popleft()
        self.reorder(client, new_front=True)

    def peek(self) -> SequenceState | None:
        """The next to admit. Aborted sequences before it are dropped."""
        while self._order:
            queue = self._queues[client := self._order[0].client]
            if not queue[0].done:
                return queue[0]
            while queue and queue[0].done:
                queue.popleft()
            self.reorder(client)
        return None

    def reorder(self, client: Client, new_front: bool = False) -> None:
        """Call this when `client.running` has changed."""
        if (old := self._priorities.pop(client, None)) is not None:
            del self._order[bisect_left(self._order, old)]
        if not (queue := self._queues.get(client)):
            self._queues.pop(client, None)
            return
        since = self._stats.steps + queue[0].generated if new_front or old is None else old.since
        self._priorities[client] = new = _Priority(client.running, since, client.number, client)
        insort(self._order, new)
