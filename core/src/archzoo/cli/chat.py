"""`archzoo chat`."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Annotated

from typer import Option

import archzoo
from archzoo.cli import options
from archzoo.cli.loading import Loading, loads_model
from archzoo.cli.terminal import report, show

if TYPE_CHECKING:
    from archzoo.distributed.coordinator import Coordinator

_CLEAR, _EXIT = "/clear", "/exit"


@loads_model
def chat(
    loading: Loading,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(metavar="N", help="Cut an answer here. By default it finishes its turn.")
    ] = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
) -> None:
    """Talk with a model.

    Enter sends a message, and Alt-Enter starts a new line in it. /clear forgets the conversation,
    Ctrl-C drops a half-typed message or cuts an answer short, and /exit or Ctrl-D leaves.
    From a pipe, each line is a message.

    Sampling follows the checkpoint's generation_config.json, unless options say otherwise.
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
        report("/clear forgets the conversation; /exit or Ctrl-D leaves")
    read, history = input if ranks.rank else _reader(), opening
    while True:
        text = ranks.share("a message", "" if ranks.rank else _next_message(read, interactive))
        if text == _EXIT:
            return
        if text == _CLEAR:
            history = opening
        elif text:
            messages = [*history, {"role": "user", "content": text}]
            try:
                pieces = model.stream(messages, sampling=sampling)
                answer, completion = show_answer(pieces, ranks, interactive)
            except archzoo.ArchzooError as error:
                if not interactive:
                    raise
                ranks.check()  # no later turn could work
                report(error)
            else:
                _mark_if_cut(completion, sampling)
                history = [*messages, {"role": "assistant", "content": answer}]


def _reader() -> Callable[[str], str]:
    if not (sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty())):
        return input
    from archzoo.cli.line_editor import line_editor

    return line_editor({_CLEAR, _EXIT})


def _next_message(read: Callable[[str], str], interactive: bool) -> str:
    """Empty if there is nothing to send. Several lines keep the indentation of the first."""
    try:
        text = read("> " if interactive else "").removeprefix("\ufeff").rstrip().lstrip("\n")
    except UnicodeDecodeError as error:
        raise archzoo.BadRequest(f"cannot read stdin: {error}") from None
    except (EOFError, KeyboardInterrupt) as ending:
        if interactive and read is input:
            show("")
        if isinstance(ending, EOFError):
            return _EXIT
        if not interactive:
            raise
        return ""
    return text if "\n" in text else text.lstrip()


def show_answer(
    pieces: Generator[str, None, "archzoo.Completion"], ranks: "Coordinator", interactive: bool
) -> tuple[str, "archzoo.Completion | None"]:
    """The text that was shown, and its completion unless Ctrl-C came first."""
    from archzoo.cli.ranks import interruptions

    shown, completion, never = list[str](), None, nullcontext(lambda: False)
    with closing(pieces), interruptions(ranks) if interactive else never as interrupted:
        try:
            while not interrupted():
                shown.append(next(pieces))
                show(shown[-1], end="")
        except StopIteration as end:
            completion = end.value
    show("")
    return "".join(shown), completion


def _mark_if_cut(completion: "archzoo.Completion | None", sampling: "archzoo.Sampling") -> None:
    if completion is None:
        report("the answer was cut short by Ctrl-C")
    elif completion.finish_reason == "length":
        count, limited = len(completion.token_ids), "max_new_tokens" in sampling.model_fields_set
        at_limit = limited and count == sampling.max_new_tokens
        cause = "--max-new-tokens" if at_limit else "the end of the context; /clear starts afresh"
        report(f"the answer was cut short after {count} tokens by {cause}")
