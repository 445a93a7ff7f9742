"""The Triton backend: chooses a kernel for each call, by the number of rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.errors import Unsupported
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import Batch, Shape
from archzoo.kernels.chains import by_link
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.reference.elementwise import dense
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
    LoraUpdate,
    Norm,
    Packed,
    QKPrep,
    Routing,
    SamplingBatch,
    TopK,
    Weight,
)
from archzoo.kernels.triton import elementwise, sampling
from archzoo.kernels.triton.attention import mla, sparse
from archzoo.kernels.triton.attention.cascade import attend_shared
from archzoo.kernels.triton.attention.decode import decode
from archzoo.kernels.triton.attention.paged_rows import store_rows
from archzoo.kernels.triton.attention.prefill import prefill
from archzoo.kernels.triton.attention.qk_prep import prepare_and_store
from archzoo.kernels.triton.attention.split_kv import SplitResults
from archzoo.kernels.triton.attention.top_keys import top_keys
from archzoo.kernels.triton.attention.verify import verify
from archzoo.kernels.triton.gpu import GLUON_SUPPORTED, Gpu
from archzoo.kernels.triton.matmul import gemm, lora
from archzoo.kernels.triton.matmul.dequant import dequantise
from archzoo.kernels.triton.matmul.fp8_inputs import quantise
from archzoo.kernels.triton.matmul.gemv import beats_gemm, gemv
from archzoo.kernels.triton.matmul.gemv_quant import fits, quant_gemv
from archzoo.kernels.triton.moe import experts
from archzoo.kernels.triton.moe.routing import route, route_groups
from archzoo.kernels.triton.precompile import precompile
from archzoo.kernels.triton.recurrent import conv, delta

if GLUON_SUPPORTED:
    from archzoo.kernels.triton.hopper import cascade as hopper_cascade
    from archzoo.kernels.triton.hopper import experts as hopper_experts
    from archzoo.kernels.triton.hopper import gemm as hopper_gemm
    from archzoo.kernels.triton.hopper import prefill as hopper_prefill


class TritonBackend(Backend):
    name = "triton"
    runs_kernels = True

    def __init__(self, device: torch.device, deterministic: bool = False) -> None:
        """With `deterministic` it is batch-invariant: a row is always summed in one order.

        Then no matmul uses cuBLAS, the GEMV or split-K, decodes use the prefill kernel
        of attention, and prefills the decode kernel of the delta rule.
        """
        self.deterministic, self.cascades = deterministic, not deterministic
        self.gpu = replace(Gpu.of(device), batch_invariant=deterministic)
        self._no_decodes = torch.zeros(1, dtype=torch.int32, device=device)

    def fuses(self, rows: int) -> bool:
        return rows == 1 and not self.gpu.batch_invariant

    def captures(self, shape: Shape) -> bool:
        return True

    def precompile(self, steps: Callable[[], None]) -> None:
        precompile(self.gpu, steps)

    def resolve_tokens(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        return elementwise.resolve_tokens(self.gpu, tokens, sampled)

    def embed(
        self, ids: Tensor, table: Weight, scale: float, dtype: torch.dtype | None = None
    ) -> Tensor:
        if isinstance(table, Tensor):
            return elementwise.embed(self.gpu, ids, table, scale)
        if table.order is not None or not self._supports(table):
            return TorchBackend().embed(ids, table, scale, dtype)
        return dequantise(self.gpu, table, dtype or torch.float32, ids, scale)

    def in_proj(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        act: Act | None = None,
        fp32: bool = False,
    ) -> Tensor:
        dtype = torch.float32 if fp32 else x.dtype
        x, weight, norm = self._for_kernels(x, weight, norm)
        if (run_gemv := self._gemv_for(len(x), weight)) is not None:
            return run_gemv(x, bias=bias, norm=norm, act=act, dtype=dtype)
        x = self._normed(x, norm)
        if fp32 and isinstance(weight, Tensor):
            if beats_gemm(len(x), weight) and not self.gpu.batch_invariant:
                return gemv(self.gpu, x, weight, bias=bias, act=act, dtype=dtype)
            if weight.dtype != x.dtype:  # a router's, in fp32
                return gemm.gemm(self.gpu, x, weight, bias, act, dtype)[0]
        group = None if fp32 else self.input_group(len(x), weight)
        return self._matmul(x, group, weight, bias, act, dtype, split=False)[0]

    def activate(self, x: Tensor, act: Act) -> Tensor:
        return elementwise.activate(self.gpu, x, act)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """torch's kernel is as fast, but ends the chain of dependent launches."""
        if not elementwise.multiplies(x, y):
            return x * y
        return elementwise.multiply(self.gpu, x, y.expand_as(x))

    def out_proj(self, x: Tensor, weight: Weight, bias: Tensor | None, add: Add | None) -> Tensor:
        x, weight, _ = self._for_kernels(x, weight, None)
        if (run_gemv := self._gemv_for(len(x), weight)) is not None:
            y = run_gemv(x, bias=bias, add=add)
            return y[None] if add is None else y
        group, split = self.input_group(len(x), weight), not self.gpu.batch_invariant
        parts = self._matmul(x, group, weight, bias, None, x.dtype, split)
        return self._added(parts, x.dtype, add)

    def lora_shrink(
        self, x: Tensor, down: Tensor, norm: Norm | None, foreign: Tensor | None
    ) -> Tensor:
        if norm is not None and self.fuses(len(x)):
            return super().lora_shrink(x, down, norm, foreign)
        return lora.shrink(self.gpu, self._normed(x, norm), down, foreign)

    def lora_proj(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        norm: Norm | None,
        act: Act | None,
        update: LoraUpdate,
        split: bool,
    ) -> Tensor:
        """In a small batch, the GEMM of a plain weight takes the update as more columns of K."""
        gpu, rows = self.gpu, len(x)
        small = rows > 1 and isinstance(weight, Tensor) and gemm.beats_cublas(rows, weight)
        if small and not gpu.batch_invariant:
            x = self._normed(x, norm)
            return gemm.gemm(gpu, x, weight, bias, act, x.dtype, split, update=update)
        return lora.expand(gpu, self.in_proj(x, weight, bias, norm), update, act)[None]

    def add_norm(
        self,
        parts: Tensor,
        dtype: torch.dtype,
        branch_norm: Norm | None,
        add: Add,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        return elementwise.add_norm(self.gpu, parts, dtype, branch_norm, add, norm)

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        return elementwise.rotation(self.gpu, positions, frequencies, gain)

    def attention(
        self, qkv: Tensor, prep: QKPrep, spec: AttentionSpec, cache: LayerCache, batch: Batch
    ) -> Tensor:
        self._check(cache)
        out = qkv.new_empty(len(qkv), spec.heads * spec.v_dim)
        gpu, shape = self.gpu, batch.shape
        store = partial(prepare_and_store, gpu, qkv, prep, spec, cache, batch)
        if spec.chosen is not None:
            by_head = out.unflatten(1, (spec.heads, -1))
            sparse.attend(gpu, store(self._no_decodes), spec, cache, batch, by_head)
            return out
        # In fp32, the decode kernel needs 104 KB of shared memory for heads above 256.
        widest = max(spec.head_dim, spec.v_dim)
        too_wide = widest > 256 and qkv.itemsize > 2 and gpu.shared_bytes < 104 << 10
        if gpu.batch_invariant or too_wide:
            skip = self._no_decodes
            prefill(gpu, store(skip), spec, cache, batch, skip, out, pack_gqa=True)
            return out
        # Decodes first: a prefill in this step may share a page that one of them completes.
        queries = None
        if shape.chained:
            verify(gpu, queries := store(self._no_decodes), spec, cache, batch, out)
        elif shape.cascade and spec.window is None:
            shared = self._cascade(queries := store(batch.device.decoding), spec, cache, batch)
            decode(gpu, qkv, prep, spec, cache, batch, out, shared)
        elif shape.decodes:
            decode(gpu, qkv, prep, spec, cache, batch, out)
        if shape.prefills:
            queries = store(batch.device.decoding) if queries is None else queries
            self._prefill(queries, spec, cache, batch, out)
        return out

    def latent_attention(
        self, q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch
    ) -> Tensor:
        self._check(cache)
        if not self._supports(spec.weight):
            spec = spec._replace(weight=dense(spec.weight, q.dtype))
        return mla.attend(self.gpu, q, kv, spec, cache, batch)

    def store_rows(self, x: Tensor, pool: Tensor, every: int, batch: Batch) -> None:
        store_rows(self.gpu, x, pool, every, batch)

    def top_keys(self, scores: Tensor, lengths: Tensor, rule: TopK, out: Tensor) -> None:
        top_keys(self.gpu, scores, lengths, rule, out)

    def convolve(self, x: Tensor, spec: Convolution, state: Tensor, batch: Batch) -> Tensor:
        return by_link(partial(conv.convolve, self.gpu, x, spec, state), batch)

    def delta_rule(
        self, qkv: Tensor, z: Tensor, ba: Tensor, spec: DeltaRule, state: Tensor, batch: Batch
    ) -> Tensor:
        return by_link(partial(delta.delta_rule, self.gpu, qkv, z, ba, spec, state), batch)

    def route_groups(self, logits: Tensor, spec: Groups) -> Routing:
        return route_groups(self.gpu, logits, spec)

    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        return route(self.gpu, logits, top_k, normalize)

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
        gate_up, down = (w if self._supports(w) else dense(w, x.dtype) for w in (gate_up, down))
        first, second = (self._gemv_for(len(x), weight) for weight in (gate_up, down))
        if first is not None and second is not None:
            inner = first(x, bias=biases[0], norm=norm, act=act, routing=routing)
            y = second(inner, bias=biases[1], add=add, routing=routing)
            return y[None] if add is None else y
        x = self._normed(x, norm)
        arguments = self.gpu, x, gate_up, down, act, routing, biases
        if self.gpu.warp_specialises and hopper_experts.serves(x, gate_up, down):
            parts = hopper_experts.grouped_experts(*arguments)
        else:
            groups = self.input_group(len(x), gate_up), self.input_group(len(x), down)
            parts = experts.grouped_experts(*arguments, groups)
        return self._added(parts, x.dtype, add)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        return sampling.edit_logits(self.gpu, logits.contiguous(), edits)

    def sample(self, logits: Tensor, draw: SamplingBatch, truncate: bool, out: Tensor) -> None:
        sampling.sample(self.gpu, logits.contiguous(), draw, truncate, out)

    def _check(self, cache: LayerCache) -> None:
        if cache.keys.itemsize == 1 and not self.gpu.fp8:
            raise Unsupported("an FP8 KV cache needs a GPU of compute capability 8.9 or later")

    def _supports(self, weight: Weight) -> bool:
        """Whether this GPU's kernels can read the weight. If not, torch dequantises it."""
        return self.gpu.fp8 or isinstance(weight, Tensor) or not weight.codes.is_floating_point()

    def _for_kernels(
        self, x: Tensor, weight: Weight, norm: Norm | None
    ) -> tuple[Tensor, Weight, Norm | None]:
        """The same matmul in a form that kernels take. With act-order, `x` is permuted."""
        if not self._supports(weight):
            return x, dense(weight, x.dtype), norm
        if isinstance(weight, Packed) and weight.order is not None:
            return self._normed(x, norm).index_select(1, weight.order), weight, None
        return x, weight, norm

    def _gemv_for(self, rows: int, weight: Weight) -> Callable[..., Tensor] | None:
        if not self.fuses(rows):
            return None
        if isinstance(weight, Tensor):
            return partial(gemv, self.gpu, weight=weight)
        return partial(quant_gemv, self.gpu, weight=weight) if fits(weight) else None

    def _matmul(
        self,
        x: Tensor,
        group: int | None,
        weight: Weight,
        bias: Tensor | None,
        act: Act | None,
        dtype: torch.dtype,
        split: bool,
    ) -> Tensor:
        """[parts, rows, out], for more than one row. With a `group`, `x` is quantised first."""
        gpu = self.gpu
        x, x_scales = (x, None) if group is None else quantise(gpu, x, group)
        if gpu.warp_specialises and hopper_gemm.serves(x, weight, act):
            return hopper_gemm.gemm(gpu, x, x_scales, weight, bias, act, dtype, split)
        if group or gpu.batch_invariant or gemm.beats_cublas(len(x), weight):
            return gemm.gemm(gpu, x, weight, bias, act, dtype, split, x_scales)
        matrix = weight if isinstance(weight, Tensor) else dequantise(gpu, weight, x.dtype)
        if gpu.warp_specialises and hopper_gemm.serves(x, matrix, act):
            return hopper_gemm.gemm(gpu, x, None, matrix, bias, act, dtype, split, overlap=False)
        if dtype == x.dtype or not x.is_cuda:
            y = F.linear(x, matrix, bias).to(dtype)
        else:
            y = torch.mm(x, matrix.T, out_dtype=dtype)
            y = y if bias is None else y.add_(bias)
        return (y if act is None else self.activate(y, act))[None]

    def _prefill(
        self, queries: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch, out: Tensor
    ) -> None:
        if self.gpu.warp_specialises and hopper_prefill.serves(spec, queries, cache, batch):
            hopper_prefill.prefill(self.gpu, queries, spec, cache, batch, out)
        else:
            prefill(self.gpu, queries, spec, cache, batch, batch.device.decoding, out)

    def _cascade(
        self, queries: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch
    ) -> SplitResults:
        if self.gpu.warp_specialises and hopper_cascade.serves(spec, queries, cache, batch):
            return hopper_cascade.attend_shared(self.gpu, queries, spec, cache, batch)
        return attend_shared(self.gpu, queries, spec, cache, batch)

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        normed = None if norm is None else self.add_norm(x[None], x.dtype, None, Add(), norm)[1]
        return x if normed is None else normed

    def _added(self, parts: Tensor, dtype: torch.dtype, add: Add | None) -> Tensor:
        return parts if add is None else self.add_norm(parts, dtype, None, add, None)[0]
