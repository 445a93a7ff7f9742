"""Recurrent state under the suite: mutants, what the scenarios reach, and an author's own layer."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import archzoo
from archzoo import Architecture, CausalLM, Config, Module, WeightMap
from archzoo.engine.kv_cache.state_slots import StateSlots
from archzoo.engine.scheduler import Scheduler
from archzoo.kernels.reference import recurrent
from archzoo.layers import Embedding, Head
from archzoo_conformance import Plain
from archzoo_conformance.checks import engine
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.oracles import select
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

ENGINE = "prefill", "decode", "chunked", "ragged", "prefix"


def first_example(name):
    architecture = archzoo.architectures()[name]
    return replace(architecture, examples=architecture.examples[:1])


def wrapping(patch, owner, name, wrapper):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args: wrapper(original, *args))


def carried_into_the_next_request(patch):
    """Memory starts as zeros, as in an engine that never resets it."""

    def stale(original, scan, inputs, memory, batch):
        for held in memory:
            held.nan_to_num_(0.0)
        host = batch.host
        fresh = (host.states_in < 0) & (host.row_starts[1:] - host.row_starts[:-1] == 1)
        host.states_in[fresh] = host.states_out[fresh]
        return original(scan, inputs, memory, batch)

    wrapping(patch, recurrent, "by_sequence", stale)


def convolution_forgets_between_chunks(patch):
    wrapping(
        patch, recurrent, "_convolve", lambda f, spec, x, past: f(spec, x, past * (len(x) == 1))
    )


def taps_reversed(patch):
    def flipped(original, spec, *rest):
        return original(spec._replace(weight=spec.weight.flip(-1)), *rest)

    wrapping(patch, recurrent, "_convolve", flipped)


def decay_dropped(name):
    return lambda patch: wrapping(patch, recurrent, name, lambda f, *a: f(*a[:-1], 0 * a[-1]))


def saved_state_overwritten(patch):
    def in_place(original, states, seq):
        original(states, seq)
        if seq.state_in >= 0 and seq.state_out == seq.state:
            seq.state_out = seq.state_in
            states._read[:] = [slot for slot in states._read if slot != seq.state_in]

    wrapping(patch, StateSlots, "advance", in_place)


def unwritten_state_read(patch):
    def unreset(original, states, seq):
        original(states, seq)
        seq.state_in = seq.state_in if seq.state_in >= 0 else seq.state_out

    wrapping(patch, StateSlots, "advance", unreset)


DELTA, CONV = ("qwen3_5_text", "delta"), ("lfm2", "mixer")
MUTANTS = {
    "delta state carried on": (DELTA, carried_into_the_next_request, "ragged", "position 0:"),
    "conv state carried on": (CONV, carried_into_the_next_request, "ragged", "position 0:"),
    "conv state dropped": (CONV, convolution_forgets_between_chunks, "chunked", "until position"),
    "taps reversed": (CONV, taps_reversed, "prefill", "position 0:"),
    "decay dropped": (DELTA, decay_dropped("_one_chunk"), "prefill", "position 0 only"),
    "decay dropped in decoding": (DELTA, decay_dropped("_one_token"), "decode", "until position"),
    "saved state overwritten": (DELTA, saved_state_overwritten, "prefix", "cached prefix"),
    "unwritten state read": (DELTA, unwritten_state_read, "prefill", "NaN"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_is_caught_and_placed(name, results, monkeypatch):
    (family, module), mutate, check, hint = MUTANTS[name]
    mutate(monkeypatch)
    [found] = results(first_example(family), check)
    assert found.status == "failed", found
    where = found.first_divergence
    assert (where.block, where.part, where.module) == (0, "attention", module), found
    assert hint in where.hint


def test_the_scenarios_reach_every_way_in_which_a_state_moves(monkeypatch):
    seen, written, started = set(), {}, set()

    def watch(original, scheduler, *args):
        plan = original(scheduler, *args)
        for kind, chunks in zip(("decode", "prompt"), plan, strict=True):
            for seq, start, end, _ in chunks:
                source, target = seq.state_in, seq.state_out
                if (start, end) == (0, 1) and target in written:
                    seen.add("one token in a used slot")
                if source >= 0 and written[source][0] is not seq:
                    seen.add(f"goes on from another's {written[source][1]}")
                if source >= 0 and source != target:
                    seen.add(f"a {kind} changes slot")
                if seq in started and kind == "prompt" and end > seq.prompt_length:
                    seen.add("preempted")
                written[target] = seq, kind
                started.add(seq)
        return plan

    wrapping(monkeypatch, Scheduler, "plan", watch)
    architecture = first_example("lfm2")
    with TinyCheckpoint(architecture, architecture.examples[0], seed=0) as tiny:
        for check in "ragged", "prefix":
            written.clear()
            assert engine.run(check, tiny, PLAIN).status == "passed"
    assert seen == {
        "one token in a used slot",
        "goes on from another's prompt",
        "goes on from another's decode",
        "a decode changes slot",
        "a prompt changes slot",
        "preempted",
    }


def test_the_deterministic_check_sees_a_scan_over_whole_chunks(results, monkeypatch):
    family = first_example("qwen3_5_text")
    assert [found.status for found in results(family, "deterministic")] == ["passed"]
    monkeypatch.setattr(recurrent, "by_token", lambda scan, streams: scan)
    assert [found.status for found in results(family, "deterministic")] == ["failed"]


@pytest.mark.slow
def test_a_kernel_that_only_claims_to_be_deterministic_fails(results, monkeypatch):
    from archzoo_nemotron.mamba2 import SelectiveScan

    def chunked(layer, *args):
        return right(layer, *args[:-1], args[-1]._replace(deterministic=False))

    right, family = SelectiveScan.kernel, first_example("nemotron_h")
    assert next(results(family, "kernels")).status == "passed"
    monkeypatch.setattr(SelectiveScan, "kernel", chunked)
    assert "its bits depend on the chunks" in next(results(family, "kernels")).reason


class Unrolled(Plain):
    """The guide's layer with no loop: each row is a weighted sum of all the earlier values."""

    def blocks(self):
        return 2

    def embed(self, ids):
        return self.weight("embed.weight")[ids]

    def block(self, h, index):
        return h + self.attention(h, f"layers.{index}")

    def attention(self, x, name):
        gates = F.linear(x, self.weight(f"{name}.gate.weight")) + self.weight(
            f"{name}.average.bias"
        )
        new = torch.sigmoid(-gates) * F.linear(x, self.weight(f"{name}.value.weight"))
        logs = F.logsigmoid(gates.double()).cumsum(0).T
        kept = (logs[:, :, None] - logs[:, None, :]).exp().tril().to(x.dtype)
        return F.linear(torch.einsum("cts,sc->tc", kept, new), self.weight(f"{name}.out.weight"))

    def head(self, h):
        return F.linear(h, self.weight("head.weight"))


def test_the_guides_own_layer_passes_in_a_model_with_no_attention(results, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/authors.md").read_text()
    names = {}
    exec(re.search(r"## A layer with state.*?```python\n(.*?)```", guide, re.S)[1], names)

    class Block(Module):
        def __init__(self):
            super().__init__()
            self.gru = names["MinGRU"](32)

        def forward(self, h):
            return h + self.gru(h)

    class GruForCausalLM(CausalLM):
        def __init__(self, config):
            embed = Embedding(97, 32)
            super().__init__(embed=embed, blocks=[Block(), Block()], norm=None, head=Head(32, 97))

    weights = WeightMap(
        {"embed": "embed", "head": "head"},
        blocks="layers.{i}",
        block={"gru.{value,gate,average,out}": "{}"},
    )
    monkeypatch.setattr(select, "_import", lambda path: (Unrolled, []))
    architecture = Architecture(
        entry_class=GruForCausalLM,
        config=Config,
        weights=weights,
        model_type="gru",
        examples=[{}],
        reference="guide:Unrolled",
    )
    found = list(results(architecture, *ENGINE))
    assert [result.status for result in found] == ["passed"] * len(ENGINE), found
    # With no norm the logits are small, and the suite's bound is absolute.
    assert max(result.measures.median_relative_error for result in found) < 1e-5
