"""The Triton back end: which kernel serves which call, by the number of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import Batch, Shape
from archzoo.kernels.specs import Act, Add, Draw, Heads, LayerCache, Norm, QKPrep, Routing, Weight
from archzoo.kernels.triton import experts, gemm, rowwise, sampling
from archzoo.kernels.triton.card import Card
from archzoo.kernels.triton.decode import decode
from archzoo.kernels.triton.gemv import gemv
from archzoo.kernels.triton.prefill import prefill
from archzoo.kernels.triton.qk import prepare_and_store


class TritonBackend(Backend):
    name = "triton"
    runs_kernels = True

    def __init__(self, device: torch.device) -> None:
        self.card = Card.of(device)

    def captures(self, shape: Shape) -> bool:
        return True

    def feed(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        return rowwise.feed(self.card, tokens, sampled)

    def embed(
        self, ids: Tensor, table: Weight, scale: float, dtype: torch.dtype | None = None
    ) -> Tensor:
        return rowwise.embed(self.card, ids, table, scale)

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        act: Act | None = None,
        fp32: bool = False,
    ) -> Tensor:
        dtype = torch.float32 if fp32 else x.dtype
        if len(x) == 1:
            return gemv(self.card, x, weight, bias=bias, norm=norm, act=act, dtype=dtype)
        x = self._normed(x, norm)
        if gemm.beats_library(len(x), weight):
            return gemm.gemm(self.card, x, weight, bias, act, dtype)[0]
        if dtype == x.dtype or not x.is_cuda:
            y = F.linear(x, weight, bias).to(dtype)
        else:
            y = torch.mm(x, weight.T, out_dtype=dtype)
            y = y if bias is None else y.add_(bias)
        return y if act is None else rowwise.activate(self.card, y, act)

    def project(self, x: Tensor, weight: Weight, bias: Tensor | None, add: Add | None) -> Tensor:
        if len(x) == 1:
            y = gemv(self.card, x, weight, bias=bias, add=add)
            return y[None] if add is None else y
        if gemm.beats_library(len(x), weight):
            return self._added(gemm.gemm(self.card, x, weight, bias, split=True), x.dtype, add)
        return self._added(F.linear(x, weight, bias)[None], x.dtype, add)

    def combine(
        self,
        parts: Tensor,
        dtype: torch.dtype,
        branch_norm: Norm | None,
        add: Add,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        return rowwise.combine(self.card, parts, dtype, branch_norm, add, norm)

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        return rowwise.rotation(self.card, positions, frequencies, gain)

    def attention(
        self, qkv: Tensor, prep: QKPrep, heads: Heads, cache: LayerCache, batch: Batch
    ) -> Tensor:
        out = qkv.new_empty(len(qkv), heads.queries * heads.size)
        # Decodes first: a prefill in this step may share a page that one of them completes.
        if batch.shape.decodes:
            decode(self.card, qkv, prep, heads, cache, batch, out)
        if batch.shape.prefills:
            skip = batch.device.decoding
            queries = prepare_and_store(self.card, qkv, prep, heads, cache, batch, skip)
            prefill(self.card, queries, heads, cache, batch, out)
        return out

    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        return experts.route(self.card, logits, top_k, normalize)

    def experts(
        self,
        x: Tensor,
        norm: Norm | None,
        gate_up: Weight,
        down: Weight,
        act: Act,
        routing: Routing,
        add: Add | None,
    ) -> Tensor:
        if len(x) == 1:
            inner = gemv(self.card, x, gate_up, norm=norm, act=act, routing=routing)
            y = gemv(self.card, inner, down, add=add, routing=routing)
            return y[None] if add is None else y
        x = self._normed(x, norm)
        parts = experts.grouped_experts(self.card, x, gate_up, down, act, routing)
        return self._added(parts, x.dtype, add)

    def sample(self, logits: Tensor, draw: Draw, truncate: bool, out: Tensor) -> None:
        sampling.sample(self.card, logits.contiguous(), draw, truncate, out)

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        normed = None if norm is None else self.combine(x[None], x.dtype, None, Add(), norm)[1]
        return x if normed is None else normed

    def _added(self, parts: Tensor, dtype: torch.dtype, add: Add | None) -> Tensor:
        return parts if add is None else self.combine(parts, dtype, None, add, None)[0]
