"""The ranks that share one model, and how they stay in lockstep.

`exchange` is a barrier that also gathers a value from each rank. There is one at the start and the
end of every call, and wherever one rank may know what the others do not. An error that a rank
brings to a barrier is raised by all, and the model stays usable. One in the middle of a step would
leave transfers unanswered, so it ends the model on every rank.
"""

import json
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from archzoo.distributed.connect import GroupAddress, gloo, gpu_of, nccl, warm_up
from archzoo.distributed.group import Group
from archzoo.distributed.watchdog import Watchdog
from archzoo.distributed.world import World
from archzoo.errors import ArchzooError, BadCheckpoint, BadRequest, EngineDead, Unsupported

T = TypeVar("T")
_ERRORS = {kind.__name__: kind for kind in (BadRequest, BadCheckpoint, Unsupported)}
_SAMPLE = 256
"""How many of a tensor's values its fingerprint covers."""
_FIRST_ROUND = 256
"""The bytes that a barrier gathers from each rank at first. Only a longer message needs more."""
_GRACE = 2.0
"""Seconds to wait for the others to close too, and for news of why a transfer failed."""


class Coordinator:
    """This base serves a single process, which has nothing to coordinate."""

    rank, size = 0, 1
    members = range(1)
    """Each rank's number in the world."""
    ranks_on_this_gpu = 1
    hosts = Group()
    """All the ranks, for messages between their hosts."""
    tensor = pipeline = Group()
    """The ranks of this stage, and the one rank in each stage that has this one's slices."""

    def call(self, name: str) -> AbstractContextManager[None]:
        """A call that every rank makes. If it fails on one, it fails on all."""
        return nullcontext()

    def exclusive(self) -> AbstractContextManager[None]:
        """Refuse a second thread: threads would run in another order on each rank."""
        return nullcontext()

    def defer(self, action: Callable[[], object]) -> Callable[[], object]:
        """A function that any rank may call, to make all run `action` at the next barrier."""
        return action

    def lockstep(self, *harmless: type[Exception]) -> AbstractContextManager[None]:
        """Work with transfers in it. Errors that are not `harmless` end the model."""
        return nullcontext()

    def exchange(self, purpose: str, value: Any = None) -> list[Any]:
        """A barrier that gathers every rank's JSON value. All must state the same purpose."""
        return [value]

    def agree(self, call: str, **values: object) -> None:
        """Refuse a call unless all ranks have the same of these values."""
        if self.size == 1:
            return
        own = {name: fingerprint(value) for name, value in values.items()}
        every = self.exchange(f"the arguments of {call}", own)
        if unlike := [name for name in own if any(other.get(name) != own[name] for other in every)]:
            message = f"every rank must call {call} with the same {' and '.join(unlike)}"
            raise _raised_by_all(BadRequest(message))

    def share(self, purpose: str, value: T) -> T:
        """The first rank's value."""
        first: T = self.exchange(purpose, None if self.rank else value)[0]
        return first

    def from_last_stage(self, *tensors: Tensor) -> None:
        """Overwrite results with those of the stage that has the head."""
        with self.lockstep():
            for tensor in tensors:
                if tensor.numel():
                    self.pipeline.broadcast(tensor, self.pipeline.size - 1)

    def from_holder(self, tensor: Tensor | None, device: torch.device) -> Tensor:
        """A weight, for the stages that lack it too. One that has it keeps its own."""
        own = None if tensor is None else (tensor.shape, str(tensor.dtype).removeprefix("torch."))
        forms = self.exchange("sharing a weight", own)[:: self.tensor.size]
        holder, (shape, dtype) = next((i, form) for i, form in enumerate(forms) if form)
        if tensor is not None and all(forms):
            return tensor
        if tensor is not None and self.pipeline.rank == holder:
            self.pipeline.broadcast(tensor.contiguous(), holder)
            return tensor
        copy = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        self.pipeline.broadcast(copy, holder)
        return copy if tensor is None else tensor

    def check(self) -> None:
        """Raise if a rank has been lost."""

    def abandon(self, error: BaseException) -> None:
        """Close after an error, which ends any wait of the ranks that do not know of it yet."""

    def close(self) -> None:
        """Closing twice is harmless."""


class GlooCoordinator(Coordinator):
    """Making one waits for the other ranks of its replica."""

    def __init__(self, world: World, size: int) -> None:
        self.members = world.replica(size)
        self.rank, self.size = self.members.index(world.rank), size
        self._world, self._store = world, world.fresh_store(self.members)
        self._groups: list[Group] = []
        self._calling = threading.RLock()
        self._deferred: dict[int, Callable[[], object]] = {}
        self._due: list[int] = []
        self._count, self._closed = 0, False
        try:
            self._watchdog = Watchdog(world, self.members, self._store, self._abort)
        except (OSError, RuntimeError) as error:
            raise ArchzooError(f"cannot reach the other ranks: {error}") from None
        with self.lockstep():
            self.hosts = self._group("hosts", range(size), None)

    def connect(self, device: torch.device, stages: int) -> None:
        """Make `tensor` and `pipeline`. Neighbours form a stage, as they talk the most."""
        gpus = self.exchange("connect", gpu_of(device))
        apart = None not in gpus and len(set(gpus)) == self.size
        gpu = device if apart and dist.is_nccl_available() else None
        self.ranks_on_this_gpu = 1 if gpus[self.rank] is None else gpus.count(gpus[self.rank])
        width = self.size // stages
        stage, place = divmod(self.rank, width)
        with self.lockstep():
            own = range(stage * width, (stage + 1) * width)
            self.tensor = self._group(f"stage {stage}", own, gpu)
            self.pipeline = self._group(f"slices {place}", range(place, self.size, width), gpu)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        if not self._calling.acquire(blocking=False):
            raise BadRequest(
                "a model on several ranks takes one call at a time, and another thread's is "
                "under way; put the prompts in one call"
            )
        try:
            yield
        finally:
            self._calling.release()

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        with self.exclusive(), self.lockstep(Exception):
            self.exchange(name)
            try:
                yield
            except Exception as error:
                if not hasattr(error, "_raised_by_all"):
                    self._all_gather_json([name, None, pack(error)])
                    _raised_by_all(error)
                raise
            self.exchange(f"the end of {name}")

    @contextmanager
    def lockstep(self, *harmless: type[Exception]) -> Iterator[None]:
        try:
            yield
        except harmless:
            raise
        except BaseException as error:
            self._fail(error)
            raise

    def exchange(self, purpose: str, value: Any = None) -> list[Any]:
        purposes, values, errors = zip(*self._all_gather_json([purpose, value, None]), strict=True)
        for rank, error in enumerate(errors):
            if error is not None:
                raise _raised_by_all(unpack(self.members[rank], error))
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                message = (
                    "every rank must make the same calls with the same arguments, but rank "
                    f"{self.members[0]} came to {purposes[0]} and rank {self.members[rank]} "
                    f"to {other}"
                )
                raise _raised_by_all(BadRequest(message))
        return list(values)

    def defer(self, action: Callable[[], object]) -> Callable[[], object]:
        number = self._count = self._count + 1
        self._deferred[number] = action
        return lambda: self._due.append(number)

    def check(self) -> None:
        if self._watchdog.cause is not None:
            raise self._lost("")

    def abandon(self, error: BaseException) -> None:
        if not hasattr(error, "_raised_by_all"):
            self._fail(error)
        self.close()

    def close(self) -> None:
        """A rank that left at once could cut off what the others have yet to receive from it."""
        if self._closed:
            return
        self._closed, cause = True, f"rank {self._world.rank} has closed the model or exited"
        self._deferred.clear()
        self._watchdog.abort_after(_GRACE, cause)
        with suppress(ArchzooError):
            self.exchange("close")
        self._watchdog.abort(cause)
        self._watchdog.join()
        for group in self._groups:
            group.close()

    def _all_gather_json(self, message: list[Any]) -> list[list[Any]]:
        self.check()
        due = self._due[:]
        data = json.dumps([*message, due]).encode()
        with self.lockstep():
            rows = self._gather(len(data).to_bytes(8, "little") + data, _FIRST_ROUND)
            longest = max(int.from_bytes(row[:8], "little") for row in rows)
            whole = longest <= _FIRST_ROUND - 8
            rows = [row[8:] for row in rows] if whole else self._gather(data, longest)
        messages = [json.loads(row) for row in rows]
        del self._due[: len(due)]
        for number in sorted({number for message in messages for number in message.pop()}):
            self._deferred.pop(number, lambda: None)()
        return messages

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        return [row.tobytes() for row in self.hosts.all_gather(own).numpy()]

    def _group(self, name: str, ranks: range, gpu: torch.device | None) -> Group:
        if len(ranks) == 1:
            return Group()
        address = GroupAddress(self._store, name, ranks.index(self.rank), len(ranks))
        if gpu is None:
            group = gloo(address, self._world.master is None, self._lost)
            self._groups.append(group)
        else:
            self._groups.append(group := nccl(address, self._lost))
            warm_up(group, gpu, name.startswith("slices"), self.check)
        self.check()
        return group

    def _abort(self) -> None:
        for group in self._groups:
            group.abort()

    def _fail(self, error: BaseException) -> None:
        self._watchdog.abort(str(unpack(self._world.rank, pack(error))))
        _raised_by_all(error)

    def _lost(self, detail: str) -> ArchzooError:
        if not self._watchdog.broken.wait(_GRACE):
            self._watchdog.abort(f"rank {self._world.rank} lost its connection ({detail})")
        message = f"{self._watchdog.cause}; the other ranks cannot go on with this model"
        return _raised_by_all(EngineDead(message))


def pack(error: BaseException) -> list[str]:
    """An error as JSON for the other ranks: the name of its public class, and its message."""
    kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "")
    named = "" if isinstance(error, ArchzooError) else type(error).__name__
    return [kind, ": ".join(filter(None, [named, str(error)[:2000]]))]


def unpack(rank: int, packed: list[str]) -> ArchzooError:
    """Of the same class, so that all ranks take the same `except` branch."""
    kind, message = packed
    return _ERRORS.get(kind, ArchzooError)(f"rank {rank} failed: {message}")


def _raised_by_all(error: T) -> T:
    vars(error)["_raised_by_all"] = True
    return error


def fingerprint(value: object) -> int:
    """Of a tensor, only its shape and an even sample of its values count."""
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: item[0])
    if isinstance(value, list | tuple):
        value = [fingerprint(item) for item in value]
    elif isinstance(value, Tensor):
        count = value.numel()
        places = torch.arange(0, count, count // _SAMPLE | 1, device=value.device)
        value = list(value.shape), value.detach().take(places).tolist()
    return zlib.crc32(value if isinstance(value, bytes) else repr(value).encode())
