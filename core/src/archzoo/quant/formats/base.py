"""The base class of the formats."""

from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict

from archzoo.errors import ArchzooError, some
from archzoo.quant.matrix import Quantised
from archzoo.quant.quantiser import Quantiser
from archzoo.quant.stored import LazyTensor, Unclaimed


class Format(BaseModel):
    """A `quantization_config`: its fields admit only what `claim` can read.

    The tensors show which modules are quantised, so no list of ignored modules is consulted.
    """

    model_config = ConfigDict(extra="ignore", frozen=True)

    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Quantised | None:
        """If this tensor holds a weight's codes, take its companions and return the weight."""
        raise NotImplementedError

    def imitation(self) -> Quantiser | None:
        """What gives random weights the form of such a checkpoint, if the config says enough."""
        return None

    def gather(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """The tensors, with each quantised weight's as one, named as it would be unquantised."""
        unclaimed, found = Unclaimed(tensors), dict[str, LazyTensor]()
        for name, tensor in tensors.items():
            if name in unclaimed.left and (weight := self.claim(tensor, unclaimed)) is not None:
                del unclaimed.left[name]
                found[weight.name] = weight
        if twice := sorted(found.keys() & unclaimed.left.keys()):
            raise ArchzooError(f"the checkpoint holds {some(twice)} both quantised and not")
        return unclaimed.left | found
