"""This process's rank, the world size, and the rendezvous store."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from archzoo.errors import ArchzooError

LOAD_TIMEOUT = timedelta(minutes=10)
"""How long a rank waits for the others to call `load`."""

_VARIABLES = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


@dataclass
class World:
    store: dist.Store
    rank: int
    size: int
    local_rank: int
    master: str | None = None
    """The address of the store's machine, if there may be more machines than this one."""
    watch: Callable[[range], None] = lambda ranks: None
    """Raises if one of these ranks is known to have given up."""
    _rendezvous: Counter[range] = field(default_factory=Counter)

    def replica(self, size: int) -> range:
        """The ranks that share a model with this one."""
        first = self.rank - self.rank % size
        return range(first, first + size)

    def fresh_store(self, ranks: range) -> dist.Store:
        """A fresh key prefix for each rendezvous of these ranks."""
        self._rendezvous[ranks] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        name = f"archzoo/{attempt}/{ranks.start}-{ranks.stop}/{self._rendezvous[ranks]}"
        return dist.PrefixStore(name, self.store)

    def wait(self, ranks: range, arrived: Callable[[], bool]) -> None:
        deadline = time.monotonic() + LOAD_TIMEOUT.total_seconds()
        while not arrived():
            self.watch(ranks)
            if time.monotonic() > deadline:
                raise ArchzooError(
                    f"ranks {ranks[0]} to {ranks[-1]} did not all call load with the same "
                    f"tensor_parallel and pipeline_parallel within {LOAD_TIMEOUT.seconds} seconds"
                )
            time.sleep(0.005)


_chosen: list[World] = []


@contextmanager
def using(world: World) -> Iterator[None]:
    """For ranks that archzoo has started itself."""
    _chosen.append(world)
    try:
        yield
    finally:
        _chosen.pop()


def current() -> World | None:
    """The user's process group is only asked for its store, and none is made in its place."""
    if _chosen:
        return _chosen[-1]
    if not dist.is_available():
        return None
    if dist.is_initialized():
        return _of_group(dist.group.WORLD)
    return _of_environment() if all(name in os.environ for name in _VARIABLES) else None


@cache
def _of_group(group: dist.ProcessGroup) -> World:
    store = dist.PrefixStore("group", dist.distributed_c10d._get_default_store())
    return _world(store, group.rank(), group.size())


@cache
def _of_environment() -> World:
    try:
        return _world(*next(dist.rendezvous("env://", timeout=LOAD_TIMEOUT)))
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ArchzooError(f"cannot reach the other ranks: {cause}") from None


def _world(store: dist.Store, rank: int, size: int) -> World:
    master = os.environ.get("MASTER_ADDR", "")
    one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    one_machine |= master == "localhost" or master.startswith("127.")
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    return World(store, rank, size, local_rank, None if one_machine else master)
