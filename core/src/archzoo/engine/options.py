"""The settings of a loaded model."""

from dataclasses import dataclass
from numbers import Real

import torch

from archzoo.device import check_size
from archzoo.errors import BadRequest, Unsupported
from archzoo.kernels.batch import MAX_SEQUENCES

MAX_DRAFT_TOKENS = 16
NO_LIMIT = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`archzoo.load` fills these in, and documents them. None stands for a default."""

    device: torch.device
    dtype: torch.dtype | None = None
    backend: str = "auto"
    deterministic: bool = False
    quantize: str | None = None
    activation_dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    random_weights: bool = False
    max_length: int = NO_LIMIT
    max_batch_tokens: int | None = None
    max_sequences: int = MAX_SEQUENCES
    cache_tokens: int | None = None
    cache_fraction: float = 0.5
    draft_tokens: int = 3
    tensor_parallel: int = 1
    pipeline_parallel: int = 1

    def __post_init__(self) -> None:
        for name in "max_length", "max_batch_tokens", "cache_tokens":
            if (size := getattr(self, name)) is not None:
                check_size(size, name)
        for name, most in ("max_sequences", MAX_SEQUENCES), ("draft_tokens", MAX_DRAFT_TOKENS):
            if type(count := getattr(self, name)) is not int or not 1 <= count <= most:
                raise BadRequest(f"{name} must be 1 to {most}, not {count!r}")
        if self.activation_dtype not in ("auto", "fp8"):
            raise BadRequest(f"activation_dtype must be auto or fp8, not {self.activation_dtype!r}")
        if self.activation_dtype == "fp8" and self.deterministic:
            raise Unsupported("activation_dtype='fp8' does not work with deterministic=True")
        fraction: object = self.cache_fraction
        if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
            raise BadRequest(f"cache_fraction must be above 0 and below 1, not {fraction!r}")

    def shared_by_ranks(self) -> dict[str, object]:
        """What all ranks must have alike. Each has its own GPU, and the smallest cache wins."""
        own = "cache_tokens", "cache_fraction"
        shared = {name: value for name, value in vars(self).items() if name not in own}
        return shared | {"device": self.device.type}
