"""FlashInfer's attention between our Triton kernels, for the layers that it can honour."""

from typing import NamedTuple

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from archzoo.errors import warn
from archzoo.kernels.batch import Batch, Shape
from archzoo.kernels.specs import AttentionSpec, LayerCache, QKPrep
from archzoo.kernels.triton.attention.qk_prep import prepare_and_store
from archzoo.kernels.triton.backend import TritonBackend

WORKSPACE_BYTES = 256 << 20


class _Rule(NamedTuple):
    """All that FlashInfer fixes when it plans. Given later, a window or a cap would be dropped."""

    queries: int
    keys: int
    size: int
    scale: float
    window: int | None
    soft_cap: float | None
    dtype: torch.dtype
    table: int


def declines(heads: AttentionSpec, dtype: torch.dtype) -> str | None:
    """What FlashInfer would drop or get wrong in this layer, if anything."""
    if dtype not in (torch.float16, torch.bfloat16):
        return str(dtype)
    if heads.head_dim not in (64, 128, 256):
        return f"heads of size {heads.head_dim}"
    if heads.slopes is not None:
        return "a position bias"
    if heads.sinks is not None:
        return "sinks"
    return None if heads.block_mask is None else "a block mask"


class _Planner:
    """One wrapper. For decoding its buffers stay in place, so that a graph can replay it."""

    def __init__(self, rule: _Rule, batch: Batch, workspace: Tensor) -> None:
        self.rule = rule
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
        host, rule, size = batch.host, self.rule, batch.page_size
        # A padding sequence gets one row and one key, from whichever page is listed next.
        lengths = np.maximum(host.lengths, 1)
        row_starts = np.append(0, np.maximum(np.diff(host.row_starts), 1).cumsum())
        page_starts = np.append(0, (-(-lengths // size)).cumsum())
        pages = np.zeros(page_starts[-1])
        own = host.pages[host.page_starts[0] : host.page_starts[-1]]
        pages[: len(own)] = own
        arrays = row_starts, page_starts, pages, (lengths - 1) % size + 1
        if self._sent is not None:  # the wrapper has one pinned buffer, which may still be in use
            self._sent.synchronize()
        rows, starts, held, last = (
            torch.from_numpy(a.astype(np.int32)).pin_memory() for a in arrays
        )
        self.wrapper.plan(
            *(rows, starts, held.to(batch.device.pages.device, non_blocking=True), last),
            *(rule.queries, rule.keys, rule.size, size),
            causal=True,
            sm_scale=rule.scale,
            window_left=-1 if rule.window is None else min(rule.window, 2**30) - 1,
            logits_soft_cap=rule.soft_cap,
            q_data_type=rule.dtype,
        )
        self._sent = torch.cuda.current_stream().record_event()


class FlashInferBackend(TritonBackend):
    name = "flashinfer"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._rules: set[_Rule] = set()
        self._planners: dict[tuple[_Rule, int | None], _Planner] = {}
        self._declined: set[str] = set()

    def captures(self, shape: Shape) -> bool:
        return not shape.prefills

    def prepare(self, batch: Batch) -> None:
        for rule in self._rules:
            self._planner(rule, batch).plan(batch.through(rule.table))

    def attention(
        self, qkv: Tensor, prep: QKPrep, heads: AttentionSpec, cache: LayerCache, batch: Batch
    ) -> Tensor:
        if reason := declines(heads, cache.keys.dtype):
            if reason not in self._declined:
                self._declined.add(reason)
                warn(f"FlashInfer cannot honour {reason}; those layers attend through Triton")
            return super().attention(qkv, prep, heads, cache, batch)
        sizes = heads.heads, heads.kv_heads, heads.head_dim
        rule = _Rule(*sizes, heads.scale, heads.window, heads.soft_cap, qkv.dtype, cache.table)
        if rule not in self._rules:
            self._rules.add(rule)
            self._planner(rule, batch).plan(batch)
        q = prepare_and_store(self.gpu, qkv, prep, heads, cache, batch, self._skip_nothing)
        paged = tuple(x.unflatten(1, (-1, batch.page_size)).transpose(0, 1) for x in cache[:2])
        out: Tensor = self._planner(rule, batch).wrapper.run(q, paged, enable_pdl=False)
        return out.view(len(qkv), -1)

    def _planner(self, rule: _Rule, batch: Batch) -> _Planner:
        key = rule, None if batch.shape.prefills else batch.shape.sequences
        if key not in self._planners:
            self._planners[key] = _Planner(rule, batch, self._workspace)
        return self._planners[key]
