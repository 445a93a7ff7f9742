"""RWKV-4: each projection reads a mix of this token and the last, and WKV replaces attention."""

import torch
from torch import nn

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap, key
from archzoo.layers import ColumnLinear, Embedding, Head, LayerNorm, RowLinear
from archzoo_rwkv import examples
from archzoo_rwkv.layers import WKV, PreviousToken


class RwkvConfig(Config):
    vocab_size: int = 50277
    hidden_size: int = 4096
    attention_hidden_size: int | None = None
    intermediate_size: int | None = None
    num_hidden_layers: int = 32
    max_position_embeddings: int = key(1024, "max_position_embeddings", "context_length")
    layer_norm_epsilon: float = 1e-5
    rescale_every: int = 6
    """The stream is halved after this many blocks, to stay within float16."""
    tie_word_embeddings: bool = False


class Mixed(Module):
    def __init__(self, hidden: int, width: int, act: str | None = None) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.empty(1, 1, hidden))
        self.linear = ColumnLinear(hidden, width, act=act)

    def forward(self, x: Stream, previous: Stream) -> Stream:
        return self.linear(x.like(torch.lerp(previous.tensor(), x.tensor(), self.mix[0])))


class TimeMix(Module):
    def __init__(self, hidden: int, width: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.previous = PreviousToken(hidden)
        self.key, self.value, self.receptance = (Mixed(hidden, width) for _ in range(3))
        self.wkv = WKV(width)
        self.output = RowLinear(width, hidden)

    def forward(self, x: Stream) -> Stream:
        pair = x, self.previous(x)
        average = self.wkv(self.key(*pair), self.value(*pair), self.receptance(*pair))
        return self.output(self.scale * average)


class ChannelMix(Module):
    def __init__(self, hidden: int, width: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.previous = PreviousToken(hidden)
        self.key = Mixed(hidden, width, "relu2")
        self.receptance = Mixed(hidden, hidden, "sigmoid")
        self.value = RowLinear(width, hidden)

    def forward(self, x: Stream) -> Stream:
        pair = x, self.previous(x)
        return self.value(self.scale * self.key(*pair)) * self.receptance(*pair)


class RwkvBlock(Module):
    def __init__(self, c: RwkvConfig, i: int) -> None:
        super().__init__()
        d, eps, every = c.hidden_size, c.layer_norm_epsilon, c.rescale_every
        # It scales the input of each last projection, whose output could overflow float16.
        scale = 0.5 ** (i // every) if every > 0 else 1.0
        self.pre_norm = None if i else LayerNorm(d, eps)
        self.attn_norm = LayerNorm(d, eps)
        self.attn = TimeMix(d, c.attention_hidden_size or d, scale)
        self.mlp_norm = LayerNorm(d, eps)
        self.mlp = ChannelMix(d, c.intermediate_size or 4 * d, scale)
        self.rescale = 0.5 if every > 0 and i and i % every == 0 else 1.0

    def forward(self, h: Stream) -> Stream:
        h = h * self.rescale if self.pre_norm is None else self.pre_norm(h)
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class RwkvForCausalLM(CausalLM):
    def __init__(self, c: RwkvConfig) -> None:
        halved = c.rescale_every > 0 and c.num_hidden_layers % c.rescale_every == 0
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[RwkvBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=LayerNorm(c.hidden_size, 4e-5 if halved else 1e-5),  # in place of a last halving
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "rwkv.embeddings", "norm": "rwkv.ln_out", "head": "head"},
    blocks="rwkv.blocks.{i}",
    block={
        "{pre,attn,mlp}_norm": "{pre_ln,ln1,ln2}",
        "attn.{key,value,receptance}.linear": "attention.{}",
        "attn.{key,value,receptance}.mix": "attention.time_mix_{}",
        "attn.wkv": "attention",
        "attn.output": "attention.output",
        "mlp.{key,receptance}.linear": "feed_forward.{}",
        "mlp.{key,receptance}.mix": "feed_forward.time_mix_{}",
        "mlp.value": "feed_forward.value",
    },
)

RWKV = Architecture(
    entry_class=RwkvForCausalLM,
    config=RwkvConfig,
    weights=WEIGHTS,
    model_type="rwkv",
    examples=examples.RWKV,
)
