"""Inkling 2 Loop: the middle blocks run several times, each with messages from the pass before."""

from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from archzoo import Architecture, Carry, Module, Op, Stored, Stream, Unsupported, WeightMap, key
from archzoo.layers import ColumnLinear, Heads, looped
from archzoo_inkling import examples
from archzoo_inkling.inkling2 import Inkling2Block, Inkling2Config, Inkling2ForCausalLM
from archzoo_inkling.layers import DepthAttention
from archzoo_inkling.weights import inkling2
from archzoo_llama.gainless import GainlessRMSNorm

MAX_PASSES = 64
_GATES = ("attn", "q"), ("k", "k"), ("v", "v"), ("mlp", "mlp")
"""Their names as published, and as transformers holds them."""


class Inkling2LoopConfig(Inkling2Config):
    hidden_size: int = 2304
    num_hidden_layers: int = 24
    num_attention_heads: int = 24
    swa_num_attention_heads: int = 24
    log_scaling_n_floor: PositiveInt = 8192
    moe_intermediate_size: int = key(1152, "intermediate_size")
    n_routed_experts: int = key(128, "num_local_experts")
    loop_layer_index_start: PositiveInt = key(6, "loop_config.core_start")
    loop_layer_index_end: int = key(18, "loop_config.core_end")
    loop_num_passes: Annotated[int, Field(ge=1, le=MAX_PASSES)] = key(3, "loop_config.num_passes")
    loop_gate_rank: int = key(64, "loop_config.gate_rank")

    def loop(self) -> range:
        start, end = self.loop_layer_index_start, self.loop_layer_index_end
        group = self.n_layers_per_attn_res_block
        if not start < end <= self.num_hidden_layers or start % group or end % group:
            raise Unsupported(
                "loop_layer_index_start and loop_layer_index_end must enclose whole groups of "
                f"n_layers_per_attn_res_block={group}, within num_hidden_layers"
            )
        return range(start, end)

    def blocks(self, sums: Carry) -> list[Module]:
        loop, last_pass = self.loop(), LastPass(self)
        blocks = [
            LoopBlock(self, sums, last_pass, i) if i in loop else Inkling2Block(self, sums, i)
            for i in range(self.num_hidden_layers)
        ]
        again: list[Any] = [looped(blocks[i]) for _ in range(1, self.loop_num_passes) for i in loop]
        for block in again:
            block.first_pass = False
        return [*blocks[: loop.stop], *again, *blocks[loop.stop :]]


class LastPass(Module):
    """What the pass before has summed, and four queries on that for each looped block."""

    keep_fp32 = "q", "kv", "mlp"

    def __init__(self, c: Inkling2LoopConfig) -> None:
        super().__init__()
        d, loop = c.hidden_size, c.loop()
        self.before, self.groups = c.saved(loop.start), len(loop) // c.n_layers_per_attn_res_block
        self.sums, self.stream = Carry(self.groups * d), Carry(d)
        self.q, self.kv, self.mlp = (nn.Parameter(torch.empty(n * len(loop), d)) for n in (1, 2, 1))

    def restart(self, h: Stream, sums: Stream) -> Stream:
        """Put a finished pass aside, and give the loop's input again."""
        groups = sums.tensor().split(h.shape[1], 1)[self.before : self.before + self.groups]
        self.sums.put(h.like(torch.cat([*groups[1:], h.tensor()], 1)))
        self.stream.put(h)
        return h.like(groups[0])


class Messages(DepthAttention):
    """Its queries are rows of one of the loop's tables."""

    def __init__(self, last_pass: LastPass, table: str, rows: slice) -> None:
        Op.__init__(self)
        self.last_pass, self.table, self.rows = last_pass, table, rows
        self.saved = last_pass.groups - 1

    @property
    def query(self) -> Tensor:  # type: ignore[override]
        return self.last_pass.get_parameter(self.table)[self.rows]

    def forward(self, x: Stream, *more: Stream) -> Stream:
        return super().forward(self.last_pass.stream.get(x), self.last_pass.sums.get(x))


class MessageGate(Module):
    """`(1 - tanh(forget)) * x + tanh(gain) * message`, with gates that read both."""

    def __init__(self, c: Inkling2LoopConfig) -> None:
        super().__init__()
        d, rank = c.hidden_size, c.loop_gate_rank
        self.norm = GainlessRMSNorm(d, c.rms_norm_eps)
        self.down = ColumnLinear(2 * d, rank, heads=[Heads(1, rank)])
        self.up = ColumnLinear(rank, {"forget": d, "gain": d}, heads=[Heads(1, 2 * d)])

    def forward(self, message: Stream, x: Stream) -> Stream:
        gates = self.up(self.down(self.norm(x).concat(self.norm(message))))
        forget, gain = gates.tensor().float().tanh().chunk(2, 1)
        return x.like((1 - forget) * x.tensor() + gain * message.tensor())


class LoopBlock(Inkling2Block):
    def __init__(self, c: Inkling2LoopConfig, sums: Carry, last_pass: LastPass, i: int) -> None:
        super().__init__(c, sums, i)
        self.first_pass, self.index, self.last_pass = True, i - c.loop().start, last_pass
        self.messages = nn.ModuleList(
            Messages(last_pass, table, slice(n * self.index, n * (self.index + 1)))
            for table, n in (("q", 1), ("kv", 2), ("mlp", 1))
        )
        self.gates = nn.ModuleList(MessageGate(c) for _ in range(4))

    def forward(self, h: Stream) -> Stream:  # type: ignore[override]
        if self.first_pass:
            return super().forward(h)
        if self.index == 0:
            h = self.last_pass.restart(h, self.sums.get(h))
        q, kv, mlp = (messages(h) for messages in self.messages)
        pairs = zip(self.gates, (q, *kv.split(h.shape[1], h.shape[1]), mlp), strict=True)
        return super().forward(h, [partial(gate, message) for gate, message in pairs])


class Inkling2LoopForCausalLM(Inkling2ForCausalLM):
    pass


def weights(c: Inkling2LoopConfig) -> WeightMap:
    loop = c.loop()
    repeats = (c.loop_num_passes - 1) * len(loop)
    places = [i + repeats * (i >= loop.stop) for i in range(c.num_hidden_layers)]
    base = inkling2(c, c.moe_intermediate_size, c.unpadded_vocab_size, places)
    ours = f"blocks.{loop.start}.last_pass" + ".{q,kv,mlp}"
    queries = [
        Stored("model.llm.middle_cycle_cross_pass_{queries,kv_queries,queries}", groups=len(loop)),
        Stored("model.message_input.query", groups=len(loop), stacked=True),
    ]
    gates: dict[str, Any] = {
        f"gates.{n}" + ".{down,forget,gain}": [
            Stored(f"controllers.{published}" + ".{}", weight="_weight"),
            f"{held}_message_gate" + ".{down,forget_gate,message_gate}_proj",
        ]
        for n, (published, held) in enumerate(_GATES)
    }
    return WeightMap(
        base.model | {ours: queries},
        blocks=[base.blocks, "model.layers.{i}"],
        block=base.block | gates,
        ignore=base.ignore,
    )


INKLING2_LOOP = Architecture(
    entry_class=Inkling2LoopForCausalLM,
    config=Inkling2LoopConfig,
    weights=weights,
    model_type="inkling2_loop_text",
    model_types=["inkling2_loop"],
    class_names=["Inkling2LoopForConditionalGeneration"],
    examples=examples.INKLING2_LOOP,
)
