"""Mamba-2, as in Codestral Mamba: Mamba's blocks with the second selective scan."""

import math
from collections.abc import Callable

from pydantic import PositiveInt

from archzoo import Architecture, Module, WeightMap
from archzoo_mamba import examples, mamba
from archzoo_nemotron.mamba2 import Mamba2, StepLimit, mamba2_weights


class Mamba2Config(mamba.MambaConfig):
    vocab_size: int = 32768
    hidden_size: int = 4096
    num_hidden_layers: int = 64
    num_heads: PositiveInt = 128
    head_dim: PositiveInt = 64
    state_size: PositiveInt = 128
    n_groups: PositiveInt = 8
    time_step_limit: StepLimit = (0.0, math.inf)
    tie_word_embeddings: bool = False

    def mixer(self, norm: Callable[[int], Module] | None = None) -> Module:
        return Mamba2(
            self.hidden_size,
            self.num_heads,
            head_dim=self.head_dim,
            state_size=self.state_size,
            groups=self.n_groups,
            taps=self.conv_kernel,
            act=self.hidden_act,
            eps=self.layer_norm_epsilon,
            limit=self.time_step_limit,
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
        )


class Mamba2ForCausalLM(mamba.MambaForCausalLM):
    pass


WEIGHTS = WeightMap(
    mamba.WEIGHTS.model,
    blocks="backbone.layers.{i}",
    block={"norm": "norm", **mamba2_weights("mixer", "mixer")},
)

MAMBA2 = Architecture(
    entry_class=Mamba2ForCausalLM,
    config=Mamba2Config,
    weights=WEIGHTS,
    model_type="mamba2",
    examples=examples.MAMBA2,
)
