"""The base class of every model: embedding, blocks, final norm, head."""

from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from archzoo.errors import ArchzooError
from archzoo.layers.block_inputs import Carry, TokenIds
from archzoo.layers.classifier import Classifier
from archzoo.layers.embedding import Embedding, Head
from archzoo.layers.linear import Linear
from archzoo.layers.module import Module
from archzoo.layers.stateful import StatefulLayer
from archzoo.layers.stream import Stream

MAX_STREAMS = 64
EMBEDDED = -1
"""Where a hook finds the embedding's output. From 0 on, it finds a block's input."""


class CausalLM(nn.Module):
    """An architecture's entry class. A subclass takes its config and passes the parts here.

    `enter` runs on the embedding's output, and `leave` on the last block's, before the final norm.
    With several residual `streams`, blocks pass [tokens, streams * hidden]. Each stream starts as
    a copy of what `enter` returns, and `leave` must make one of them again. If `enter` is a linear
    layer, a stream has the width of its outputs, and `leave` must restore the embedding's.
    """

    _headless = False
    """Set for a checkpoint that was saved without its head."""

    _stage: range | None = None
    """The blocks that this rank runs, under PP."""
    _foreign: frozenset[nn.Module] = frozenset()
    """Modules of other PP stages. They keep their shapes, on the meta device."""

    _device: torch.device
    _dtype: torch.dtype
    """Where the loader put the model, and the dtype that it computes in."""

    def __init__(
        self,
        *,
        embed: Embedding,
        blocks: Iterable[Module],
        norm: Module | None,
        head: Head,
        enter: Module | None = None,
        leave: Module | None = None,
        streams: int = 1,
    ) -> None:
        super().__init__()
        self.embed = embed
        self.enter = enter
        self.blocks = nn.ModuleList(blocks)
        self.leave, self._streams = leave, streams
        self.norm = norm
        self.head = head
        self._classifier: Classifier | None = None
        self._stored_shapes: dict[str, tuple[int, ...]] = {}
        """Of the tensors that it was loaded from, which tell the checkpoint's layout."""
        if not self.blocks:
            raise ArchzooError("a model needs at least one block")
        if type(streams) is not int or not 1 <= streams <= MAX_STREAMS:
            raise ArchzooError(f"there are {streams!r} streams; there can be 1 to {MAX_STREAMS}")
        if streams > 1 and leave is None:
            raise ArchzooError(f"{streams} streams need a `leave` that makes one of them")
        if head.tied:
            if head.weight.shape != embed.weight.shape:
                raise ArchzooError("a tied head must have the embedding's shape")
            head.weight = embed.weight
        for path, layer in self.named_modules():
            if isinstance(layer, StatefulLayer):
                layer._path = path
        first_index: dict[nn.Module, int] = {}
        for index, block in enumerate(self.blocks):
            if first_index.setdefault(block, index) != index and (layers := _stateful([block])):
                raise layers[0]._reuse_error(f"is in a block that is listed again as block {index}")
        self._kv_readers = _kv_readers(self.blocks)
        self._carries = _carries([enter, *self.blocks, leave])

    def forward(self, tokens: Stream) -> Stream:
        """From token ids to the stream before the final norm."""
        h = self._enter(tokens)
        for block in self.blocks:
            h = _run_block(block, h)
        return self._leave(h)

    def logits(self, h: Stream) -> Tensor:
        """From any rows of that stream to fp32 logits."""
        logits: Tensor = nn.Module.__call__(self.head, h if self.norm is None else self.norm(h))
        return logits

    @property
    def _vocab(self) -> int:
        """The ids that a prompt may hold. Those of a head's padding are no tokens."""
        return self.embed._vocab - self.head._padding

    @property
    def _width(self) -> int:
        """Of the stream between blocks."""
        hidden = self.enter.outputs if isinstance(self.enter, Linear) else self.embed._hidden
        return self._streams * hidden

    def _enter(self, tokens: Stream, hook: Callable[[int, Stream], Stream] | None = None) -> Stream:
        """The first block's input."""
        tokens._step.carried[TokenIds] = tokens.tensor()
        h = self.embed(tokens)
        if hook is not None:
            h = hook(EMBEDDED, h)
        if self.enter is not None:
            h = _run_block(self.enter, h)
        return h if self._streams == 1 else h.like(h.tensor().repeat(1, self._streams))

    def _leave(self, h: Stream) -> Stream:
        """From the last block's output to the stream before the final norm."""
        return h if self.leave is None else _run_block(self.leave, h)

    def _shared_kv(self, block: int) -> str | None:
        """Why this block cannot run apart from those before it, if they share a KV cache."""
        for reader, source in self._kv_readers:
            if source < block <= reader:
                return f"block {reader} reads the KV cache of block {source}"
        return None

    def _carried_into(self, block: int) -> list[Carry]:
        """Those that are used before this block, and in it or later."""
        return [carry for carry, (first, last) in self._carries.items() if first < block <= last]

    def _keep(self, stage: range) -> None:
        """Keep one PP stage: these blocks, with the embedding if first and the head if last."""
        local: list[nn.Module | None] = [self.blocks[index] for index in stage]
        for layer, blocks in Counter(_stateful(self.blocks)).items():
            if blocks > 1:  # across stages, no rank would see it run twice
                raise layer._reuse_error(f"is in {blocks} blocks")
        local += [self.embed if stage.start == 0 else self.embed.positions]  # for input vectors
        local += [self.enter] * (stage.start == 0)
        if stage.stop == len(self.blocks):
            local += [self.leave, self.norm, self.head, self._classifier]
        held = {module for part in local if part is not None for module in part.modules()}
        self._stage, self._foreign = stage, frozenset(self.modules()) - held - {self, self.blocks}

    def _run(self, h: Stream, blocks: Iterable[int]) -> Stream:
        for index in blocks:
            h = _run_block(self.blocks[index], h)
        return h

    def _walk(self, tokens: Stream, blocks: range, hook: Callable[[int, Stream], Stream]) -> Stream:
        """As `forward`, over some blocks, with `hook` before the first and after each."""
        h = hook(blocks.start, self._enter(tokens, hook))
        for index in blocks:
            h = hook(index + 1, _run_block(self.blocks[index], h))
        return self._leave(h) if blocks.stop == len(self.blocks) else h


def _stateful(blocks: Iterable[nn.Module]) -> list[StatefulLayer]:
    return [m for block in blocks for m in block.modules() if isinstance(m, StatefulLayer)]


def _kv_readers(blocks: Iterable[nn.Module]) -> list[tuple[int, int]]:
    """For each layer with `kv_from`: its block, and that layer's."""
    homes: dict[StatefulLayer, int] = {}
    pairs = []
    for index, block in enumerate(blocks):
        homes |= dict.fromkeys(layers := _stateful([block]), index)
        for layer in (layer for layer in layers if layer._owner is not layer):
            if layer._owner not in homes:
                raise ArchzooError(f"{layer._path}: kv_from must be in this or an earlier block")
            pairs.append((index, homes[layer._owner]))
    return pairs


def _carries(parts: Iterable[nn.Module | None]) -> dict[Carry, tuple[int, int]]:
    """The first and the last block that has each. `enter` and `leave` count, from -1 on."""
    spans: dict[Carry, tuple[int, int]] = {}
    for index, part in enumerate(parts, -1):
        for module in () if part is None else part.modules():
            if isinstance(module, Carry):
                spans[module] = spans.get(module, (index,))[0], index
    return spans


def _run_block(block: nn.Module, h: Stream) -> Stream:
    result = block(h)
    if not isinstance(result, Stream):
        raise ArchzooError(
            f"{type(block).__name__}.forward returned {type(result).__name__}, not a Stream; "
            "use h.like(tensor)"
        )
    return result
