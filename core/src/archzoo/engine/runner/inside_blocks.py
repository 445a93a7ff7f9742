"""Reading and editing what happens inside blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from archzoo.engine.request import Site
from archzoo.engine.scheduler import Chunk
from archzoo.errors import Unsupported
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stream import Stream, probed
from archzoo.layers.sublayers import sublayer

Edit = Callable[[Site, Stream], Stream]


def with_probes(tokens: Stream, chunks: Sequence[Chunk]) -> Stream:
    """The same tokens, in a step whose layers show their work to the requests' probes."""

    def probe(layer: nn.Module, value: Callable[[], Any]) -> None:
        row, made = 0, None
        for seq, start, end, _ in chunks:
            rows = slice(row, row := row + end - start)
            if (take := seq.request.probes.get(layer)) is not None and not seq.done:
                take(start, rows, made := made or value())

    if not any(chunk.seq.request.probes for chunk in chunks):
        return tokens
    return probed(tokens, probe)


@contextmanager
def sublayer_hooks(model: CausalLM, chunks: Sequence[Chunk], edit: Edit) -> Iterator[None]:
    """Meanwhile, `edit` gets the output of each sub-layer that a request has hooks for."""
    sites = {site for chunk in chunks for site in chunk.seq.request.hooks}
    with ExitStack() as hooks:
        for site in (site for site in sites if isinstance(site, tuple)):
            block = model.blocks[site[0]]
            terms = sublayer(block, site[1])
            total = _Sum(len(terms), partial(edit, site), partial(_refuse, chunks, site, block))
            for term in terms:
                hooks.enter_context(term.register_forward_hook(total.add))
            hooks.enter_context(block.register_forward_hook(total.check))
        yield


class _Sum:
    """A sub-layer of one module or several. The last one's output carries the whole edit."""

    def __init__(
        self, terms: int, edit: Callable[[Stream], Stream], refuse: Callable[[], None]
    ) -> None:
        self._terms, self._edit, self._refuse = terms, edit, refuse
        self._calls: list[tuple[Any, Tensor]] = []

    def add(self, module: nn.Module, inputs: tuple[Any, ...], output: object) -> object:
        if not isinstance(output, Stream):
            self._refuse()
            return output
        self._calls.append((inputs[:1], own := output.tensor()))
        if self._terms == 1:
            return self._edit(output)
        if any(x != inputs[:1] or y.shape != own.shape for x, y in self._calls):
            self._refuse()
        elif len(self._calls) == self._terms:
            total = output.like(sum((y.float() for _, y in self._calls[:-1]), own.float()))
            output = output.like(own + (self._edit(total).tensor().float() - total.tensor()))
        return _Term(output, self._refuse)

    def check(self, *_: object) -> None:
        if len(self._calls) != self._terms:
            self._refuse()
        self._calls.clear()


class _Term(Stream):
    """One of several outputs. If the block does anything but add it, their sum means nothing."""

    def __init__(self, output: Stream, refuse: Callable[[], None]) -> None:
        super().__init__(output._step, output.shape)
        self._output, self._refuse = output, refuse

    def __add__(self, other: Stream | Tensor | float) -> Stream:
        return self._output + other

    def _added_to(self, other: Stream) -> Stream:
        return other + self._output

    def _resolve(self) -> Tensor:
        self._refuse()
        return self._output.tensor()


def _refuse(chunks: Sequence[Chunk], site: tuple[int, str], block: nn.Module) -> None:
    """Only the requests that asked fail. The step goes on for the others."""
    error = Unsupported(
        f"the {site[1]} of block {site[0]} has no one output: {type(block).__name__} does not "
        "just run its modules once, on one input, and add what they return"
    )
    for seq, *_ in chunks:
        if site in seq.request.hooks and seq.error is None:
            seq.fail(error)
