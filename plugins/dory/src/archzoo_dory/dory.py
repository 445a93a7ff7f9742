"""Dory: a stream on the unit sphere, whose middle blocks run several times."""

from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from archzoo import Architecture, Carry, CausalLM, Module, Stream, Unsupported, WeightMap
from archzoo.layers import (
    ColumnLinear,
    Embedding,
    Heads,
    PagedAttention,
    RotaryTable,
    RowLinear,
    looped,
)
from archzoo_deepseek.indexer import Rotate
from archzoo_dory import examples
from archzoo_dory.layers import EPS, L2Norm, MoveTowards, Scale, ScaledHead
from archzoo_llama.layer_rope import LayerRopeConfig

_COUNTS = "num_hidden_layers", "n_input_layers", "n_recurrent_layers", "n_output_layers"


class DoryConfig(LayerRopeConfig):
    assumed_rope: ClassVar[dict[str, Any]] = {
        "full_attention": {"rope_theta": 1e7},
        "sliding_attention": {"rope_theta": 1e4},
    }

    vocab_size: int = 131072
    hidden_size: PositiveInt = 2560
    intermediate_size: int = 7168
    num_hidden_layers: int = 36
    n_input_layers: NonNegativeInt = 8
    n_recurrent_layers: int | None = None
    n_output_layers: NonNegativeInt = 8
    n_recurrent_loops: int = Field(2, ge=1, le=64)
    recurrent_kv_cache_mode: Literal["per_loop"] = "per_loop"
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 256
    sliding_window: int = 1024
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    initializer_range: PositiveFloat = 0.0177  # the learned scales are stored as multiples of it
    ngpt_alpha_init: float = 0.05
    max_position_embeddings: int = 8192
    tie_word_embeddings: bool = False

    @model_validator(mode="before")
    @classmethod
    def _in_whole_blocks(cls, raw: Any) -> Any:
        """A config that lists `mlp` layers counts attention and the MLP as a layer each."""
        if not isinstance(types := raw.get("layer_types"), list) or "mlp" not in types:
            return raw
        counts = {name: raw.get(name, cls.model_fields[name].default) for name in _COUNTS}
        halves = {name: count // 2 for name, count in counts.items() if isinstance(count, int)}
        return raw | halves | {"layer_types": types[::2]}

    def slides(self, i: int) -> bool:
        return (i + 1) % 4 != 0

    def loop(self) -> range:
        """The blocks that run several times."""
        blocks = range(self.n_input_layers, self.num_hidden_layers - self.n_output_layers)
        if not blocks or self.n_recurrent_layers not in (None, len(blocks)):
            raise Unsupported(
                "n_input_layers and n_output_layers must leave n_recurrent_layers, at least one, "
                f"of num_hidden_layers={self.num_hidden_layers}"
            )
        return blocks


class DoryAttention(Module):
    def __init__(self, c: DoryConfig, i: int) -> None:
        super().__init__()
        d, size, unit = c.hidden_size, c.head_dim, 1 / c.initializer_range
        q, kv = Heads(c.num_attention_heads, size), Heads(c.num_key_value_heads, size)
        if (rotary := c.rotary(i)) is None:
            raise Unsupported("rope_parameters needs a table for each of the layer_types")
        parts = {"q": q.width, "k": kv.width, "v": kv.width}
        self.qkv = ColumnLinear(d, parts, bias=c.attention_bias, heads=[q, kv, kv])
        # RMS norms make q·k `size` times too large, which the queries' scale makes up for.
        self.rotate_q, self.rotate_k = (
            Rotate(RotaryTable(rotary, size), size, norm=EPS / size, heads=part.count)
            for part in (q, kv)
        )
        self.q_scale = Scale(q, unit, power=2)
        self.heads = PagedAttention(q.count, size, kv_heads=kv.count, window=c.window(i))
        self.gate = ColumnLinear(d, q.width, heads=[q])
        self.gate_scale = Scale(q, unit * d**0.25, power=2, then=torch.sigmoid)
        self.norm, self.o = L2Norm(q.width), RowLinear(q.width, d, bias=c.attention_bias)

    def forward(self, x: Stream) -> Stream:
        q, k, v = self.qkv(x).split(*self.qkv.parts.values())
        y = self.heads(self.q_scale(self.rotate_q(q)).concat(self.rotate_k(k), v))
        return self.o(self.norm(y * self.gate_scale(self.gate(x))))


class DoryMLP(Module):
    def __init__(self, c: DoryConfig) -> None:
        super().__init__()
        d, width = c.hidden_size, c.intermediate_size
        self.gate, self.up = (ColumnLinear(d, width, bias=c.mlp_bias) for _ in range(2))
        self.gate_scale = Scale(Heads(width), d**0.5, then=F.silu)
        self.up_scale = Scale(Heads(width), d**0.5)
        self.norm, self.down = L2Norm(width), RowLinear(width, d, bias=c.mlp_bias)

    def forward(self, x: Stream) -> Stream:
        return self.down(self.norm(self.gate_scale(self.gate(x)) * self.up_scale(self.up(x))))


class DoryBlock(Module):
    """Each pass through the loop begins by adding the loop's input to the stream."""

    def __init__(self, c: DoryConfig, i: int) -> None:
        super().__init__()
        d, factor = c.hidden_size, c.ngpt_alpha_init / c.initializer_range
        self.loop_input = Carry(d) if i == c.n_input_layers else None
        self.first_pass, self.norm = True, L2Norm(d)
        self.attn, self.attn_move = DoryAttention(c, i), MoveTowards(d, factor)
        self.mlp, self.mlp_move = DoryMLP(c), MoveTowards(d, factor)

    def forward(self, h: Stream) -> Stream:
        h = self.norm(h)
        if self.loop_input is not None:
            if self.first_pass:
                self.loop_input.put(h)
            h = self.norm(h + self.loop_input.get(h))
        h = self.norm(self.attn_move(h, self.norm(self.attn(h))))
        return self.mlp_move(h, self.norm(self.mlp(h)))


class DoryForCausalLM(CausalLM):
    def __init__(self, c: DoryConfig) -> None:
        d, loop = c.hidden_size, c.loop()
        blocks = [DoryBlock(c, i) for i in range(c.num_hidden_layers)]
        again = [looped(blocks[i]) for _ in range(1, c.n_recurrent_loops) for i in loop]
        for block in again:
            block.first_pass = False
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            blocks=[*blocks[: loop.stop], *again, *blocks[loop.stop :]],
            norm=L2Norm(d),
            head=ScaledHead(d, c.vocab_size, c.tie_word_embeddings, 1 / c.initializer_range),
        )


def weights(c: DoryConfig) -> WeightMap:
    """As transformers saves it, as it holds it, and as published: with two layers for a block."""
    names = {"embed": ["backbone.embeddings", "model.embed_tokens", "backbone.embeddings"]}
    loop = c.loop()
    for i in range(c.num_hidden_layers):
        saved, held = f"backbone.layers.{i}", f"model.layers.{i}"
        first, second = f"backbone.layers.{2 * i}", f"backbone.layers.{2 * i + 1}"
        attn = f"{saved}.self_attn", f"{held}.self_attn", f"{first}.mixer"
        mlp = f"{saved}.mlp", f"{held}.mlp", f"{second}.mixer"
        block = {
            "attn.{q,k,v,o}": [at + ".{}_proj" for at in attn],
            "attn.gate": [f"{attn[0]}.g_proj", f"{attn[1]}.gate_proj", f"{attn[2]}.g_proj"],
            "attn.{q,gate}_scale.scale": [at + ".{sqk,s_gate}" for at in attn],
            "attn_move.rate": [f"{saved}.lambda_1", f"{held}.lambda_1", f"{first}.attn_alpha"],
            "mlp.{gate,up,down}": [at + ".{}_proj" for at in mlp],
            "mlp.{gate,up}_scale.scale": [at + ".suv_{}" for at in mlp],
            "mlp_move.rate": [f"{saved}.lambda_2", f"{held}.lambda_2", f"{second}.mlp_alpha"],
        }
        place = i + (c.n_recurrent_loops - 1) * len(loop) * (i >= loop.stop)
        names |= {f"blocks.{place}.{ours}": theirs for ours, theirs in block.items()}
    return WeightMap({**names, "head": "lm_head"}, blocks="backbone.layers.{i}", block={})


DORY = Architecture(
    entry_class=DoryForCausalLM,
    config=DoryConfig,
    weights=weights,
    model_type="dory",
    examples=examples.DORY,
)
