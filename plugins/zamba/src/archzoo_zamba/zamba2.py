"""Zamba2: Mamba-2, and shared transformers that take turns, with adapters for each use."""

import math
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import nn

from archzoo import Architecture, Carry, Module, Stream, Unsupported, WeightMap
from archzoo.layers import RopeSpec, Rotary
from archzoo_nemotron.mamba2 import Mamba2, mamba2_weights
from archzoo_zamba import decoder, examples
from archzoo_zamba.adapters import AdaptedMLP, Adapter


class Zamba2Config(decoder.SharingConfig):
    hidden_size: int = 2560
    intermediate_size: int | None = None
    num_hidden_layers: int = 54
    num_attention_heads: PositiveInt = 32
    hidden_act: str = "gelu"
    add_bias_linear: bool = False
    n_mamba_heads: PositiveInt = 8
    mamba_d_state: PositiveInt = 64
    mamba_ngroups: PositiveInt = 1
    time_step_min: NonNegativeFloat = 0.001
    num_mem_blocks: PositiveInt = 1
    adapter_rank: PositiveInt = 128
    use_shared_attention_adapter: bool = False
    use_mem_rope: bool = False
    rope: RopeSpec = RopeSpec()
    use_long_context: bool = False

    @model_validator(mode="before")
    @classmethod
    def _long_context(cls, raw: Any) -> Any:
        return raw | {"max_position_embeddings": 16384} if raw.get("use_long_context") else raw

    def usual_hybrids(self) -> list[int]:
        if self.num_hidden_layers != 54:
            raise Unsupported("a num_hidden_layers other than 54 needs layers_block_type")
        return [*range(6, 43, 6), 47, 51]

    def transformers(self) -> int:
        return self.num_mem_blocks

    def rotary(self) -> Rotary | None:
        return Rotary(self.rope) if self.use_mem_rope else None

    def mamba(self) -> Module:
        return Mamba2(
            self.hidden_size,
            self.n_mamba_heads,
            head_dim=self.mamba_expand * self.hidden_size // self.n_mamba_heads,
            state_size=self.mamba_d_state,
            groups=self.mamba_ngroups,
            taps=self.mamba_d_conv,
            act="silu",
            eps=1e-5,
            limit=(self.time_step_min, math.inf),
            bias=self.add_bias_linear,
            conv_bias=True,
        )

    def mlp_width(self) -> int:
        return self.intermediate_size or 4 * self.hidden_size

    def mlp(self) -> Module:
        return AdaptedMLP(self.hidden_size, self.mlp_width(), self.hidden_act, self.add_bias_linear)


class Zamba2HybridBlock(decoder.HybridBlock):
    def __init__(self, c: Zamba2Config, shared: decoder.Transformer, embedded: Carry) -> None:
        super().__init__(c, shared, embedded)
        d, rank = c.hidden_size, c.adapter_rank
        adapted = c.heads() if c.use_shared_attention_adapter else {}
        self.adapters = nn.ModuleDict(
            {n: Adapter(2 * d, rank, h.width) for n, h in adapted.items()}
        )
        self.mlp_adapter = Adapter(d, rank, dict.fromkeys(("gate", "up"), c.mlp_width()))

    def qkv(self, x: Stream) -> Stream:
        updates = [adapter(x) for adapter in self.adapters.values()]
        return self.shared.qkv(x) + updates[0].concat(*updates[1:]) if updates else super().qkv(x)

    def mlp(self, x: Stream) -> Stream:
        return self.shared.mlp(x, self.mlp_adapter(x))


class Zamba2ForCausalLM(decoder.SharingForCausalLM):
    def __init__(self, c: Zamba2Config) -> None:
        super().__init__(c, Zamba2HybridBlock)


def weights(c: Zamba2Config) -> WeightMap:
    """A transformer is stored with the adapters of all its uses, and so is an untied copy."""
    adapters = {}
    for use, (i, holder) in enumerate(c.holders().items()):
        place = f"model.layers.{holder}.shared_transformer"
        mlp = f"{place}.feed_forward.gate_up_proj_adapter_list.{use}"
        adapters[f"blocks.{i}.mlp_adapter.{{shrink,gate,up}}"] = f"{mlp}.{{0,1,1}}"
        for part in "qkv":
            attn = f"{place}.self_attn.linear_{part}_adapter_list.{use}"
            adapters[f"blocks.{i}.adapters.{part}.{{shrink,expand}}"] = f"{attn}.{{0,1}}"
    entries = {"{gate,up,down}": "{gate_up,gate_up,down}_proj"}
    spare = [] if c.tie_word_embeddings else ["*_adapter_list.*"]
    return decoder.weight_map(c, "shared_transformer", mamba2_weights, entries, adapters, spare)


ZAMBA2 = Architecture(
    entry_class=Zamba2ForCausalLM,
    config=Zamba2Config,
    weights=weights,
    model_type="zamba2",
    examples=examples.ZAMBA2,
)
