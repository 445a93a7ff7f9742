"""The base class of the formats."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from archzoo.errors import BadCheckpoint, some
from archzoo.quant.matrix import Quantised
from archzoo.quant.quantiser import Quantiser
from archzoo.quant.stored import LazyTensor, Unclaimed

_REFUSED = {
    **dict.fromkeys(
        ("rotation", "rotation_config", "spinquant_config", "hadamard_config", "transform_config"),
        "the weights are rotated, and the activations would have to be as well",
    ),
    "moe_sparsity_config": "the layers keep different experts",
    "adapter": "an adapter is part of the weights; remove this key, and pass it as adapter=",
}
"""Keys that change what the tensors mean, whichever the method."""


class Format(BaseModel):
    """A `quantization_config`: its fields admit only what `claim` can read.

    The tensors show which modules are quantised, so no list of ignored modules is consulted.
    """

    model_config = ConfigDict(extra="ignore", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_transforms(cls, raw: Any) -> Any:
        for key, reason in _REFUSED.items():
            if isinstance(raw, Mapping) and raw.get(key):
                raise ValueError(f"{key}: {reason}")
        return raw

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
            raise BadCheckpoint(f"the checkpoint holds {some(twice)} both quantised and not")
        return unclaimed.left | found
