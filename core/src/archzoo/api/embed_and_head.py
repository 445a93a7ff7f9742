"""A model's embedding and LM head, which other models may share."""

from collections.abc import Callable
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from archzoo.engine.engine import Engine
from archzoo.engine.guards import to_the_end
from archzoo.errors import BadRequest, Unsupported
from archzoo.kernels.specs import Packed
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.module import set_weight
from archzoo.layers.parallel.partition import gather_shards, take_shard, whole_shape
from archzoo.lora.adapter import AdaptedModel


class EmbedAndHead:
    """Whoever writes to these two tensors, every model that uses them drops what it has cached.

    Models find each other through the tensors' storage. Once the caller has held the tensors, each
    call compares their checksums too: a write through `.data` or NumPy leaves no other trace.
    On several ranks nothing is shared.
    """

    def __init__(self, engine: Engine, model: AdaptedModel) -> None:
        self._engine, self._model = engine, model
        self._shareable = engine.coordinator.size == 1
        self._checksums: list[Tensor] | None = None
        """None until the caller has held the tensors."""
        self._register()

    def get(self) -> tuple[Tensor | None, Tensor | None]:
        """Each is None where another PP stage holds it. An adapter's own table is copied."""
        running, base = self._model.running, self._model.base

        def table(name: str, weight: Tensor) -> Tensor | None:
            if weight.is_meta:
                return None
            own = gather_shards(getattr(running, name), tensor := weight.detach())
            shared = self._shareable and weight is getattr(base, name).weight
            return own if shared or own is not tensor else own.clone()

        def read() -> tuple[Tensor | None, Tensor | None]:
            embed, head = _tables(running)
            if self._checksums is None:
                self._checksums = self._current_checksums()
            first = table("embed", embed)
            return first, first if running.head.tied else table("head", head)

        return self._engine.locked(read)

    def set(self, embed: Tensor, head: Tensor) -> None:
        base, old = self._model.base, _tables(self._model.base)
        self._check("embed", embed)
        self._check("head", head)
        tied = embed.is_set_to(head)
        self._engine.coordinator.agree("set_embed_and_head", embed=embed, head=(head, tied))
        running = self._model.running
        here = [module not in running._foreign for module in (running.embed, running.head)]
        first = self._own("embed", embed) if any(here[: 1 + tied]) else old[0].to("meta")
        last = self._own("head", head) if here[1] and not tied else old[1].to("meta")

        def replace() -> None:
            set_weight(base.embed, "weight", first)
            set_weight(base.head, "weight", base.embed.weight if tied else last)
            base.head.tied = tied
            self._model.activate(self._model.adapter)
            self._register()
            self._checksums = []
            self._refresh()

        def checked() -> None:
            if tied != base.head.tied and self._model.adapter.depends_on(self._model.tables):
                raise Unsupported(
                    "the adapter changes the embedding or the head, so they cannot be tied or "
                    "untied beneath it; call set_adapter(None) first"
                )
            self._engine.modify(partial(to_the_end, replace), drop_graphs=True)

        self._engine.locked(checked)

    def write(self, change: Callable[[], None]) -> None:
        """Run a change to the tensors while no model that uses them is in a step."""
        own = [_users(table) for table in self._plain]
        users = {
            user
            for group in own
            for user in list(group)
            if any(_users(table) is group for table in user._plain) and not user._engine._closed
        }
        for user in sorted({self, *users}, key=id):  # one order of locks for every thread
            change = partial(user._engine.modify, partial(user._refresh_after, change))
        change()

    def shared_storages(self) -> list[int]:
        """Their ids, once the caller has held the tensors."""
        held = self._plain if self._checksums is not None else ()
        return [id(table.untyped_storage()) for table in held]

    def follow(self) -> None:
        """Catch up with any write in place that came from outside archzoo."""

        def compare() -> None:
            if not all(map(torch.equal, self._checksums or (), self._current_checksums())):
                self._engine.modify(self._refresh)

        if self._checksums:
            self._engine.locked(compare, needs_weights=False)

    def _check(self, name: str, new: Tensor) -> None:
        base = self._model.base
        shape = list(whole_shape(getattr(base, name), "weight"))
        wanted = f"{shape} of {base._dtype} on {base._device}"
        if not isinstance(new, Tensor) or describe_tensor(new) != wanted:
            found = describe_tensor(new) if isinstance(new, Tensor) else type(new).__name__
            raise BadRequest(f"{name} must be {wanted}, not {found}")
        if self._engine.runner.backend.runs_kernels and not new.is_contiguous():
            raise BadRequest(f"{name} must be contiguous")

    def _own(self, name: str, new: Tensor) -> Tensor:
        own = take_shard(getattr(self._model.base, name), tensor := new.detach())
        return own if self._shareable or own is not tensor else own.clone()

    def _register(self) -> None:
        tables = (getattr(module, name) for module, name in self._model.tables)
        self._plain = [table for table in tables if self._shareable and isinstance(table, Tensor)]
        for table in self._plain:
            _users(table).add(self)

    def _current_checksums(self) -> list[Tensor]:
        return [_checksum(table) for table in dict.fromkeys(self._plain)]

    def _refresh_after(self, change: Callable[[], None]) -> None:
        try:
            change()
        finally:
            to_the_end(self._refresh)

    def _refresh(self) -> None:
        checksums = None if self._checksums is None else self._current_checksums()
        with self._engine.coordinator.lockstep():
            self._model.adapter.refresh(self._model.tables)
        self._checksums = checksums


def describe_tensor(tensor: Tensor) -> str:
    layout = "" if tensor.layout == torch.strided else f", {tensor.layout}"
    return f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}{layout}"


def _checksum(table: Tensor) -> Tensor:
    """Sums of columns' bits show the smallest change; those of rows' values, a move or a sign."""
    values, bits = table.detach(), torch.int16 if table.itemsize == 2 else torch.int32
    return torch.cat([values.view(bits).sum(0, dtype=bits), values.sum(1).view(bits)])


def _users(table: Tensor) -> WeakSet[EmbedAndHead]:
    """Every view of a tensor has the same storage object, which lives as long as the memory."""
    users: WeakSet[EmbedAndHead] = vars(table.untyped_storage()).setdefault("_users", WeakSet())
    return users


def _tables(model: CausalLM) -> tuple[Tensor, Tensor]:
    if model._headless:
        raise Unsupported("this checkpoint was saved without a head; use get_weight")
    embed, head = model.embed.weight, model.head.weight
    if isinstance(embed, Packed) or isinstance(head, Packed):
        raise Unsupported("the embedding or the head is quantised, so it cannot be shared")
    return embed, head
