"""EAGLE-3: a Llama block that reads three of the target's hidden states and the next token."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from archzoo import BadCheckpoint, Draft, DraftLM, Module, StoredTensor, Stream, WeightMap
from archzoo.layers import Attention, ColumnLinear, Embedding, GatedMLP, Head, RMSNorm, Rotary
from archzoo_eagle3 import examples
from archzoo_eagle3.config import CLASS_NAMES, Eagle3Config, claims


class Eagle3Block(Module):
    def __init__(self, c: Eagle3Config, i: int) -> None:
        super().__init__()
        d, eps = c.hidden_size, c.rms_norm_eps
        self.attn_norm = RMSNorm(d, eps)
        self.attn = Attention(
            d,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            qk_norm=RMSNorm.per_head(eps) if c.block_type == "qwen3" else None,
            rotary=Rotary(c.rope),
            window=c.window(i),
        )
        self.mlp_norm = RMSNorm(d, eps)
        self.mlp = GatedMLP(d, c.intermediate_size, act=c.hidden_act, bias=c.mlp_bias)

    def forward(self, h: Stream, x: Stream | None = None) -> Stream:
        h = h + self.attn(self.attn_norm(h) if x is None else x)
        return h + self.mlp(self.mlp_norm(h))


class Eagle3FirstBlock(Eagle3Block):
    """Its attention takes the token's embedding concatenated with the hidden state."""

    def __init__(self, c: Eagle3Config) -> None:
        super().__init__(c, 0)
        self.state_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn.qkv = ColumnLinear(2 * c.hidden_size, self.attn.qkv.parts, bias=c.attention_bias)
        self.norm_before_residual = c.norm_before_residual

    def forward(self, h: Stream, x: Stream | None = None) -> Stream:
        normed = self.state_norm(h)
        both = _concat([self.attn_norm(x), normed])
        return super().forward(normed if self.norm_before_residual else h, both)


class Eagle3(DraftLM):
    def __init__(self, c: Eagle3Config) -> None:
        d, eps, width = c.hidden_size, c.rms_norm_eps, c.target_hidden_size or c.hidden_size
        later = [Eagle3Block(c, i) for i in range(1, c.num_hidden_layers)]
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            blocks=[Eagle3FirstBlock(c), *later],
            norm=RMSNorm(d, eps),
            head=Head(d, c.draft_vocab_size or c.vocab_size, scale=c.logit_scale),
            target_hidden=width,
        )
        self.layers, self.norm_output = c.layers, c.norm_output
        count = len(c.layers) if c.layers else 3
        self.input_norm = RMSNorm(count * width, eps) if c.norm_before_fc else None
        self.fc_norm = nn.ModuleList(RMSNorm(width, eps) for _ in range(count * c.fc_norm))
        self.fc = ColumnLinear(count * width, d)

    def target_layers(self, blocks: int) -> Sequence[int]:
        return self.layers or (2, blocks // 2, blocks - 3)

    def read(self, streams: Stream) -> Stream:
        if self.fc_norm:
            parts = zip(self.fc_norm, streams.tensor().chunk(len(self.fc_norm), 1), strict=True)
            streams = _concat([norm(streams.like(part)) for norm, part in parts])
        return self.fc(streams if self.input_norm is None else self.input_norm(streams))

    def step(self, embedded: Stream, state: Stream) -> Stream:
        first, *later = self.blocks
        h: Stream = first(state, embedded)
        for block in later:
            h = block(h)
        return h

    def carry(self, h: Stream) -> Stream:
        return self.norm(h) if self.norm_output and self.norm is not None else h


def _concat(streams: Sequence[Stream]) -> Stream:
    return streams[0].like(torch.cat([stream.tensor() for stream in streams], 1))


_BLOCK = {
    "attn_norm": "input_layernorm",
    "state_norm": "hidden_norm",
    "attn.{q,k,v,o}": "self_attn.{}_proj",
    "attn.{q,k}_norm": "self_attn.{}_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.{gate,up,down}": "mlp.{}_proj",
}


def weights(c: Eagle3Config) -> WeightMap:
    """A single block is often called `midlayer`, with no number, so each block is listed."""
    names = {"embed": ["embed_tokens"], "norm": ["norm"], "head": ["lm_head"], "fc": ["fc"]}
    names["input_norm"] = ["input_norm"]
    for i in range(len(c.layers) if c.layers else 3):
        older = [f"aux_norm_{level}" for level in ("low", "mid", "high")[i : i + 1]]
        names[f"fc_norm.{i}"] = [f"fc_norm.{i}", *older]
    for i in range(c.num_hidden_layers):
        places = [f"layers.{i}", *["midlayer"] * (i == 0)]
        for ours, theirs in _BLOCK.items():
            names[f"blocks.{i}.{ours}"] = [f"{place}.{theirs}" for place in places]
    ignore = ["d2t", "t2d", "verifier_norm.weight", "verifier_lm_head.weight"]
    return WeightMap(names, blocks="layers.{i}", block={}, ignore=ignore)


def token_ids(c: Eagle3Config, stored: Mapping[str, StoredTensor]) -> Tensor | None:
    """`d2t` holds what to add to each of the draft's ids."""
    if "d2t" in stored:
        offsets = stored["d2t"].read()
        if offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
            raise BadCheckpoint(f"d2t must be integers, not {offsets.dtype} {list(offsets.shape)}")
        return offsets + torch.arange(len(offsets))
    if c.draft_vocab_size not in (None, c.vocab_size):
        raise BadCheckpoint(
            f"draft_vocab_size is {c.draft_vocab_size} of {c.vocab_size} tokens, "
            "but there is no tensor d2t to say which"
        )
    return None


EAGLE3 = Draft(
    entry_class=Eagle3,
    config=Eagle3Config,
    weights=weights,
    model_type="eagle3",
    class_names=CLASS_NAMES,
    claims=claims,
    token_ids=token_ids,
    examples=examples.EAGLE3,
    reference="archzoo_eagle3.references:Eagle3",
)
