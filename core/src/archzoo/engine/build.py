"""Putting an engine together from its parts."""

import logging
from typing import Literal

from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.engine import Engine
from archzoo.engine.kv_cache.layout import CPU_PAGE, GPU_PAGE, CachePlan, KVCache, layers_of
from archzoo.engine.kv_cache.page_hashes import PageHasher
from archzoo.engine.kv_cache.page_tables import PageTables
from archzoo.engine.loop import Loop, Overlapped
from archzoo.engine.options import EngineOptions
from archzoo.engine.parallel.pipeline import Pipelined
from archzoo.engine.parallel.stage import StageRunner
from archzoo.engine.runner import cuda_graphs
from archzoo.engine.runner.inputs import InputBuffers
from archzoo.engine.runner.runner import Runner
from archzoo.engine.runner.sampler import Sampler
from archzoo.engine.scheduler import Scheduler
from archzoo.engine.speculative.loop import Speculative
from archzoo.engine.speculative.models import LoadedDraft, proposer_for
from archzoo.engine.speculative.ngram import NgramProposer
from archzoo.kernels.backend import Backend
from archzoo.kernels.specs import cdiv
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.rotary import Rotary

_log = logging.getLogger(__name__)
_MAX_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


def build_engine(
    options: EngineOptions,
    model: CausalLM,
    backend: Backend,
    coordinator: Coordinator,
    draft: LoadedDraft | Literal["ngram"] | None = None,
) -> Engine:
    """The model, and any draft, have their weights. This allocates the KV cache and warms up."""
    device, depth = options.device, options.draft_tokens
    beside = draft.module if isinstance(draft, LoadedDraft) else None
    page_size = GPU_PAGE if device.type == "cuda" else CPU_PAGE
    plan = CachePlan(model, model._dtype, options.max_length, beside, page_size)
    tokens, states = _cache_sizes(plan, options, coordinator)
    tokens, groups = cdiv(tokens, page_size) * page_size, len(plan.windows)
    kv_cache = KVCache(plan, tokens * groups, states, device)
    _log.info("allocated a KV cache of %d tokens, %.2f GB", tokens, kv_cache.nbytes / 1e9)

    tables = PageTables(tokens // page_size * groups, page_size, plan.windows)
    # A page's last slot has the draft's KV only once the token after it is known.
    hasher = PageHasher(page_size, layers_of(model, Rotary), lookahead=0 if beside is None else 1)
    rows = min(options.max_batch_tokens or _MAX_BATCH_TOKENS[device.type], tokens)
    sequences = options.max_sequences
    scheduler = Scheduler(
        tables, hasher, max_batch_tokens=rows, max_sequences=sequences, state_slots=states
    )

    pages = tables.pages_for(min(tables.longest(), options.max_length))
    buffers = InputBuffers(device, max(rows, cuda_graphs.BASE_ROWS), pages, page_size, groups)
    sampler = Sampler(model, backend, sequences, depth + 1 if draft else 0)
    parts = model, backend, kv_cache, buffers, sampler, coordinator
    loop: Loop
    if options.pipeline_parallel > 1:
        loop = Pipelined(scheduler, StageRunner(*parts))
    elif isinstance(draft, LoadedDraft):
        loop = Speculative(proposer_for(scheduler, Runner(*parts), depth, draft))
    elif draft == "ngram":
        loop = Speculative(NgramProposer(scheduler, Runner(*parts), depth))
    else:
        loop = Overlapped(scheduler, Runner(*parts))
    engine = Engine(options, loop.runner, coordinator, loop)
    engine.warm_up()
    return engine


def _cache_sizes(plan: CachePlan, options: EngineOptions, coordinator: Coordinator) -> list[int]:
    """The tokens and state slots that every rank can afford, so that all schedule alike."""
    coordinator.exchange("the end of loading")  # ranks that share a GPU see what is left of it
    sharing = 1 if options.cache_tokens else coordinator.ranks_on_this_gpu
    own = [max(size // sharing, min(size, 2)) for size in plan.sizes(options)]
    every = coordinator.exchange("the size of the KV cache", own)
    return [min(sizes) for sizes in zip(*every, strict=True)]
