"""The torch backend on a CPU. Whatever has no faster form here is the reference's."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.cpu import attention, split
from archzoo.kernels.cpu.tiled import Tiled
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.reference.elementwise import dense
from archzoo.kernels.specs import AttentionSpec, Latent, LayerCache, Norm, Packed, QKPrep, Weight

_TINY = torch.finfo(torch.float32).tiny


class CpuBackend(TorchBackend):
    """At one row, a torch call costs more than its arithmetic, so these forms make few."""

    def arrange(self, weight: Packed, dtype: torch.dtype) -> Packed:
        return (Tiled.of(weight) if dtype == torch.float32 else None) or weight

    def without_autograd(self) -> AbstractContextManager[object]:
        """Skips the tracking of views, as `inference_mode` does, but makes ordinary tensors."""
        return getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", nullcontext)()

    def attention(
        self, qkv: Tensor, prep: QKPrep, spec: AttentionSpec, cache: LayerCache, batch: Batch
    ) -> Tensor:
        if attention.covers(qkv, spec, cache):
            return attention.attend(qkv, prep, spec, cache, batch)
        return super().attention(qkv, prep, spec, cache, batch)

    def latent_attention(
        self, q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch
    ) -> Tensor:
        if isinstance(spec.weight, Tiled):
            spec = spec._replace(weight=spec.weight.dense())
        return super().latent_attention(q, kv, spec, cache, batch)

    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        weight, bias, eps, centered, offset = norm
        if not (x.dtype == weight.dtype == torch.float32 and x.shape[1:] == weight.shape):
            return super()._normalize(x, norm)
        weight = weight + offset if offset else weight
        if centered:
            return F.layer_norm(x, weight.shape, weight, bias, eps)
        if x.shape[0] != 1 or eps < _TINY:
            return super()._normalize(x, norm)
        mean_square = torch.linalg.vector_norm(x).item() ** 2 / x.shape[1]
        scale = (mean_square + eps) ** -0.5
        return torch.addcmul(attention.ZERO if bias is None else bias, x, weight, value=scale)

    def _product(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tiled):
            y = weight.product(x)
        elif (product := split.product(x, matrix := dense(weight, x.dtype))) is not None:
            y = product
        else:
            return F.linear(x, matrix, bias)
        return y if bias is None else y.add_(bias)
