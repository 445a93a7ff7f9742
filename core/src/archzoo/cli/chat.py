"""`archzoo chat`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import archzoo
from archzoo.cli import options
from archzoo.cli.loading import Loading, loads_model
from archzoo.cli.option_values import structure, template_options
from archzoo.cli.terminal import report, show

if TYPE_CHECKING:
    from archzoo.distributed.coordinator import Coordinator

_CLEAR, _EXIT = "/clear", "/exit"


@loads_model
def chat(
    loading: Loading,
    system: options.System = None,
    template_option: options.TemplateOption = None,
    max_new_tokens: Annotated[
        int | None, Option(metavar="N", help="Cut an answer here. By default it finishes its turn.")
    ] = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    json_schema: options.JsonSchema = None,
    regex: options.Regex = None,
    choice: options.Choice = None,
    grammar: options.Grammar = None,
) -> None:
    """Talk with a model.

    Enter sends a message, and Alt-Enter starts a new line in it. /clear forgets the conversation,
    Ctrl-C drops a half-typed message or cuts an answer short, and /exit or Ctrl-D leaves.
    From a pipe, each line is a message. Thinking goes to stderr, and not into the history.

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
        **structure(json_schema, regex, choice, grammar),
    )
    from archzoo.cli.ranks import on_ranks  # it imports torch

    on_ranks(loading, _chat, system, template_options(template_option), asked)


def _chat(
    _: "Coordinator",
    loading: Loading,
    system: str | None,
    template: dict[str, Any],
    asked: "archzoo.Sampling",
) -> None:
    with loading.load() as model:
        chosen = model.sampling_defaults | asked.model_dump(exclude_unset=True)
        opening = [] if system is None else [{"role": "system", "content": system}]
        _converse(model, opening, template, archzoo.Sampling(**chosen))


def _converse(
    model: "archzoo.Model",
    opening: list[dict[str, str]],
    template: dict[str, Any],
    sampling: "archzoo.Sampling",
) -> None:
    """At a terminal, an error or Ctrl-C ends only one turn. From a pipe, it ends the command."""
    from archzoo.cli.answers import show_answer  # it imports torch

    if "chat_template" not in template:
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
                answer, completion = show_answer(model, messages, sampling, template, interactive)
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


def _mark_if_cut(completion: "archzoo.Completion | None", sampling: "archzoo.Sampling") -> None:
    if completion is None:
        report("the answer was cut short by Ctrl-C")
    elif completion.finish_reason == "length":
        count, limited = len(completion.token_ids), "max_new_tokens" in sampling.model_fields_set
        at_limit = limited and count == sampling.max_new_tokens
        cause = "--max-new-tokens" if at_limit else "the end of the context; /clear starts afresh"
        report(f"the answer was cut short after {count} tokens by {cause}")
