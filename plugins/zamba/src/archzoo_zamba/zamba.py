"""Zamba: Mamba-1 with heads, and one transformer that every sixth block shares."""

from functools import partial
from typing import Literal

from pydantic import PositiveInt

from archzoo import Architecture, Module, Unsupported, WeightMap
from archzoo.layers import GatedMLP, Heads
from archzoo_zamba import decoder, examples
from archzoo_zamba.heads import HeadMamba, HeadScan, head_mamba_weights


class ZambaConfig(decoder.SharingConfig):
    hidden_size: int = 3712
    intermediate_size: int = 14848
    num_hidden_layers: int = 76
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt = 16
    attn_layer_period: PositiveInt = 6
    attn_layer_offset: int = 4
    hidden_act: str = "gelu"
    hidden_mamba_act: str = "silu"
    n_mamba_heads: PositiveInt = 2
    mamba_d_state: PositiveInt = 16
    mamba_dt_rank: PositiveInt | Literal["auto"] = "auto"
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    def usual_hybrids(self) -> list[int]:
        period, offset = self.attn_layer_period, self.attn_layer_offset
        blocks = range(2, self.num_hidden_layers)
        return [i for i in blocks if i == 2 or (i - 3) % period == offset]

    def mamba(self) -> Module:
        d, count = self.hidden_size, self.n_mamba_heads
        size, rest = divmod(self.mamba_expand * d, count)
        if rest:
            raise Unsupported(f"n_mamba_heads={count} does not divide mamba_expand * hidden_size")
        rank = -(-d // 16) if self.mamba_dt_rank == "auto" else self.mamba_dt_rank
        return HeadMamba(
            d,
            HeadScan(Heads(count, size), self.mamba_d_state, rank),
            taps=self.mamba_d_conv,
            act=self.hidden_mamba_act,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
        )

    def mlp(self) -> Module:
        return GatedMLP(self.hidden_size, self.intermediate_size, act=self.hidden_act)


class ZambaForCausalLM(decoder.SharingForCausalLM):
    pass


def weights(c: ZambaConfig) -> WeightMap:
    mamba = partial(head_mamba_weights, c.mamba_expand * c.hidden_size)
    return decoder.weight_map(c, "shared_transf", mamba, {"{gate,up,down}": "{}_proj"})


ZAMBA = Architecture(
    entry_class=ZambaForCausalLM,
    config=ZambaConfig,
    weights=weights,
    model_type="zamba",
    examples=examples.ZAMBA,
)
