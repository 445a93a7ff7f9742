"""Phi-3-small: block-sparse attention between dense layers, clamped GeGELU, and muP scales."""

import torch
from torch import Tensor

from archzoo import Architecture, CausalLM, Module, Stored, Stream, WeightMap
from archzoo.layers import Activation, Attention, Embedding, GatedMLP, Head, LayerNorm, Scoring
from archzoo_phi3small import examples
from archzoo_phi3small.config import Phi3SmallConfig


class Phi3SmallBlock(Module):
    def __init__(self, c: Phi3SmallConfig, mask: Tensor | None) -> None:
        super().__init__()
        d, heads = c.hidden_size, c.num_attention_heads
        scale = c.mup_attn_multiplier / (d // heads) if c.mup_use_scaling else None
        scoring = Scoring(scale=scale, block_mask=mask, block_size=c.blocksparse_block_size)
        gegelu = Activation("quick_gelu", limit=c.gegelu_limit, up_offset=1)
        self.attn_norm = LayerNorm(d, c.layer_norm_epsilon)
        self.attn = Attention(
            d, heads, kv_heads=c.num_key_value_heads, bias=True, rotary=c.rotary(), scoring=scoring
        )
        self.mlp_norm = LayerNorm(d, c.layer_norm_epsilon)
        self.mlp = GatedMLP(d, c.intermediate_size, act=gegelu, bias=True)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class Phi3SmallHead(Head):
    """Gives the tokenizer's unused ids the lowest logit there is."""

    unused: Tensor

    def __init__(self, c: Phi3SmallConfig) -> None:
        scale = 1 / (c.mup_width_multiplier or 1)
        super().__init__(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings, scale=scale)
        unused = torch.isin(torch.arange(c.vocab_size), torch.tensor(c.dummy_token_indices))
        self.register_buffer("unused", unused, persistent=False)

    def forward(self, x: Stream) -> Tensor:
        return super().forward(x).masked_fill_(self.unused, torch.finfo(torch.float32).min)


class Phi3SmallForCausalLM(CausalLM):
    def __init__(self, c: Phi3SmallConfig) -> None:
        mask, layers = c.block_mask(), range(c.num_hidden_layers)
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size, scale=c.mup_embedding_multiplier or 1),
            blocks=[Phi3SmallBlock(c, None if c.is_dense(i) else mask) for i in layers],
            norm=LayerNorm(c.hidden_size, c.layer_norm_epsilon),
            head=Phi3SmallHead(c),
        )


def weights(c: Phi3SmallConfig) -> WeightMap:
    return WeightMap(
        {"embed": "model.embed_tokens", "norm": "model.final_layernorm", "head": "lm_head"},
        blocks="model.layers.{i}",
        block={
            "{attn,mlp}_norm": "{input,post_attention}_layernorm",
            "attn.{q,k,v}": Stored("self_attn.query_key_value", groups=c.num_key_value_heads),
            "attn.o": "self_attn.dense",
            "mlp.{gate,up}": Stored("mlp.up_proj", groups=c.intermediate_size),  # row by row
            "mlp.down": "mlp.down_proj",
        },
    )


PHI3SMALL = Architecture(
    entry_class=Phi3SmallForCausalLM,
    config=Phi3SmallConfig,
    weights=weights,
    model_type="phi3small",
    examples=examples.PHI3SMALL,
    reference="archzoo_phi3small.references:Phi3Small",
)
