"""The reference backend, in plain torch. Every other backend must agree with it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import Batch
from archzoo.kernels.reference import attention, mla, paged, recurrent, routing, sampling
from archzoo.kernels.reference.elementwise import activate, add_to, dense, normalize, through_fp8
from archzoo.kernels.specs import (
    Act,
    Add,
    AttentionSpec,
    Convolution,
    DeltaRule,
    Groups,
    Latent,
    LayerCache,
    LogitEdits,
    Norm,
    QKPrep,
    Routing,
    SamplingBatch,
    TopK,
    Weight,
)

_MAX_ROUTER_ROWS = 4096
"""Up to this size, a result in fp32 is computed in fp32. A head costs too much to upcast."""


def _is_fp32(weight: Weight) -> bool:
    return isinstance(weight, Tensor) and weight.dtype == torch.float32


class TorchBackend(Backend):
    name = "torch"

    def transposes(self, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cpu" and dtype == torch.float32

    def resolve_tokens(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        earlier = sampled[(-1 - tokens).clamp(min=0)].clamp(min=0)
        return torch.where(tokens < 0, earlier, tokens)

    def embed(
        self, ids: Tensor, table: Weight, scale: float, dtype: torch.dtype | None = None
    ) -> Tensor:
        rows = dense(table[ids], dtype or torch.float32).contiguous()
        return rows if scale == 1 else rows * scale

    def in_proj(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        act: Act | None = None,
        fp32: bool = False,
    ) -> Tensor:
        x = x if norm is None else self._normalize(x, norm)
        upcasts = fp32 and x.dtype != torch.float32
        if upcasts and (weight.shape[0] <= _MAX_ROUTER_ROWS or _is_fp32(weight)):
            x, weight = x.float(), dense(weight, x.dtype).float()
            bias = None if bias is None else bias.float()
        x = x if fp32 else through_fp8(x, self.input_group(x.shape[0], weight))
        y = self._product(x, weight, bias)
        y = y if act is None else activate(y, act)
        return y.float() if fp32 else y

    def activate(self, x: Tensor, act: Act) -> Tensor:
        return activate(x, act)

    def out_proj(self, x: Tensor, weight: Weight, bias: Tensor | None, add: Add | None) -> Tensor:
        y = self._product(through_fp8(x, self.input_group(x.shape[0], weight)), weight, bias)
        return y[None] if add is None else add_to(y, add)

    def add_norm(
        self,
        parts: Tensor,
        dtype: torch.dtype,
        branch_norm: Norm | None,
        add: Add,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        y = (parts[0] if len(parts) == 1 else parts.sum(0)).to(dtype)
        h = add_to(y if branch_norm is None else self._normalize(y, branch_norm), add)
        return h, None if norm is None else self._normalize(h, norm)

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * gain

    def attention(
        self, qkv: Tensor, prep: QKPrep, spec: AttentionSpec, cache: LayerCache, batch: Batch
    ) -> Tensor:
        q = attention.prepare_and_store(qkv, prep, spec, cache, batch)
        return attention.attend(q, spec, cache, batch)

    def latent_attention(
        self, q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch
    ) -> Tensor:
        return mla.attend(q, kv, spec, cache, batch, by_row=self.deterministic)

    def store_rows(self, x: Tensor, pool: Tensor, every: int, batch: Batch) -> None:
        paged.store_rows(x, pool, every, batch)

    def top_keys(self, scores: Tensor, lengths: Tensor, rule: TopK, out: Tensor) -> None:
        paged.top_keys(scores, lengths, rule, out)

    def convolve(self, x: Tensor, spec: Convolution, state: Tensor, batch: Batch) -> Tensor:
        return recurrent.convolve(x, spec, state, batch, self.deterministic)

    def delta_rule(
        self,
        qkv: Tensor,
        z: Tensor,
        ba: Tensor,
        spec: DeltaRule,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        return recurrent.delta_rule(qkv, z, ba, spec, state, batch, self.deterministic)

    def route_groups(self, logits: Tensor, spec: Groups) -> Routing:
        return routing.route(logits, spec)

    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        weights, ids = logits.softmax(-1).topk(top_k)
        return Routing(ids.int(), weights / weights.sum(-1, keepdim=True) if normalize else weights)

    def experts(
        self,
        x: Tensor,
        norm: Norm | None,
        gate_up: Weight,
        down: Weight,
        act: Act,
        routing: Routing,
        add: Add | None,
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> Tensor:
        x = x if norm is None else self._normalize(x, norm)
        x = through_fp8(x, self.input_group(x.shape[0], gate_up))
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in routing.ids[routing.ids >= 0].unique().tolist():
            rows, choice = torch.where(routing.ids == expert)
            first, second = (None if bias is None else bias[expert] for bias in biases)
            inner = activate(self._product(x[rows], gate_up[expert], first), act)
            inner = through_fp8(inner, self.input_group(x.shape[0], down))
            out = self._product(inner, down[expert], second)
            y.index_add_(0, rows, out * routing.weights[rows, choice, None])
        return y[None] if add is None else add_to(y.to(x.dtype), add)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        return sampling.edit_logits(logits, edits)

    def sample(self, logits: Tensor, draw: SamplingBatch, truncate: bool, out: Tensor) -> None:
        out.copy_(sampling.sample(logits, draw, truncate))

    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return normalize(x, norm)

    def _product(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        return F.linear(x, dense(weight, x.dtype), bias)
