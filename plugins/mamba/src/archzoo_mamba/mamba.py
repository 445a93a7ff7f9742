"""Mamba: each block is a norm and a selective state-space layer."""

from collections.abc import Callable
from typing import Literal

from pydantic import PositiveInt

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import Embedding, Head, RMSNorm
from archzoo_mamba import examples
from archzoo_mamba.scan import Mamba, mamba_weights


class MambaConfig(Config):
    vocab_size: int = 50280
    hidden_size: int = 768
    num_hidden_layers: int = 32
    state_size: PositiveInt = 16
    expand: PositiveInt = 2
    intermediate_size: PositiveInt | None = None
    conv_kernel: int = 4
    time_step_rank: PositiveInt | Literal["auto"] = "auto"
    hidden_act: str = "silu"
    use_bias: bool = False
    use_conv_bias: bool = True
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True

    def mixer(self, norm: Callable[[int], Module] | None = None) -> Module:
        return Mamba(
            self.hidden_size,
            self.intermediate_size or self.expand * self.hidden_size,
            state_size=self.state_size,
            rank=self.time_step_rank,
            taps=self.conv_kernel,
            act=self.hidden_act,
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
            norm=norm,
        )


class MambaBlock(Module):
    def __init__(self, c: MambaConfig) -> None:
        super().__init__()
        self.norm = RMSNorm(c.hidden_size, c.layer_norm_epsilon)
        self.mixer = c.mixer()

    def forward(self, h: Stream) -> Stream:
        return h + self.mixer(self.norm(h))


class MambaForCausalLM(CausalLM):
    def __init__(self, c: MambaConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[MambaBlock(c) for _ in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.layer_norm_epsilon),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {
        "embed": ["backbone.embeddings", "backbone.embedding"],
        "norm": "backbone.norm_f",
        "head": "lm_head",
    },
    blocks="backbone.layers.{i}",
    block={"norm": "norm", **mamba_weights("mixer", "mixer")},
)

MAMBA = Architecture(
    entry_class=MambaForCausalLM,
    config=MambaConfig,
    weights=WEIGHTS,
    model_type="mamba",
    examples=examples.MAMBA,
)
