"""Noticing that a rank has gone, even while this one waits on a GPU.

Each rank keeps an idle TCP connection to the first. The system closes it when a process dies, and
keep-alive probes fail when a machine does. The first rank tells the others.
"""

import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import cast
from weakref import WeakSet

import torch.distributed as dist

from archzoo.distributed.world import World

LOOPBACK = "127.0.0.1"
_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
"""Twenty seconds of silence mean that a machine is gone."""
_HANDSHAKE_BYTES = 40

_open: WeakSet[socket.socket] = WeakSet()


def _close_in_child() -> None:
    """A forked child, such as a data loader's, must not keep a dead rank's connection open."""
    for peer in list(_open):
        peer.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


class Watchdog:
    """Making one waits for all the ranks. `on_break` is called once, from a thread of its own."""

    def __init__(
        self, world: World, ranks: range, store: dist.Store, on_break: Callable[[], None]
    ) -> None:
        self.cause: str | None = None
        self.broken = threading.Event()
        self._on_break, self._lock = on_break, threading.Lock()
        self._deadline = math.inf, ""
        self._peers: dict[socket.socket, int] = {}
        try:
            (self._accept if world.rank == ranks[0] else self._connect)(world, ranks, store)
        except BaseException:
            for peer in self._peers:
                peer.close()
            raise
        self._watcher = threading.Thread(target=self._watch, name="archzoo watchdog", daemon=True)
        self._watcher.start()

    def abort(self, cause: str) -> None:
        """Tell every rank why they cannot go on. Only the first cause counts."""
        with self._lock:
            if self.cause is not None:
                return
            self.cause = cause
            for peer in self._peers:
                with suppress(OSError):
                    peer.sendall(cause[:1000].encode(errors="replace"))
                    peer.shutdown(socket.SHUT_RDWR)
        self.broken.set()

    def abort_after(self, seconds: float, cause: str) -> None:
        self._deadline = time.monotonic() + seconds, cause

    def join(self) -> None:
        """After `abort`: wait until nothing of this runs any more."""
        if self._watcher is not threading.current_thread():
            self._watcher.join()

    def _watch(self) -> None:
        while not (ready := _readable(self._peers, 0.5)):
            if time.monotonic() > self._deadline[0]:
                self.abort(self._deadline[1])
        peer = ready[0]
        try:
            cause = peer.recv(4096).decode(errors="replace")
        except OSError:
            cause = ""
        self.abort(cause or f"rank {self._peers[peer]} has died")
        self._on_break()
        for peer in self._peers:
            peer.close()

    def _accept(self, world: World, ranks: range, store: dist.Store) -> None:
        def all_connected() -> bool:
            with suppress(OSError):  # no connection yet, or not from a rank
                peer, _ = server.accept()
                peer.settimeout(5)
                with peer.makefile("rb", buffering=0) as file:
                    word, _, rank = file.readline(_HANDSHAKE_BYTES).partition(b" ")
                if word == password.encode():
                    self._keep(peer, int(rank))
                else:
                    peer.close()
            return len(self._peers) == len(ranks) - 1

        family, address = _own_address(world.master)
        password = secrets.token_hex(8)
        with socket.create_server((address, 0), family=family, backlog=len(ranks)) as server:
            server.setblocking(False)
            store.set("watchdog", f"{address} {server.getsockname()[1]} {password}")
            world.wait(ranks, all_connected)
        for peer in self._peers:
            peer.sendall(b"!")

    def _connect(self, world: World, ranks: range, store: dist.Store) -> None:
        world.wait(ranks, lambda: store.check(["watchdog"]))
        address, port, password = store.get("watchdog").decode().split()
        self._keep(peer := socket.create_connection((address, int(port)), 20), ranks[0])
        peer.sendall(f"{password} {world.rank}\n".encode())
        world.wait(ranks, lambda: bool(_readable([peer], 0)))
        if not peer.recv(1):
            raise ConnectionError(f"rank {ranks[0]} has given up")

    def _keep(self, peer: socket.socket, rank: int) -> None:
        peer.settimeout(None)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._peers[peer] = rank
        _open.add(peer)


def _readable(peers: Iterable[socket.socket], timeout: float | None) -> list[socket.socket]:
    return cast(list[socket.socket], wait(list(peers), timeout))


def _own_address(master: str | None) -> tuple[socket.AddressFamily, str]:
    """The address by which this machine reaches the store's. Nothing is sent."""
    if master is None:
        return socket.AF_INET, LOOPBACK
    name = master or socket.gethostname()
    family, kind, _, _, there = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(there)
        return family, probe.getsockname()[0]
