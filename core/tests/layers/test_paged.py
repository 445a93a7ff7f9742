"""A plugin's own tensors in the paged cache, through the engine; and what the layers refuse."""

import json

import pytest
import torch
from safetensors.torch import save_file

import archzoo
from archzoo import Architecture, ArchzooError, CausalLM, Config, Module, WeightMap, testing
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.layers import (
    Attention,
    Embedding,
    Head,
    Heads,
    Indexer,
    LatentAttention,
    PagedOp,
    Sharding,
    TokenCache,
)

VOCAB, HIDDEN, WINDOW, STRIDES = 31, 6, 5, (3, 20)
TOKENS = torch.randint(VOCAB, (70,), generator=torch.Generator().manual_seed(0)).tolist()


class Sums(PagedOp):
    """Of the rows in a window, and of every so many of all rows."""

    def reference(self, recent, *rest):
        *strided, positions = rest
        behind = positions[:, None] - (positions[-1] + 1 - len(recent) + torch.arange(len(recent)))
        total = ((behind >= 0) & (behind < WINDOW)).float() @ recent
        for every, rows in zip(STRIDES, strided, strict=True):
            total += (
                (torch.arange(len(rows)) + 1) * every <= positions[:, None] + 1
            ).float() @ rows
        return total.tanh()


class Block(Module):
    def __init__(self):
        super().__init__()
        self.recent, self.sums = TokenCache(HIDDEN, window=WINDOW), Sums()
        self.strided = torch.nn.ModuleList(TokenCache(HIDDEN, every=n) for n in STRIDES)

    def forward(self, h):
        return h + self.sums(self.recent(h), *(cache(h) for cache in self.strided))


class SumsModel(CausalLM):
    def __init__(self, c=None, blocks=None):
        ends = {"embed": Embedding(VOCAB, HIDDEN), "head": Head(HIDDEN, VOCAB, tied=True)}
        super().__init__(blocks=blocks or [Block() for _ in range(3)], norm=None, **ends)


def load(folder, entry_class=SumsModel, **options):
    weights = WeightMap({"embed": "embed", "head": "head"}, blocks="{i}", block={})
    family = Architecture(
        entry_class=entry_class, config=Config, weights=weights, model_type="sums"
    )
    model = archzoo.load(folder, "cpu", plugin=family, max_length=128, **options)
    testing.poison_cache(model)
    return model


@pytest.fixture
def table(tmp_path):
    values = 0.1 * torch.randn(VOCAB, HIDDEN, generator=torch.Generator().manual_seed(0))
    save_file({"embed.weight": values}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "sums"}))
    return values


def plain(table, tokens):
    h = table[tokens]
    for _ in range(3):
        ends = range(1, len(h) + 1)
        seen = [[h[:n][-WINDOW:], *(h[k - 1 : n : k] for k in STRIDES)] for n in ends]
        h = h + torch.stack([torch.cat(rows).sum(0).tanh() for rows in seen])
    return h @ table.T


@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 7}, {"deterministic": True}], ids=str)
def test_windows_and_strides_survive_chunks_and_ragged_batches(tmp_path, table, options):
    prompts = [TOKENS, TOKENS[3:25], TOKENS[:2]]
    found = load(tmp_path, cache_tokens=256, **options).logits(prompts)
    torch.testing.assert_close(found, [plain(table, p) for p in prompts], atol=1e-5, rtol=0)


def test_prefix_reuse_preemption_and_release(tmp_path, table):
    model, prompts = load(tmp_path, cache_tokens=80), [[*TOKENS[:37], i] for i in range(6)]
    for _ in range(2):
        done = model.generate(prompts, 30, temperature=1, seed=0, logprobs=True)
        for prompt, completion in zip(prompts, done, strict=True):
            ids = list(completion.token_ids)
            rows = plain(table, prompt + ids).log_softmax(-1)[len(prompt) - 1 : -1]
            expected = rows[range(len(ids)), ids].tolist()
            assert list(completion.logprobs) == pytest.approx(expected, abs=1e-5)
        model.release_cache()
    assert model.stats().preemptions and model.stats().cached_prompt_tokens


def test_a_window_does_not_make_every_page_large():
    blocks = [Module() for _ in range(12)]
    for block in blocks:
        block.recent, block.all = TokenCache(512, window=128), TokenCache(512, every=4)
    plan = CachePlan(SumsModel(blocks=blocks), torch.bfloat16, 10_000)
    assert (plan.windows, plan.slot_bytes) == ([None, 128, 128, 128, 128], 12 * 512 * 2 // 4)


class SplitCache(PagedOp):
    sharding = Sharding(inputs=[[Heads(2, 3)]], output=[Heads(2, 3)])


class Wrong(Indexer):
    def reference(self, x, positions):
        return x


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: TokenCache(0), "TokenCache's width must be positive, not 0"),
        (lambda: TokenCache(8, every=2, window=4), "a window or `every`, not both"),
        (lambda: Indexer(4, block=1.5), "Indexer's block must be positive"),
        (lambda: Attention(8, 2, window=4, indexer=Module()), "indexer cannot have a sliding"),
        (
            lambda: LatentAttention(
                *(8, 2),
                kv_rank=4,
                plain_dim=4,
                rotary_dim=0,
                value_dim=4,
                rotary=None,
                window=4,
                indexer=Module(),
            ),
            "indexer cannot have a sliding",
        ),
    ],
)
def test_refused_as_it_is_built(make, cause):
    with pytest.raises(ArchzooError, match=cause):
        make()


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda block, h: block.recent(block.recent(h)), "recent ran twice .* its KV cache"),
        (lambda block, h: block.sums(h, h.tensor()), "Sums takes only Streams"),
        (lambda block, h: SplitCache()(block.recent(h)), r"splits a TokenCache.*Heads\(1, 6\)"),
        (lambda block, h: Wrong(2)(h), r"Wrong.reference must return scores \[9, 1, 9\]"),
        (lambda block, h: Indexer(2).carry().put(h), "only the result of an Indexer"),
    ],
)
def test_refused_as_it_runs(tmp_path, table, monkeypatch, forward, cause):
    model = load(tmp_path, cache_tokens=64)
    monkeypatch.setattr(Block, "forward", forward)
    with pytest.raises(ArchzooError, match=cause):
        model.logits([TOKENS[:9]])
