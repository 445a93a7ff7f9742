"""The target that a draft is checked with. So simple that its hidden states need no engine."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import ColumnLinear, Embedding, Head

_BLOCKS = 12
"""Enough for a draft's usual choices, such as an early, a middle and a late block, to differ."""


class TargetWeights:
    def __init__(self, vocab: int, hidden: int) -> None:
        generator = torch.Generator().manual_seed(0)

        def draw(rows: int, spread: float) -> Tensor:
            return (torch.randn(rows, hidden, generator=generator) * spread).bfloat16()

        self.embedding, self._head = draw(vocab, 0.5), draw(vocab, hidden**-0.5)
        self._blocks = [draw(hidden, 0.4 * hidden**-0.5) for _ in range(_BLOCKS)]

    def hidden_states(self, ids: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        states = [self.embedding[list(ids)].to(dtype)]
        for weight in self._blocks:
            states.append(states[-1] + states[-1] @ weight.to(dtype).T)
        return states

    def save(self, folder: Path) -> None:
        vocab, hidden = self.embedding.shape
        config = {"model_type": TARGET.model_type, "vocab_size": vocab, "hidden_size": hidden}
        tensors = {f"blocks.{i}.mix.weight": weight for i, weight in enumerate(self._blocks)}
        tensors |= {"embed.weight": self.embedding, "head.weight": self._head}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")


class _Config(Config):
    vocab_size: int
    hidden_size: int


class _Block(Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.mix = ColumnLinear(hidden, hidden)

    def forward(self, h: Stream) -> Stream:
        return h + self.mix(h)


class _Target(CausalLM):
    def __init__(self, c: _Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[_Block(c.hidden_size) for _ in range(_BLOCKS)],
            norm=None,
            head=Head(c.hidden_size, c.vocab_size),
        )


TARGET = Architecture(
    entry_class=_Target,
    config=_Config,
    weights=WeightMap(
        {"embed": "embed", "head": "head"}, blocks="blocks.{i}", block={"mix": "mix"}
    ),
    model_type="draft_target",
)
