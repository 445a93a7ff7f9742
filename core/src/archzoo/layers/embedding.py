"""From token ids to the stream, and from the stream to logits."""

import torch
from torch import Tensor

from archzoo.errors import ArchzooError
from archzoo.kernels.specs import Add, Weight
from archzoo.layers.linear import Linear, LowRank
from archzoo.layers.module import Module, parameter
from archzoo.layers.parallel.partition import Partition, Sharder, param_shards, whole_shape
from archzoo.layers.stream import Step, Stream


class Embedding(Module):
    """A table of token vectors, times `scale` as rounded to the model's dtype.

    With `learned_positions`, a second table of that many rows is added; map it as `positions`.
    """

    lora: LowRank | None = None
    """Its `down` has a row for each token."""
    dora_scale: Tensor | None = None
    """DoRA's fp32 factor on each column, applied after the LoRA update."""

    def __init__(
        self, vocab: int, hidden: int, *, scale: float = 1.0, learned_positions: int | None = None
    ) -> None:
        super().__init__()
        self.weight: Weight = parameter(vocab, hidden)
        self.scale = scale
        self.max_positions = learned_positions
        self.positions = None if learned_positions is None else Embedding(learned_positions, hidden)

    @property
    def _vocab(self) -> int:
        return whole_shape(self, "weight")[0]

    @property
    def _hidden(self) -> int:
        return self.weight.shape[1]

    def forward(self, tokens: Stream) -> Stream:
        """`tokens` holds int32 ids [tokens], or [tokens, k] for k rows side by side."""
        step = tokens._step
        scale = torch.tensor(self.scale, dtype=step.dtype, device="cpu").item()
        if len(tokens.shape) == 2:
            if (ids := tokens.tensor()).dtype != torch.int32 or self.positions is not None:
                raise ArchzooError("an Embedding takes int32 ids, and with positions one a token")
            rows = self._rows(Stream(step, (ids.numel(),), ids.flatten()), scale)
            return tokens.like(rows.tensor().reshape(len(ids), -1))
        h = self._rows(tokens, scale)
        if self.positions is None:
            return h
        return h + self.positions(Stream(step, tokens.shape, tokens.positions))

    def extra_repr(self) -> str:
        scale = "" if self.scale == 1 else f", times {self.scale:g}"
        return f"{self._vocab} x {self._hidden}{scale}"

    def _rows(self, tokens: Stream, scale: float = 1.0) -> Stream:
        """The table's own rows, without `self.scale` or positions."""
        step, ids = tokens._step, tokens.tensor()
        if (shard := param_shards(self).get("weight")) is None:
            return tokens.like(self._look_up(step, ids, scale))
        ids = ids - shard.partition.spans[0].whole.start
        held = ids.clamp(0, shard.partition.length - 1)
        rows = self._look_up(step, held, scale).masked_fill_((held != ids)[:, None], 0)
        return tokens.like(shard.partition.group.all_reduce(rows))

    def _look_up(self, step: Step, ids: Tensor, scale: float) -> Tensor:
        rows = step.backend.embed(ids, self.weight, scale, step.dtype)
        if self.lora is None:
            return rows
        low = step.backend.embed(ids, self.lora.down, scale)
        rows = step.backend.out_proj(low, self.lora.up, None, Add(rows))
        return rows if self.dora_scale is None else (rows * self.dora_scale).to(rows.dtype)

    def _shard(self, sharder: Sharder) -> None:
        sharder.parameter(self, "weight", Partition.padded(sharder.group, self._vocab))
        sharder.replicate(self.positions)


class Head(Linear):
    """Logits in fp32: the projection, times `scale`, then `soft_cap * tanh(x / soft_cap)`.

    With `padded_to`, the weight has that many rows, and those past `vocab` give no logits.
    """

    def __init__(
        self,
        hidden: int,
        vocab: int,
        *,
        tied: bool = False,
        bias: bool = False,
        scale: float = 1.0,
        soft_cap: float | None = None,
        padded_to: int | None = None,
    ) -> None:
        super().__init__(hidden, vocab if padded_to is None else padded_to, bias)
        if not 1 <= vocab <= self.outputs:
            raise ArchzooError(f"a head of {self.outputs} rows cannot give {vocab} logits")
        self._padding, self.outputs = self.outputs - vocab, vocab
        if soft_cap is not None and not soft_cap > 0:
            raise ArchzooError(f"the logits' soft cap must be positive, not {soft_cap}")
        self.tied = tied
        self.scale = scale
        self.soft_cap = soft_cap

    def forward(self, x: Stream) -> Tensor:
        logits = self._product(x, fp32=True)
        if (shard := param_shards(self).get("weight")) is not None:
            logits = shard.partition.join(logits)
        if self._padding:
            logits = logits[:, : self.outputs].contiguous()
        if self.soft_cap is not None:
            return logits.mul_(self.scale / self.soft_cap).tanh_().mul_(self.soft_cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def extra_repr(self) -> str:
        scale = "" if self.scale == 1 else f", times {self.scale:g}"
        cap = "" if self.soft_cap is None else f", soft cap {self.soft_cap:g}"
        return super().extra_repr() + ", tied" * self.tied + scale + cap

    def _shard(self, sharder: Sharder) -> None:
        rows = Partition.padded(sharder.group, self.outputs + self._padding)
        for name in "weight", "bias":
            sharder.parameter(self, name, rows)
