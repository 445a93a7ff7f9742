import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from archzoo import ArchzooError, CausalLM, Module, Stored, WeightMap
from archzoo.layers import Attention, Embedding, Experts, Head, Router
from archzoo.loader.bindings import bind, export
from archzoo.loader.fill import allocate

HIDDEN, HEAD, WIDTH = 6, 2, 5


def blank(groups, ratio, experts, bias):
    block = Module()
    block.attn = Attention(HIDDEN, groups * ratio, kv_heads=groups, head_dim=HEAD, bias=bias)
    block.mlp = Experts(HIDDEN, WIDTH, Router(HIDDEN, experts, 1))
    model = CausalLM(embed=Embedding(7, HIDDEN), blocks=[block], norm=None, head=Head(HIDDEN, 7))
    allocate(model, torch.device("cpu"), torch.float32)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    return model


@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.booleans()),
    order=st.permutations("qkv"),
    packing=st.sampled_from(["apart", "packed", "grouped"]),
    stacking=st.sampled_from(["singly", "stacked", "flat"]),
    transposed=st.booleans(),
)
def test_any_layout_loads_as_written_and_exports_as_read(
    sizes, order, packing, stacking, transposed
):
    groups, ratio, experts, bias = sizes
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    def turned(matrix):
        return matrix.mT if transposed else matrix

    rows = {"q": groups * ratio * HEAD, "k": groups * HEAD, "v": groups * HEAD}
    true = {"weight": {part: random(size, HIDDEN) for part, size in rows.items()}}
    true |= {"bias": {part: random(size) for part, size in rows.items()}} if bias else {}
    gate, up = random(experts, WIDTH, HIDDEN), random(experts, WIDTH, HIDDEN)
    down = random(experts, HIDDEN, WIDTH)
    stored = {"in.weight": random(7, HIDDEN), "out.weight": random(7, HIDDEN)}
    stored |= {"h0.o.weight": random(HIDDEN, rows["q"]), "h0.r.weight": random(experts, HIDDEN)}
    stored |= {"h0.o.bias": random(HIDDEN)} if bias else {}

    turns = groups if packing == "grouped" else 1
    for kind, parts in true.items():
        pieces = [parts[part].chunk(turns)[turn] for turn in range(turns) for part in order]
        for name, tensor in (parts if packing == "apart" else {"qkv": torch.cat(pieces)}).items():
            stored[f"h0.{name}.{kind}"] = turned(tensor) if kind == "weight" else tensor
    for name, stack in ("up_gate", torch.cat([up, gate], 1)), ("down", down):
        if stacking == "singly":
            stored |= {f"h0.{e}.{name}.weight": turned(stack[e]) for e in range(experts)}
        else:
            stored[f"h0.{name}.weight"] = turned(stack).flatten(0, int(stacking == "flat"))

    each = "{e}." if stacking == "singly" else ""
    layout = {"transposed": transposed, "flat": stacking == "flat"}
    weights = WeightMap(
        {"embed": "in", "head": "out"},
        blocks="h{i}",
        block={
            f"attn.{{{','.join(order)}}}": Stored(
                "{}" if packing == "apart" else "qkv", groups=turns, transposed=transposed
            ),
            "attn.o": "o",
            "mlp.router": "r",
            "mlp.{up,gate}": Stored(f"{each}up_gate", **layout),
            "mlp.down": Stored(f"{each}down", **layout),
        },
    )
    model = blank(*sizes)
    for ways in bind(model, weights):
        for binding in ways[0]:
            assert binding.shape() == stored[binding.name].shape
            binding.load(stored[binding.name])

    [block] = model.blocks
    for kind, parts in true.items():
        assert torch.equal(getattr(block.attn.qkv, kind), torch.cat([parts[p] for p in "qkv"]))
    assert torch.equal(block.mlp.gate_up.weight, torch.cat([gate, up], 1))
    assert torch.equal(block.mlp.down.weight, down)
    assert not any(parameter.isnan().any() for parameter in model.parameters())
    torch.testing.assert_close(export(model, weights), stored, atol=0, rtol=0)


@pytest.mark.parametrize(
    "entry",
    [
        *({"{a,b}": "{x,y,z}"}, {"a": "{}"}, {"a": "{x,y}"}, {"{a": "x"}, {"a": "{j}"}, {"a": []}),
        {"a": Stored("x", stacked=True, transposed=True)},
    ],
    ids=str,
)
def test_a_malformed_pattern_is_refused(entry):
    with pytest.raises(ArchzooError, match="weight map"):
        WeightMap({}, blocks="h.{i}", block=entry)
