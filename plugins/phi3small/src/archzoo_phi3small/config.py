"""Phi-3-small's config.json."""

from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from archzoo import Config, Unsupported, key
from archzoo.layers import RopeSpec, Rotary
from archzoo_phi3small.longrope import LongRope, LongRopeKeys

# The ids that its tokenizer leaves unused. The original reads them from there.
UNUSED_TOKENS = (100256, 100258, 100259, 100260, 100264, 100265, *range(100267, 100352))


class Phi3SmallConfig(Config):
    vocab_size: PositiveInt = 100352
    hidden_size: int = 4096
    intermediate_size: int = key(14336, "ff_intermediate_size")
    ff_dim_multiplier: None = None
    num_hidden_layers: int = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: int = 8
    hidden_act: Literal["gegelu"] = "gegelu"
    gegelu_limit: PositiveFloat | None = 20.0
    max_position_embeddings: PositiveInt = 8192
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    dummy_token_indices: tuple[NonNegativeInt, ...] = UNUSED_TOKENS
    rope_embedding_base: PositiveFloat = 1e6
    rope_position_scale: PositiveFloat = 1.0
    rope_scaling: LongRopeKeys | None = None
    mup_use_scaling: bool = True
    mup_attn_multiplier: float = 1.0
    mup_embedding_multiplier: PositiveFloat | None = 10.0
    mup_width_multiplier: PositiveFloat | None = 8.0
    dense_attention_every_n_layers: NonNegativeInt | None = 2
    blocksparse_block_size: PositiveInt = 64
    blocksparse_num_local_blocks: PositiveInt = 16
    blocksparse_vert_stride: PositiveInt = 8
    blocksparse_homo_head_pattern: bool = False

    def rotary(self) -> Rotary:
        theta, factor = self.rope_embedding_base, 1 / self.rope_position_scale
        if self.rope_scaling is not None:
            return LongRope(theta, self.rope_scaling, self.max_position_embeddings)
        return Rotary(RopeSpec(theta=theta, kind="linear", factor=factor))

    def is_dense(self, i: int) -> bool:
        every = self.dense_attention_every_n_layers
        return bool(every and (i + 1) % every == 0)

    def block_mask(self) -> Tensor:
        """A head sees the local blocks and, from its own offset, every `stride`-th earlier one."""
        count = -(-self.max_position_embeddings // self.blocksparse_block_size)
        heads = 1 if self.blocksparse_homo_head_pattern else self.num_attention_heads
        if max(heads, 4) * count**2 > 2**30:
            raise Unsupported(f"a mask of {count:,} blocks for {heads} heads is past the limit")
        blocks = torch.arange(count)
        stride = self.blocksparse_vert_stride
        offsets = torch.arange(heads)[:, None, None] * max(1, stride // heads)
        local = blocks[:, None] - blocks < self.blocksparse_num_local_blocks
        return local | ((blocks + offsets + 1) % stride == 0)
