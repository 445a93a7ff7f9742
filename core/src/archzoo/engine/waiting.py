"""The queue of sequences that wait to be admitted."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from archzoo.engine.sequence import Client, SequenceState

_PRIORITY = attrgetter("running", "last_admitted")


class WaitingQueue:
    """First come, first served within a client. The client with the fewest running goes first."""

    def __init__(self) -> None:
        self._queues: dict[Client, deque[SequenceState]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[SequenceState]:
        return chain.from_iterable(self._queues.values())

    @property
    def clients(self) -> Iterable[Client]:
        return self._queues.keys()

    def extend(self, client: Client, sequences: Iterable[SequenceState]) -> None:
        self._queues.setdefault(client, deque()).extend(sequences)
        self._prune(client)

    def push_front(self, seq: SequenceState) -> None:
        self._queues.setdefault(seq.client, deque()).appendleft(seq)

    def peek(self) -> SequenceState | None:
        return self._queues[min(self._queues, key=_PRIORITY)][0] if self._queues else None

    def pop(self, client: Client) -> None:
        """Remove a client's first sequence."""
        self._queues[client].popleft()
        self._prune(client)

    def prune(self) -> None:
        """Drop aborted sequences from the front of each client's queue."""
        for client in list(self._queues):
            self._prune(client)

    def _prune(self, client: Client) -> None:
        queue = self._queues[client]
        while queue and queue[0].done:
            queue.popleft()
        if not queue:
            del self._queues[client]
