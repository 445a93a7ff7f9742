"""The server's process: its socket, its signals and its end."""

import asyncio
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from archzoo import ArchzooError, EngineDead, Model
from archzoo.cli.loading import Loading
from archzoo.cli.terminal import report
from archzoo_server.app import create_app
from archzoo_server.settings import Settings

SWITCH_INTERVAL = 5e-4
"""The longest that the engine thread waits for the GIL. Python's own 5 ms is several steps."""
_KEEP_ALIVE = 75
"""Seconds. Longer than clients keep an idle connection, so that none is closed under a request."""
_TICKS_PER_CHECK = 10


class Server(uvicorn.Server):
    """Ends when the model does, so that a supervisor can start it again."""

    def __init__(self, model: Model, settings: Settings) -> None:
        config = uvicorn.Config(
            create_app(model, settings),
            lifespan="off",
            ws="none",
            access_log=False,  # a URL may hold anything
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        super().__init__(config)
        self._model = model

    async def on_tick(self, counter: int) -> bool:
        if not counter % _TICKS_PER_CHECK:
            try:
                await asyncio.to_thread(self._model.stats)
            except EngineDead:
                return True
        return await super().on_tick(counter)


def run(ranks: Any, loading: Loading, settings: Settings) -> None:
    """On every rank. The port is taken before the model loads, so a busy one is told at once."""
    with socket.socket() if ranks.rank else bind(settings) as listener:
        ranks.exchange("taking the port")
        with loading.load() as model, _sigterm_ignored():
            for name, source in settings.adapters.items():
                model.add_adapter(name, source)
            model.lead(lambda: _serve(model, settings, listener))


def bind(settings: Settings) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in settings.host else socket.AF_INET,
        socket.SOCK_STREAM,
        socket.IPPROTO_TCP,
    )
    try:
        if sys.platform != "win32":  # where it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise ArchzooError(
            f"cannot listen on {settings.host}, port {settings.port}: {error}"
        ) from None
    return listener


def _serve(model: Model, settings: Settings, listener: socket.socket) -> None:
    server, (host, port, *_) = Server(model, settings), listener.getsockname()
    try:
        listener.listen()
    except OSError as error:
        raise ArchzooError(f"cannot listen on {host}, port {port}: {error}") from None
    signal.signal(signal.SIGTERM, server.handle_exit)
    sys.setswitchinterval(SWITCH_INTERVAL)
    report(f"serving {settings.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    # Not uvloop: asyncio's own loop lets go of the GIL at each write, which the engine needs.
    asyncio.run(server.serve([listener]))


@contextmanager
def _sigterm_ignored() -> Iterator[None]:
    """A supervisor signals every rank, but the others must stay until the first has drained."""
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
