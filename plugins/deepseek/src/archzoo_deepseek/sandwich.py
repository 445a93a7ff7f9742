"""The MoE decoder's block, with a norm after each branch too."""

from archzoo import Stream
from archzoo.layers import RMSNorm
from archzoo_deepseek.decoder import DeepseekMoeBlock, MoeDecoderConfig


class SandwichBlock(DeepseekMoeBlock):
    """Map `attn_out_norm` and `mlp_out_norm` too."""

    def __init__(self, c: MoeDecoderConfig, i: int) -> None:
        super().__init__(c, i)
        self.attn_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_out_norm(self.attn(self.attn_norm(h)))
        first, *others = self.feed_forward(self.mlp_norm(h))
        return h + self.mlp_out_norm(sum(others, first))
