"""Moving weights to the host's memory and back. Every view of them stays valid."""

from collections.abc import Iterable

import torch
from torch import Tensor

from archzoo.errors import Unsupported


class Offload:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._away: dict[int, tuple[torch.UntypedStorage, Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._away)

    def move_out(self, tensors: Iterable[Tensor]) -> None:
        """Until `move_back`, nothing may read or write these tensors."""
        for storage in (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta):
            if storage.nbytes() and storage.resizable():
                if id(storage) not in self._away:  # or Ctrl-C cut a move short
                    self._away[id(storage)] = storage, self._bytes(storage).to("cpu", copy=True)
                storage.resize_(0)

    def move_back(self) -> None:
        """If memory runs out, the rest stay on the host, and a later call can go on."""
        for key in list(self._away):
            storage, saved = self._away[key]
            try:
                storage.resize_(len(saved))
            except torch.OutOfMemoryError:
                missing = sum(len(saved) for _, saved in self._away.values()) / 1e9
                raise Unsupported(
                    f"{self._device} lacks {missing:.1f} GB to take the released weights back"
                ) from None
            self._bytes(storage).copy_(saved)
            del self._away[key]

    def _bytes(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
