"""A model's own process groups. They are unknown to torch.distributed, and go with the model."""

import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from archzoo.distributed.group import FOREVER, Gloo, Group, Nccl
from archzoo.distributed.watchdog import LOOPBACK
from archzoo.errors import ArchzooError

Lost = Callable[[str], ArchzooError]
_CONNECT_TIMEOUT = timedelta(seconds=25)
"""The rendezvous is over, so the ranks connect at once or not at all."""


class GroupAddress(NamedTuple):
    store: dist.Store
    name: str
    rank: int
    size: int

    def arguments(self) -> tuple[dist.Store, int, int]:
        return dist.PrefixStore(self.name, self.store), self.rank, self.size


def gpu_of(device: torch.device) -> str | None:
    """What NCCL tells GPUs apart by: it refuses two ranks on one."""
    if device.type != "cuda":
        return None
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return f"{host} {torch.cuda.get_device_properties(device).uuid}"


def gloo(address: GroupAddress, one_machine: bool, lost: Lost) -> Group:
    kind: Any = dist.ProcessGroupGloo
    setting = _CONNECT_TIMEOUT
    try:
        if one_machine:
            setting = options = kind._Options()
            options._devices, options._timeout = [kind.create_device(LOOPBACK)], _CONNECT_TIMEOUT
        return Gloo(kind(*address.arguments(), setting), lost)
    except RuntimeError as error:
        raise lost(str(error).partition("\n")[0]) from None


def nccl(address: GroupAddress, lost: Lost) -> Group:
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = FOREVER  # by default, NCCL's watchdog ends the process after 10 minutes
    return Nccl(kind(*address.arguments(), options), lost)


def warm_up(group: Group, gpu: torch.device, chain: bool, check: Callable[[], None]) -> None:
    """NCCL connects on first use, and would wait for ever there for a rank that has died.

    With `chain`, each rank also connects to the next.
    """

    def connect() -> None:
        try:
            with torch.cuda.device(gpu):
                value = group.all_reduce(torch.zeros(1, device=gpu))
                group.all_gather(group.broadcast(value, 0))
                if chain and group.rank > 0:
                    group.receive(value, group.rank - 1)()
                if chain and group.rank + 1 < group.size:
                    group.send(value, group.rank + 1)()
                torch.cuda.current_stream().synchronize()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    done: Future[None] = Future()
    threading.Thread(target=connect, daemon=True).start()
    while not wait([done], 0.2).done:
        check()
    done.result()
