"""`archzoo chat`."""

import sys
from collections.abc import Generator
from contextlib import closing, nullcontext, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

from typer import Option

import archzoo
from archzoo.cli import options
from archzoo.cli.loading import Loading, loads_model
from archzoo.cli.terminal import report, show

if TYPE_CHECKING:
    from archzoo.distributed.coordinator import Coordinator


@loads_model
def chat(
    loading: Loading,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_new_tokens: options.MaxNewTokens = 1024,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
) -> None:
    """Talk with a model, one line a message.

    Sampling follows the checkpoint's generation_config.json, unless options say otherwise.
    /clear forgets the conversation, Ctrl-C cuts an answer short, and /exit or Ctrl-D leaves.
    """
    asked = archzoo.Sampling(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    from archzoo.cli.ranks import on_ranks  # it imports torch

    on_ranks(loading, _chat, system, asked)


def _chat(
    _: "Coordinator", loading: Loading, system: str | None, asked: "archzoo.Sampling"
) -> None:
    with loading.load() as model:
        chosen = model.sampling_defaults | asked.model_dump(exclude_unset=True)
        opening = [] if system is None else [{"role": "system", "content": system}]
        _converse(model, opening, archzoo.Sampling(**chosen))


def _converse(
    model: "archzoo.Model", opening: list[dict[str, str]], sampling: "archzoo.Sampling"
) -> None:
    """At a terminal, an error or Ctrl-C ends only one turn. From a pipe, it ends the command."""
    model._text.require_template()
    ranks = model._coordinator
    interactive = ranks.share("the kind of input", not ranks.rank and sys.stdin.isatty())
    if interactive:
        with suppress(ImportError):
            import_module("readline")  # gives input() editing and history
        report("/clear forgets the conversation; /exit or Ctrl-D leaves")
    history = opening
    while (line := ranks.share("a line", "" if ranks.rank else _next_line(interactive))) != "/exit":
        if line == "/clear":
            history = opening
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                pieces = model.stream(messages, sampling=sampling)
                answer = _show_answer(pieces, ranks, interactive)
            except archzoo.ArchzooError as error:
                if not interactive:
                    raise
                ranks.check()  # no later turn could work
                report(error)
            else:
                history = [*messages, {"role": "assistant", "content": answer}]


def _next_line(interactive: bool) -> str:
    try:
        return input("> " if interactive else "").strip()
    except UnicodeDecodeError as error:
        raise archzoo.ArchzooError(f"cannot read stdin: {error}") from None
    except EOFError:
        if interactive:
            show("")
        return "/exit"


def _show_answer(
    pieces: Generator[str, None, None], ranks: "Coordinator", interactive: bool
) -> str:
    from archzoo.cli.ranks import interruptions

    answer, never = "", nullcontext(lambda: False)
    with closing(pieces), interruptions(ranks) if interactive else never as interrupted:
        for piece in pieces:
            answer += piece
            show(piece, end="")
            if interrupted():
                break
    show("")
    return answer
