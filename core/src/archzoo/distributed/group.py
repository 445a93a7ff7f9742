"""Process groups. Every rank of a group must make the same calls in the same order."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from archzoo.errors import ArchzooError

Wait = Callable[[], None]
"""Finishes a transfer. It keeps the tensor alive, and must be called once."""

FOREVER = timedelta(days=20)
"""A slow rank is waited for. One that has died is noticed by other means."""

_SLICE = timedelta(seconds=0.2)
_UNUSED_TAG = 1 << 20


class Group:
    """A process group of `size` ranks. This base has no peers; it is for planning, or one rank.

    A tensor that is written to must be contiguous.
    """

    captures = True
    """Whether transfers are queued on the device, so that a CUDA graph can replay them."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place. Past two ranks, the order of the sum is not fixed."""
        self._require_alone(tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, all of one shape: [size, ...]."""
        self._require_alone(tensor)
        return tensor.expand(self.size, *tensor.shape).contiguous()

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Overwrite the tensor with that of rank `source`."""
        self._require_alone(tensor)
        return tensor

    def send(self, tensor: Tensor, to: int, tag: int = 0) -> Wait:
        """Start sending. The tensor must not change until the transfer is finished."""
        raise ArchzooError("this group has no peers")

    def receive(self, tensor: Tensor, source: int, tag: int = 0) -> Wait:
        """Start receiving. Transfers between two ranks under one tag arrive in order."""
        raise ArchzooError("this group has no peers")

    def abort(self) -> None:
        """From any thread: end the transfers under way, and refuse more."""

    def close(self) -> None:
        self.abort()

    def _require_alone(self, tensor: Tensor) -> None:
        if self.size > 1 and not tensor.is_meta:
            raise ArchzooError("this group has no peers")


class Connected(Group):
    """A group over one of torch.distributed's backends, which it owns.

    `lost` turns the failure of a transfer into the error to raise.
    """

    def __init__(self, backend: Any, lost: Callable[[str], ArchzooError]) -> None:
        super().__init__(backend.rank(), backend.size())
        self._backend, self._lost = backend, lost
        self._aborted = False

    def all_reduce(self, tensor: Tensor) -> Tensor:
        with self._guarded():
            staged = self._staged(tensor)
            self._join(self._backend.allreduce([staged], self._options(dist.AllreduceOptions())))
        return _unstaged(tensor, staged)

    def all_gather(self, tensor: Tensor) -> Tensor:
        with self._guarded():
            staged = self._staged(tensor.contiguous())
            every = staged.new_empty(self.size, *tensor.shape)
            options = self._options(torch._C._distributed_c10d.AllgatherOptions())
            self._join(self._backend._allgather_base(_bytes(every), _bytes(staged), options))
        return every.to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        with self._guarded():
            staged, options = self._staged(tensor), self._options(dist.BroadcastOptions())
            options.rootRank = source
            self._join(self._backend.broadcast([_bytes(staged)], options))
        return _unstaged(tensor, staged)

    def send(self, tensor: Tensor, to: int, tag: int = 0) -> Wait:
        with self._guarded():
            staged = self._staged(tensor.contiguous())
            return self._waiter(self._backend.send([_bytes(staged)], to, tag), staged, staged)

    def receive(self, tensor: Tensor, source: int, tag: int = 0) -> Wait:
        with self._guarded():
            staged = self._staged(tensor)
            return self._waiter(self._backend.recv([_bytes(staged)], source, tag), tensor, staged)

    def _waiter(self, work: Any, tensor: Tensor, staged: Tensor) -> Wait:
        def wait() -> None:
            with self._guarded():
                self._finish(work)
            _unstaged(tensor, staged)

        return wait

    def _staged(self, tensor: Tensor) -> Tensor:
        return tensor

    def _options(self, options: Any) -> Any:
        return options

    def _join(self, collective: Any) -> None:
        collective.wait()

    def _finish(self, transfer: Any) -> None:
        transfer.wait()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        if self._aborted:
            raise self._lost("the connection was closed")
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise self._lost(str(error).partition("\n")[0]) from None


class Gloo(Connected):
    """Over TCP. A tensor on a GPU goes through the host."""

    captures = False

    def abort(self) -> None:
        """Gloo has no abort, but a receive that times out closes all of a group's sockets."""
        self._aborted, backend = True, self._backend
        for peer in range(self.size):
            if peer != self.rank and backend is not None:
                with suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    backend.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self.abort()
        self._backend = None

    def _staged(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def _options(self, options: Any) -> Any:
        options.timeout = FOREVER
        return options

    def _join(self, collective: Any) -> None:
        """In slices, between which Python can act on Ctrl-C."""
        while not collective.is_completed():
            with suppress(RuntimeError):
                collective.wait(_SLICE)
        collective.wait()

    def _finish(self, transfer: Any) -> None:
        transfer.wait(FOREVER)


class Nccl(Connected):
    """Between GPUs. Transfers are ordered with the current CUDA stream; the host never waits."""

    _ending: threading.Thread | None = None

    def abort(self) -> None:
        """It ends the kernels at once, but returns only when no graph refers to them."""
        if not self._aborted:
            self._aborted = True
            self._ending = threading.Thread(target=self._backend.abort, daemon=True)
            self._ending.start()

    def close(self) -> None:
        self.abort()
        if self._ending is not None:
            self._ending.join(5)


def _bytes(tensor: Tensor) -> Tensor:
    """Backends know few dtypes."""
    return tensor.view(-1).view(torch.uint8)


def _unstaged(tensor: Tensor, staged: Tensor) -> Tensor:
    return tensor if staged is tensor else tensor.copy_(staged)
