"""From a file to a GPU: threads fill a ring of pinned buffers, and the GPU drains it."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from archzoo.errors import BadCheckpoint
from archzoo.kernels.specs import cdiv


class Uploader:
    """Copies go to the device's current stream, so whatever follows them there sees their data."""

    def __init__(self, device: torch.device, threads: int, chunk: int) -> None:
        self._device, self._threads, self._chunk = device, threads, chunk
        pinned = device.type == "cuda"
        self._ring = torch.empty(
            2 * threads, chunk, dtype=torch.uint8, device="cpu", pin_memory=pinned
        )
        self._views = [memoryview(row) for row in self._ring.numpy()]
        self._drained: list[Callable[[], None]] = [lambda: None] * len(self._views)
        """For each buffer, a wait until the last copy out of it has run."""
        self._next = 0
        self._pool = ThreadPoolExecutor(threads, "archzoo-upload")
        self._lock = threading.Lock()

    def read(self, path: Path, offset: int, size: int) -> Tensor:
        """`size` bytes of a file, as uint8 on the device."""
        data = torch.empty(size, dtype=torch.uint8, device=self._device)
        step = min(self._chunk, max(self._chunk // 4, cdiv(size, self._threads)))
        pending: deque[tuple[Future[None], int, Tensor]] = deque()
        try:
            with self._lock, path.open("rb", buffering=0) as file:
                try:
                    for start in range(0, size, step):
                        if len(pending) == len(self._views):
                            self._finish(pending)
                        slot, self._next = self._next, (self._next + 1) % len(self._views)
                        part = data[start : start + step]
                        job = file.fileno(), slot, offset + start, len(part)
                        pending.append((self._pool.submit(self._fill, *job), slot, part))
                    while pending:
                        self._finish(pending)
                finally:  # no thread may outlive the file, or write to a buffer that is reused
                    wait([filled for filled, _, _ in pending])
        except OSError as error:
            raise BadCheckpoint(f"cannot read {path}: {error}") from None
        return data

    def _fill(self, descriptor: int, slot: int, offset: int, size: int) -> None:
        self._drained[slot]()
        done = 0
        while done < size:
            count = os.preadv(descriptor, [self._views[slot][done:size]], offset + done)
            if count == 0:
                raise OSError("it was cut short while it was being read")
            done += count

    def _finish(self, pending: deque[tuple[Future[None], int, Tensor]]) -> None:
        filled, slot, part = pending[0]
        filled.result()
        self._drained[slot] = self._send(self._ring[slot, : len(part)], part)
        pending.popleft()

    def _send(self, buffer: Tensor, part: Tensor) -> Callable[[], None]:
        part.copy_(buffer, non_blocking=True)
        if not part.is_cuda:
            return lambda: None
        drained: Callable[[], None] = (
            torch.cuda.current_stream(part.device).record_event().synchronize
        )
        return drained


@cache
def uploader(device: torch.device) -> Uploader:
    """One for each device. It keeps at most 96 MiB pinned."""
    return Uploader(device, threads=min(12, os.cpu_count() or 1), chunk=4 << 20)
