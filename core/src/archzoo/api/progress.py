"""The progress bar of a long call."""

import sys
import threading
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager

from tqdm.auto import tqdm

from archzoo.engine.engine import Engine
from archzoo.errors import BadRequest

_LONG_CALL, _REFRESH = 2.0, 0.5
"""In seconds."""


@contextmanager
def progress_bar(
    progress: bool | None, engine: Engine, finished: Sized, total: int
) -> Iterator[None]:
    """Show how many results are in `finished`. A thread draws it, so that no step pays for it.

    With None, the bar appears only in a long call of the main thread, on a terminal or in a
    notebook, and goes when the call ends.
    """
    if progress not in (None, True, False):
        raise BadRequest(f"progress must be True, False or None, not {progress!r:.40}")
    if engine.coordinator.rank or not (_is_watched() if progress is None else progress):
        yield
        return
    stats, ended = engine.scheduler.stats, threading.Event()
    started, tokens_before = time.monotonic(), stats.generated_tokens

    def update() -> None:
        rate = (stats.generated_tokens - tokens_before) / max(time.monotonic() - started, 1e-6)
        bar.set_postfix_str(f"{rate:,.0f} tok/s", refresh=False)
        bar.update(len(finished) - bar.n)

    def refresh() -> None:
        while not ended.wait(_REFRESH):
            update()

    delay, leave = (0, True) if progress else (_LONG_CALL, False)
    with tqdm(
        total=total, desc="Generating", unit="seq", delay=delay, leave=leave, miniters=0
    ) as bar:
        drawing = threading.Thread(target=refresh, name="archzoo progress", daemon=True)
        try:
            drawing.start()
            yield
        finally:
            ended.set()
        drawing.join()
        update()


def _is_watched() -> bool:
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    in_main_thread = threading.current_thread() is threading.main_thread()
    return in_main_thread and (on_terminal or "ipykernel" in sys.modules)
