"""Running a command on every rank. The first one reads the input and prints."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import (
    ExitStack,
    closing,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from typing import Any

from archzoo.api.parallel import NoRanks
from archzoo.cli.loading import Loading
from archzoo.cli.terminal import BAD_INPUT
from archzoo.distributed import world
from archzoo.distributed.coordinator import Coordinator, GlooCoordinator
from archzoo.distributed.launcher import LocalRanks
from archzoo.errors import ArchzooError


def on_ranks(loading: Loading, body: Callable[..., None], *arguments: Any) -> None:
    """Call `body(ranks, loading, *arguments)`, here and on the ranks that the options ask for."""
    size = max(loading.tensor_parallel, 0) * max(loading.pipeline_parallel, 0)
    if size <= 1:
        body(Coordinator(), loading, *arguments)
    elif (found := world.current()) is None:
        with suppress(NoRanks):  # what the config forbids is refused before a process starts
            loading.load(random_weights=True)
        with LocalRanks(size) as local:
            local.run(_as_rank, body, loading, *arguments)
    elif found.size != size:
        raise ArchzooError(
            f"--tensor-parallel {loading.tensor_parallel} and --pipeline-parallel "
            f"{loading.pipeline_parallel} make {size} ranks, but torchrun has started {found.size}"
        )
    elif not _as_rank(body, loading, *arguments):
        sys.exit(BAD_INPUT)


def _as_rank(body: Callable[..., None], *arguments: Any) -> bool:
    """False after an error that the first rank reports."""
    found = world.current()
    assert found is not None
    with closing(GlooCoordinator(found, found.size)) as ranks, ExitStack() as stack:
        if ranks.rank:
            nowhere = stack.enter_context(open(os.devnull, "w", errors="replace"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        try:
            with ranks.call("the command"):
                body(ranks, *arguments)
        except ArchzooError:
            if not ranks.rank:
                raise
            ranks.check()
            return False
    return True


@contextmanager
def interruptions(ranks: Coordinator) -> Iterator[Callable[[], bool]]:
    """Ctrl-C ends the body. It would leave ranks out of step, so they ask for it between steps."""
    if ranks.size == 1:
        with suppress(KeyboardInterrupt):
            yield lambda: False
        return
    pressed: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield lambda: any(ranks.exchange("asking for Ctrl-C", bool(pressed)))
    finally:
        signal.signal(signal.SIGINT, before)
