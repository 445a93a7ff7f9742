"""Several residual streams, and `enter` and `leave`, through everything that reaches the stream."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import archzoo
from archzoo import Architecture, ArchzooError, Carry, CausalLM, Config, Module, WeightMap
from archzoo.engine.runner.hooks import AuxHiddenStates
from archzoo.layers import Attention, ColumnLinear, Embedding, Head, RMSNorm

VOCAB, HIDDEN, STREAMS, BLOCKS = 31, 16, 3, 2
WIDE = STREAMS * HIDDEN
TOKENS = [3, 17, 5, 30, 2, 2, 11]


class Enter(Module):
    def __init__(self, carry):
        super().__init__()
        self.norm, self.carry = RMSNorm(HIDDEN, 1e-6), carry

    def forward(self, h):
        self.carry.put(h)
        return self.norm(h)


class Block(Module):
    def __init__(self):
        super().__init__()
        self.read, self.attn = ColumnLinear(WIDE, HIDDEN), Attention(HIDDEN, 2)
        self.write = torch.nn.Parameter(torch.empty(STREAMS, 1))

    def forward(self, h):
        return h + (self.attn(self.read(h)).tensor()[:, None] * self.write).flatten(1)


class Leave(Module):
    def __init__(self, carry):
        super().__init__()
        self.read, self.carry = ColumnLinear(WIDE, HIDDEN), carry

    def forward(self, h):
        return self.read(h) if self.carry is None else self.read(h) + self.carry.get(h)


class StreamsConfig(Config):
    carries: bool = True


class StreamsModel(CausalLM):
    def __init__(self, c):
        carry = Carry(HIDDEN)
        super().__init__(
            embed=Embedding(VOCAB, HIDDEN),
            enter=Enter(carry),
            blocks=[Block() for _ in range(BLOCKS)],
            leave=Leave(carry if c.carries else None),
            norm=None,
            head=Head(HIDDEN, VOCAB),
            streams=STREAMS,
        )


def family():
    ends = {name: name for name in ("embed", "enter.norm", "leave.read", "head")}
    block = {"read": "read", "attn.{q,k,v,o}": "{}", "write": "write"}
    weights = WeightMap(ends, blocks="blocks.{i}", block=block)
    return Architecture(
        entry_class=StreamsModel, config=StreamsConfig, weights=weights, model_type="streams"
    )


def saved(folder, **config):
    shapes = {"embed.weight": (VOCAB, HIDDEN), "head.weight": (VOCAB, HIDDEN)}
    shapes |= {"enter.norm.weight": (HIDDEN,), "leave.read.weight": (HIDDEN, WIDE)}
    for i in range(BLOCKS):
        shapes |= {f"blocks.{i}.{name}.weight": (HIDDEN, HIDDEN) for name in "qkvo"}
        shapes |= {f"blocks.{i}.read.weight": (HIDDEN, WIDE), f"blocks.{i}.write": (STREAMS, 1)}
    draws = torch.Generator().manual_seed(0)
    weights = {n: torch.randn(s, generator=draws) / s[-1] ** 0.5 for n, s in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "streams"} | config))
    return weights


def plain(w, carries=True, edit=None):
    """The input of each block and of `leave`, what `leave` gives, and the logits."""
    embedded = w["embed.weight"][TOKENS]
    h = F.rms_norm(embedded, (HIDDEN,), w["enter.norm.weight"], 1e-6)
    seen = [torch.cat([h] * STREAMS, 1)]
    for i in range(BLOCKS):
        x = seen[-1] @ w[f"blocks.{i}.read.weight"].T
        heads = [(x @ w[f"blocks.{i}.{name}.weight"].T).view(-1, 2, 8) for name in "qkv"]
        y = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in heads), is_causal=True)
        y = y.transpose(0, 1).flatten(1) @ w[f"blocks.{i}.o.weight"].T
        seen.append(seen[-1] + torch.cat([y * gain for gain in w[f"blocks.{i}.write"]], 1))
    left = (seen[-1] if edit is None else edit(seen[-1])) @ w["leave.read.weight"].T
    left = left + embedded * carries
    return torch.stack(seen), left, left @ w["head.weight"].T


def load(folder, **options):
    options |= {"max_length": 32, "cache_tokens": 256, "max_batch_tokens": 4}
    return archzoo.load(folder, "cpu", plugin=family(), **options)


def first_stream_doubled(h, span=None):
    return torch.cat([2 * h[:, :HIDDEN], h[:, HIDDEN:]], 1)


def read_everything(folder, table, options):
    with load(folder, **options) as model:
        found = {
            "logits": model.logits([TOKENS])[0],
            "from vectors": model.logits([table[TOKENS]])[0],
            "hidden states": model.hidden_states([TOKENS])[0],
            "some blocks": model.hidden_states([TOKENS], 1)[0][0],
            "embedding": model.embed([TOKENS], normalize=False)[0],
            "token": torch.tensor(model.generate([TOKENS], 1)[0].token_ids[0]),
        }
        with model.intercept(BLOCKS, first_stream_doubled):
            return found | {"edited": model.logits([TOKENS])[0]}


def everything(weights):
    states, left, logits = plain(weights)
    return {
        "logits": logits,
        "from vectors": logits,
        "hidden states": states,
        "some blocks": states[1],
        "embedding": left[-1],
        "token": logits[-1].argmax(),
        "edited": plain(weights, edit=first_stream_doubled)[2],
    }


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_every_call_reaches_the_streams(tmp_path):
    weights = saved(tmp_path)
    assert_close(read_everything(tmp_path, weights["embed.weight"], {}), everything(weights))


@pytest.mark.slow
@pytest.mark.parametrize("split", ["pipeline_parallel", "tensor_parallel"])
def test_on_two_ranks(tmp_path, local_ranks, split):
    weights = saved(tmp_path)
    arguments = tmp_path, weights["embed.weight"], {split: 2}
    for found in local_ranks.run(read_everything, *arguments, count=2):
        assert_close(found, everything(weights))


@pytest.mark.parametrize("first", range(BLOCKS + 1))
def test_from_block_takes_all_the_streams(tmp_path, first):
    states, _, logits = plain(saved(tmp_path, carries=False), carries=False)
    model = load(tmp_path)
    assert_close(model.logits([states[first]], from_block=first)[0], logits)
    with pytest.raises(archzoo.BadRequest, match=str(WIDE)):
        model.logits([states[first, :, :HIDDEN]], from_block=first)
    saved(tmp_path)
    with pytest.raises(archzoo.Unsupported, match="needs values that are computed before it"):
        load(tmp_path).logits([states[first]], from_block=first)


def test_a_draft_reads_the_streams_before_they_are_merged(tmp_path):
    states, model = plain(saved(tmp_path))[0], load(tmp_path)
    runner = model._engine.runner
    runner.aux_hidden = AuxHiddenStates(runner.model, [1, BLOCKS], 4)
    runner.aux_hidden.allocate()
    model.logits([TOKENS[:4]])
    assert_close(runner.aux_hidden.buffer, torch.cat([states[1, :4], states[BLOCKS, :4]], 1))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"streams": 2}, "2 streams need a `leave`"),
        ({"streams": 0}, "there are 0 streams"),
        ({"streams": 65, "leave": Module()}, "there can be 1 to 64"),
    ],
)
def test_refused(options, cause):
    with pytest.raises(ArchzooError, match=cause):
        CausalLM(embed=Embedding(8, 8), blocks=[Module()], norm=None, head=Head(8, 8), **options)
