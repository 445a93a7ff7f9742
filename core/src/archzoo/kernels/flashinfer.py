"""The Triton backend, with FlashInfer's attention for the layers that it supports."""

from typing import NamedTuple

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from archzoo.errors import warn
from archzoo.kernels.batch import Batch, Shape
from archzoo.kernels.specs import AttentionSpec, LayerCache, QKPrep, cdiv
from archzoo.kernels.triton.attention.qk_prep import prepare_and_store
from archzoo.kernels.triton.backend import TritonBackend

WORKSPACE_BYTES = 256 << 20


class _PlanKey(NamedTuple):
    """All that FlashInfer fixes in `plan`. It would ignore a window or soft cap given to `run`."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    soft_cap: float | None
    dtype: torch.dtype
    table: int


def unsupported_feature(spec: AttentionSpec, dtype: torch.dtype) -> str | None:
    """What FlashInfer would ignore or get wrong in this layer, if anything."""
    if dtype not in (torch.float16, torch.bfloat16):
        return str(dtype)
    if spec.head_dim not in (64, 128, 256):
        return f"heads of size {spec.head_dim}"
    if spec.v_dim != spec.head_dim:
        return "values of another size than keys"
    if spec.slopes is not None or spec.distance_bias is not None:
        return "a position bias"
    if spec.sinks is not None:
        return "sinks"
    if spec.chosen is not None:
        return "an indexer"
    return None if spec.block_mask is None else "a block mask"


class _Planner:
    """One FlashInfer wrapper. For decoding its buffers are static, for CUDA graphs."""

    def __init__(self, key: _PlanKey, batch: Batch, workspace: Tensor) -> None:
        self.key = key
        self._sent: torch.cuda.Event | None = None
        buffers = {}
        if not batch.shape.prefills:
            count, pages = batch.shape.sequences, batch.device.pages
            buffers = {
                "qo_indptr_buf": pages.new_empty(count + 1),
                "paged_kv_indptr_buf": pages.new_empty(count + 1),
                "paged_kv_indices_buf": torch.empty_like(pages),
                "paged_kv_last_page_len_buf": pages.new_empty(count),
            }
        self.wrapper = BatchPrefillWithPagedKVCacheWrapper(
            workspace, "HND", use_cuda_graph=bool(buffers), backend="fa2", **buffers
        )

    def plan(self, batch: Batch) -> None:
        host, key, size = batch.host, self.key, batch.page_size
        # A padding sequence gets one row and one key, from whichever page is listed next.
        lengths = np.maximum(host.lengths, 1)
        row_starts = np.append(0, np.maximum(np.diff(host.row_starts), 1).cumsum())
        page_starts = np.append(0, cdiv(lengths, size).cumsum())
        pages = np.zeros(page_starts[-1])
        own = host.pages[host.page_starts[0] : host.page_starts[-1]]
        pages[: len(own)] = own
        arrays = row_starts, page_starts, pages, (lengths - 1) % size + 1
        if self._sent is not None:  # the wrapper has one pinned buffer, which may still be in use
            self._sent.synchronize()
        rows, starts, indices, last = (
            torch.from_numpy(a.astype(np.int32)).pin_memory() for a in arrays
        )
        self.wrapper.plan(
            *(rows, starts, indices.to(batch.device.pages.device, non_blocking=True), last),
            *(key.heads, key.kv_heads, key.head_dim, size),
            causal=True,
            sm_scale=key.scale,
            window_left=-1 if key.window is None else min(key.window, 2**30) - 1,
            logits_soft_cap=key.soft_cap,
            q_data_type=key.dtype,
        )
        self._sent = torch.cuda.current_stream().record_event()


class FlashInferBackend(TritonBackend):
    name = "flashinfer"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.cascades = False
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._keys: set[_PlanKey] = set()
        self._planners: dict[tuple[_PlanKey, int | None], _Planner] = {}
        self._declined: set[str] = set()

    def captures(self, shape: Shape) -> bool:
        return not shape.prefills

    def prepare(self, batch: Batch) -> None:
        for key in self._keys:
            self._planner(key, batch).plan(batch.through(key.table))

    def attention(
        self, qkv: Tensor, prep: QKPrep, spec: AttentionSpec, cache: LayerCache, batch: Batch
    ) -> Tensor:
        if reason := unsupported_feature(spec, cache.keys.dtype):
            if reason not in self._declined:
                self._declined.add(reason)
                warn(f"FlashInfer does not support {reason}; those layers use Triton attention")
            return super().attention(qkv, prep, spec, cache, batch)
        sizes = spec.heads, spec.kv_heads, spec.head_dim
        key = _PlanKey(*sizes, spec.scale, spec.window, spec.soft_cap, qkv.dtype, cache.table)
        if key not in self._keys:
            self._keys.add(key)
            self._planner(key, batch).plan(batch)
        q = prepare_and_store(self.gpu, qkv, prep, spec, cache, batch, self._no_decodes)
        paged = tuple(x.unflatten(1, (-1, batch.page_size)).transpose(0, 1) for x in cache[:2])
        out: Tensor = self._planner(key, batch).wrapper.run(q, paged, enable_pdl=False)
        return out.view(len(qkv), -1)

    def _planner(self, key: _PlanKey, batch: Batch) -> _Planner:
        sized = key, None if batch.shape.prefills else batch.shape.sequences
        if sized not in self._planners:
            self._planners[sized] = _Planner(key, batch, self._workspace)
        return self._planners[sized]
