"""DeepSeek-V4's attention: a sliding window, and beside it compressed keys of the whole context."""

from torch import nn

from archzoo import ArchzooError, Module, Stream
from archzoo.layers import ColumnLinear, Heads, RMSNorm, Rotary, RotaryTable, RowLinear, TokenCache
from archzoo_deepseek.compressed import JointAttention, Pool
from archzoo_deepseek.indexer import LightningIndexer, Rotate
from archzoo_deepseek.v4_config import SLIDING, SPARSE, DeepseekV4Config


def _replicated(inputs: int, **parts: int) -> ColumnLinear:
    """Every TP rank needs all of its output, so each computes it."""
    total = sum(parts.values())
    return ColumnLinear(inputs, parts if len(parts) > 1 else total, heads=[Heads(1, total)])


class Compressor(Module):
    """Caches one key for every `rate` tokens, at the position of the first of them."""

    def __init__(self, c: DeepseekV4Config, size: int, rate: int, overlap: bool) -> None:
        super().__init__()
        width = size * (1 + overlap)
        table = RotaryTable(Rotary(c.compress_rope), c.head_dim, delay=rate - 1)
        self.kv_gate = _replicated(c.hidden_size, kv=width, gate=width)
        self.pool = Pool(size, rate, overlap)
        self.rotate = Rotate(table, size, norm=RMSNorm(size, c.rms_norm_eps), trailing=True)
        self.entries = TokenCache(size, every=rate)

    def forward(self, x: Stream) -> Stream:
        return self.entries(self.rotate(self.pool(self.kv_gate(x))))


class CompressedIndexer(Module):
    def __init__(self, c: DeepseekV4Config, table: RotaryTable) -> None:
        super().__init__()
        heads, size = c.index_n_heads, c.index_head_dim
        if table.width > size:
            raise ArchzooError(
                f"index_head_dim is {size}, but RoPE rotates {table.width} dimensions"
            )
        self.q = _replicated(c.q_lora_rank, q=heads * size)
        self.weights = _replicated(c.hidden_size, weights=heads)
        self.rotate = Rotate(table, size, trailing=True)
        self.compressor = Compressor(c, size, c.sparse_rate, overlap=True)
        self.choose = LightningIndexer(c.index_topk, heads, size, block=c.sparse_rate)

    def forward(self, x: Stream, latent: Stream) -> Stream:
        return self.choose(self.rotate(self.q(latent)), self.compressor(x), self.weights(x))


class DeepseekV4Attention(Module):
    """A key is its own value, so the output is rotated back by the query's position."""

    def __init__(self, c: DeepseekV4Config, i: int) -> None:
        super().__init__()
        heads, size, eps, kind = c.num_attention_heads, c.head_dim, c.rms_norm_eps, c.kind(i)
        table = RotaryTable(Rotary(c.rope if kind == SLIDING else c.compress_rope), size)
        rate = 0 if kind == SLIDING else c.sparse_rate if kind == SPARSE else c.heavy_rate
        self.qkv_a = _replicated(c.hidden_size, q_a=c.q_lora_rank, kv=size)
        self.q_norm = RMSNorm(c.q_lora_rank, eps)
        self.q_b = ColumnLinear(c.q_lora_rank, heads * size, heads=[Heads(heads, size)])
        self.rotate_q = Rotate(table, size, norm=eps, trailing=True, heads=heads)
        self.rotate_kv = Rotate(table, size, norm=RMSNorm(size, eps), trailing=True)
        self.recent = TokenCache(size, window=c.sliding_window)
        self.compressor = Compressor(c, size, rate, overlap=kind == SPARSE) if rate else None
        self.indexer = CompressedIndexer(c, table) if kind == SPARSE else None
        top_k = c.index_topk if kind == SPARSE else 0
        self.attend = JointAttention(heads, size, c.sliding_window, rate, top_k)
        self.rotate_back = Rotate(table, size, trailing=True, inverse=True, heads=heads)
        self.group_width = heads * size // c.o_groups
        groups = (ColumnLinear(self.group_width, c.o_lora_rank) for _ in range(c.o_groups))
        self.o_a = nn.ModuleList(groups)
        self.o_b = RowLinear(c.o_groups * c.o_lora_rank, c.hidden_size)

    def forward(self, x: Stream) -> Stream:
        low, kv = self.qkv_a(x).split(*self.qkv_a.parts.values())
        latent, keys = self.q_norm(low), [self.recent(self.rotate_kv(kv))]
        keys += [] if self.compressor is None else [self.compressor(x)]
        keys += [] if self.indexer is None else [self.indexer(x, latent)]
        y = self.rotate_back(self.attend(self.rotate_q(self.q_b(latent)), *keys))
        groups = y.split(*[self.group_width] * len(self.o_a))
        first, *rest = (project(group) for project, group in zip(self.o_a, groups, strict=True))
        return self.o_b(first.concat(*rest))
