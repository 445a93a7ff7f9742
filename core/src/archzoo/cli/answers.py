"""Showing an answer as it grows: its content on stdout, and its thinking on stderr."""

import sys
from collections.abc import Generator, Mapping
from contextlib import closing, nullcontext, suppress
from typing import Any

from archzoo.api.calls import jobs_of
from archzoo.api.generate import deltas
from archzoo.api.model import Model
from archzoo.api.results import Completion, Delta
from archzoo.cli.ranks import interruptions
from archzoo.cli.terminal import plain, show
from archzoo.engine.sampling import Sampling

_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


def show_answer(
    model: Model,
    prompt: str | list[dict[str, str]],
    sampling: Sampling,
    template_options: Mapping[str, Any],
    interactive: bool = False,
) -> tuple[str, Completion | None]:
    """What went to stdout, and the completion unless Ctrl-C came first."""
    options: dict[str, Any] = {"template_options": template_options} if template_options else {}
    pieces: Generator[str | Delta, None, Completion]
    splits = sampling.skip_special_tokens and not isinstance(prompt, str)
    if splits and model._text.reply_format(template_options, with_tools=False):
        [job] = jobs_of(model._builder, prompt, "any", streaming=True, sampling=sampling, **options)
        pieces = deltas(model._engine, job)
    else:
        pieces = model.stream(prompt, sampling=sampling, **options)
    shown, completion, thinking = list[str](), None, False
    watching = interruptions(model._coordinator) if interactive else nullcontext(lambda: False)
    with closing(pieces), watching as interrupted:
        try:
            while not interrupted():
                piece = next(pieces)
                if isinstance(piece, Delta) and piece.reasoning:
                    thinking = True
                    _show_thinking(piece.reasoning)
                content = piece.content if isinstance(piece, Delta) else str(piece)
                if content:
                    if thinking:
                        thinking = False
                        _show_thinking("\n\n")
                    shown.append(content)
                    show(content, end="")
        except StopIteration as end:
            completion = end.value
    if thinking:
        _show_thinking("\n")
    show("")
    return "".join(shown), completion


def _show_thinking(text: str) -> None:
    before, after = (_DIM, _NORMAL) if sys.stderr.isatty() else ("", "")
    with suppress(OSError):  # a log that is full must not end the work
        print(before + plain(text) + after, end="", file=sys.stderr, flush=True)
