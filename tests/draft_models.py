"""Drafts for tiny targets, with EAGLE-3 written out in plain torch, and a view of their rounds."""

import copy
import json
import random
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import archzoo
import tiny_models
from archzoo.testing import poison_cache

TARGET = {"vocab_size": 40, "num_hidden_layers": 4}
LAYERS = [1, 2, 4]


def save_target(folder, **config):
    """Tamer than the other tiny models, so that a draft can learn it in seconds."""
    model = tiny_models.build(**TARGET | config)
    model.model.embed_tokens.weight.mul_(6)
    for block in model.model.layers:
        block.self_attn.q_proj.weight.mul_(0.3)
    model.save_pretrained(folder)
    return model


def save_near(folder, target, tokenizer=None, noise=0.1, vocab=None):
    """The target, disturbed so that the two agree only at times."""
    model = copy.deepcopy(target)
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.mul_(1 + noise * torch.randn(weight.shape, generator=generator))
    if vocab is not None:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    model.save_pretrained(folder)
    if tokenizer is not None:
        tiny_models.save_tokenizer(folder, tokenizer)
    return model


def streams_of(target, ids):
    """For a batch: the logits, and what enters each block and the final norm."""
    seen = []
    with target.model.norm.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        out = target(ids, output_hidden_states=True)
    return out.logits, [*out.hidden_states[:-1], *seen]


class Eagle(nn.Module):
    """Its parameters have the names of the first EAGLE-3 checkpoints."""

    def __init__(self, target, kept, heads=2, inner=128):
        super().__init__()
        d, self.heads, self.inner = target.config.hidden_size, heads, inner
        self.table, self.kept = target.model.embed_tokens.weight.detach(), kept

        def linears(**sizes):
            return nn.ModuleDict({f"{k}_proj": nn.Linear(*v, False) for k, v in sizes.items()})

        self.fc, self.lm_head = nn.Linear(3 * d, d, False), nn.Linear(d, len(kept), False)
        self.norm = nn.RMSNorm(d, 1e-6)
        norms = "input_layernorm", "hidden_norm", "post_attention_layernorm"
        self.midlayer = nn.ModuleDict({name: nn.RMSNorm(d, 1e-6) for name in norms})
        self.midlayer["self_attn"] = linears(q=(2 * d, d), k=(2 * d, d), v=(2 * d, d), o=(d, d))
        self.midlayer["mlp"] = linears(gate=(d, inner), up=(d, inner), down=(inner, d))

    def forward(self, state, following):
        """States [batch, length, width] and the tokens after them, to the stream before `norm`."""
        m, attn, mlp = self.midlayer, self.midlayer.self_attn, self.midlayer.mlp
        x = torch.cat([m.input_layernorm(self.table[following]), m.hidden_norm(state)], -1)
        q, k, v = (
            attn[f"{name}_proj"](x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for name in "qkv"
        )
        half = q.shape[-1] // 2
        angles = torch.arange(q.shape[2])[:, None] * 1e4 ** (-torch.arange(half) / half)
        cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
        q, k = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = state + attn.o_proj(mixed.transpose(1, 2).flatten(2))
        x = m.post_attention_layernorm(h)
        return h + mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))

    @torch.no_grad()
    def logits(self, target, tokens, proposed):
        """Over the target's ids, for each token proposed to follow `tokens`; with no cache."""
        _, streams = streams_of(target, torch.tensor([tokens[:-1]]))
        state, rows = self.fc(torch.cat([streams[i] for i in LAYERS], -1)), []
        for count in range(len(proposed)):
            h = self(state, torch.tensor([tokens[1:] + proposed[:count]]))[:, -1:]
            state = torch.cat([state, h], 1)
            rows.append(self.lm_head(self.norm(h))[0, 0])
        wide = torch.full((len(rows), len(self.table)), -torch.inf)
        wide[:, self.kept] = torch.stack(rows)
        return wide

    def save(self, folder, **changes):
        folder.mkdir(exist_ok=True)
        vocab, hidden = self.table.shape
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": vocab,
            "draft_vocab_size": len(self.kept),
            "hidden_size": hidden,
            "intermediate_size": self.inner,
            "num_hidden_layers": 1,
            "num_attention_heads": self.heads,
            "eagle_aux_hidden_state_layer_ids": LAYERS,
        }
        (folder / "config.json").write_text(json.dumps(config | changes))
        maps = {
            "d2t": self.kept - torch.arange(len(self.kept)),
            "t2d": torch.isin(torch.arange(vocab), self.kept),
        }
        save_file(self.state_dict() | maps, folder / "model.safetensors")
        return folder


def train_eagle(target, steps=250):
    """It learns the target's next token on random text, and lacks a few of the target's tokens."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        vocab = target.config.vocab_size
        draft = Eagle(target, torch.tensor([i for i in range(vocab) if i % 10 != 3]))
        ids = torch.randint(vocab, (384, 24))
        logits, streams = streams_of(target, ids)
        read = torch.cat([streams[i] for i in LAYERS], -1)[:, :-1]
        wanted = (3 * logits[:, 1:, draft.kept]).softmax(-1)
        optimiser = torch.optim.Adam(draft.parameters(), 1e-2, fused=True)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = 1e-2 * (1 - step / steps)
            rows = torch.randint(len(ids), (16,))
            guess = draft.lm_head(draft.norm(draft(draft.fc(read[rows]), ids[rows, 1:])))
            optimiser.zero_grad()
            F.cross_entropy(guess.flatten(0, 1), wanted[rows].flatten(0, 1)).backward()
            optimiser.step()
    return draft.requires_grad_(False)


class Round(NamedTuple):
    tokens: list[int]
    proposed: list[int]
    logits: torch.Tensor | None
    """The draft's, for each proposed token. Graphs hide them."""


@contextmanager
def rounds_of(model):
    """What the draft proposed for each request in each round."""
    runner, rounds, logits = model._engine.runner, [], {}
    sample, launch = runner.backend.sample, runner.launch

    def sampling(rows, draw, truncate, out):
        if runner.graphs is None:
            logits.update(enumerate(rows.clone(), out.storage_offset()))
        sample(rows, draw, truncate, out)

    def verifying(plan):
        for seq in (seq for seq, rows in Counter(c.seq for c in plan.decodes).items() if rows > 1):
            own = torch.stack([logits[i] for i in seq.unread]) if seq.unread[0] in logits else None
            rounds.append(
                Round(seq.tokens.tolist(), runner.sampler.sampled[seq.unread].tolist(), own)
            )
        return launch(plan)

    with (
        patch.object(runner.backend, "sample", sampling),
        patch.object(runner, "launch", verifying),
    ):
        yield rounds


def poison(model):
    """A slot that is read before it is written then shows."""
    poison_cache(model)
    return model


def insistent(model):
    """Its draft never backs off."""
    model._engine.loop.backoff.enabled = False
    return model


def acceptance(completions):
    return sum(c.accepted_tokens for c in completions) / sum(c.drafted_tokens for c in completions)


def prompts_of(*lengths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(TARGET["vocab_size"]) for _ in range(length)] for length in lengths]


class Pair(NamedTuple):
    """A target, with a draft of each kind: "model" and "eagle"."""

    folder: object
    target: object
    near: object
    eagle: object

    def load(self, kind=None, backs_off=False, **options):
        draft = kind if kind in (None, "ngram") else self.folder / kind
        options = {"device": "cpu", "cache_tokens": 4096, "draft": draft} | options
        model = poison(archzoo.load(self.folder / "target", **options))
        return model if backs_off or not options["draft"] else insistent(model)

    def draft_logits(self, kind, tokens, proposed):
        if kind == "eagle":
            return self.eagle.logits(self.target, tokens, proposed)
        return tiny_models.logits_of(self.near, tokens + proposed[:-1])[len(tokens) - 1 :]

    def assert_proposes(self, kind, rounds, sample=25):
        """Where graphs hide the logits, the proposals must be greedy ones."""
        assert rounds
        for tokens, proposed, logits in random.Random(0).sample(rounds, min(sample, len(rounds))):
            expected = self.draft_logits(kind, tokens, proposed)
            if logits is None:
                logits, expected = expected[range(len(proposed)), proposed], expected.amax(-1)
            torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)
        assert not any(own.logits is not None and own.logits.isnan().any() for own in rounds)


def save_pair(folder):
    target = save_target(folder / "target")
    eagle = train_eagle(target)
    eagle.save(folder / "eagle")
    return Pair(folder, target, save_near(folder / "model", target), eagle)
