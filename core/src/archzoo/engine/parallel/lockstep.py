"""Under TP and PP every rank has the same requests, so their schedulers plan the same steps."""

import hashlib
from collections.abc import Sequence

from archzoo.distributed.coordinator import Coordinator, pack, unpack
from archzoo.engine.request import Request
from archzoo.engine.scheduler import Chunk


def agree_on_requests(coordinator: Coordinator, requests: Sequence[Request]) -> None:
    """Refuse requests that differ between ranks in what steps they take, or what those give."""
    if coordinator.size == 1:
        return
    digest = hashlib.blake2b(digest_size=4)
    samplings = {id(r.sampling): r.sampling for r in requests}
    options = {key: sampling._fingerprint() for key, sampling in samplings.items()}
    for r in requests:
        consumer = r.consumer and (r.consumer.kind, r.consumer.first)
        ends = r.max_new_tokens, sorted(r.end_tokens), r.constraint and r.constraint.fingerprint
        rest = options[id(r.sampling)], ends, list(r.hooks), r.blocks, consumer, r.streams
        adapter = r.adapter and r.adapter.id
        digest.update(r.prompt.tobytes() + r.seed + repr((rest, adapter)).encode())
    coordinator.exchange(f"{len(requests)} requests with the digest {digest.hexdigest()}")


def share_failures(coordinator: Coordinator, chunks: Sequence[Chunk]) -> None:
    """A request whose user code has raised on any rank fails on all."""
    own = [(i, pack(c.seq.error)) for i, c in enumerate(chunks) if c.seq.error is not None]
    every = coordinator.exchange("a step", own)
    for rank, failures in zip(coordinator.members, every, strict=True):
        for index, error in failures:
            if (seq := chunks[index].seq).error is None:
                seq.fail(unpack(rank, error))
