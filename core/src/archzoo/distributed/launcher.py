"""Ranks on this machine without torchrun: this process is the first, and starts the others.

Nothing here imports torch until it is needed, so that the processes can all import it at once.
"""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from archzoo.errors import ArchzooError, EngineDead

if TYPE_CHECKING:
    from archzoo.distributed.world import World

T = TypeVar("T")
_GRACE_SECONDS = 10.0
"""Seconds that the others get to end a function that has failed here."""


class _Worker(NamedTuple):
    process: "subprocess.Popen[bytes]"
    connection: Connection
    log: Path


class LocalRanks:
    """The other ranks print nothing, do not see Ctrl-C, and end when this process does."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._folder = Path(tempfile.mkdtemp(prefix="archzoo-ranks-"))
        self._workers: list[_Worker] = []
        self._world: World | None = None
        try:
            for rank in range(1, size):
                self._workers.append(self._start(rank))
        except OSError as error:
            self.close()
            raise ArchzooError(f"cannot start {size} ranks: {error}") from None

    @property
    def alive(self) -> bool:
        """False once a rank has died, or has had to be ended."""
        return sum(w.process.poll() is None for w in self._workers) == self.size - 1

    def run(self, function: Callable[..., T], *arguments: Any, count: int | None = None) -> list[T]:
        """Each result of a function that the first `count` ranks run, as if under torchrun.

        The function, its arguments and its results are pickled. A rank's exception is raised.
        """
        if not self.alive:
            raise EngineDead("the local ranks have ended")
        count = count or self.size
        assert count <= self.size
        others, job = range(1, count), pickle.dumps((function, arguments, count))
        for rank in others:
            with suppress(OSError):  # waiting for its result will tell
                self._workers[rank - 1].connection.send_bytes(job)
        self._world = self._world or _open_world(self._folder, 0)
        self._world.watch = self._watch
        self._results: dict[int, Any] = {}
        try:
            with _as_world(self._world, count):
                own = function(*arguments)
            results = [self._result(rank) for rank in others]
        except BaseException as error:
            deadline = time.monotonic() + _GRACE_SECONDS * isinstance(error, Exception)
            if not all(self._has_result(rank, deadline - time.monotonic()) for rank in others):
                self.close()
            raise
        for result in results:
            if isinstance(result, Exception):
                raise result
        return [own, *(result[0] for result in results)]

    def close(self) -> None:
        workers, self._workers, self._world = self._workers, [], None
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.communicate()
            worker.connection.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, rank: int) -> _Worker:
        ours, theirs = socket.socketpair()
        log = self._folder / f"{rank}.log"
        with theirs, log.open("wb") as output:
            arguments = self._folder, rank, theirs.fileno()
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return _Worker(process, Connection(ours.detach()), log)

    def _has_result(self, rank: int, timeout: float = 0) -> bool:
        if rank not in self._results and self._workers[rank - 1].connection.poll(max(timeout, 0)):
            self._result(rank)
        return rank in self._results

    def _result(self, rank: int) -> Any:
        """A tuple of the rank's result, or an exception."""
        if rank not in self._results:
            process, connection, log = self._workers[rank - 1]
            try:
                self._results[rank] = pickle.loads(connection.recv_bytes())
            except (EOFError, OSError):
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                message = f"rank {rank} has died with status {process.wait()}. {last}"
                self._results[rank] = EngineDead(message.rstrip(". "))
        return self._results[rank]

    def _watch(self, ranks: range) -> None:
        for rank in ranks:
            if rank and self._has_result(rank):
                if isinstance(result := self._results[rank], Exception):
                    raise result
                raise ArchzooError(f"rank {rank} has finished without making this call")


def _open_world(folder: Path, rank: int) -> "World":
    """Its store is a file, so that nothing listens beyond loopback."""
    from torch.distributed import FileStore

    from archzoo.distributed.world import World

    return World(FileStore(str(folder / "store"), -1), rank, 1, rank)


@contextmanager
def _as_world(own: "World", count: int) -> Iterator[None]:
    """The ranks share out the CPU's threads, unless the user has set their number."""
    import torch

    from archzoo.distributed.world import using

    threads, own.size = torch.get_num_threads(), count
    stated = "NCCL_SOCKET_IFNAME" in os.environ
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.set_num_threads(threads if "OMP_NUM_THREADS" in os.environ else max(threads // count, 1))
    try:
        with using(own):
            yield
    finally:
        torch.set_num_threads(threads)
        if not stated:
            del os.environ["NCCL_SOCKET_IFNAME"]


def _serve(folder: Path, rank: int, connection: Connection) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    own = _open_world(folder, rank)
    while True:
        job = connection.recv_bytes()
        try:
            function, arguments, count = pickle.loads(job)
            with _as_world(own, count):
                result = pickle.dumps((function(*arguments),))
        except Exception as error:
            result = _pickled(error, rank)
        connection.send_bytes(result)


def _pickled(error: Exception, rank: int) -> bytes:
    trace = f"on rank {rank}:\n{traceback.format_exc()}"
    error.add_note(trace)
    try:
        pickle.loads(data := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(trace))
    return data


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), Connection(int(sys.argv[3])))
