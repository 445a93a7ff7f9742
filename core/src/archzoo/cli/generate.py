"""`archzoo generate`."""

import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import archzoo
from archzoo.checkpoint.text_files import decode_text
from archzoo.cli import options
from archzoo.cli.loading import Loading, loads_model
from archzoo.cli.option_values import structure, template_options
from archzoo.cli.terminal import report, show_json, stdout_kept_clear
from archzoo.errors import BadRequest

if TYPE_CHECKING:
    from archzoo.distributed.coordinator import Coordinator

_MAX_NEW_TOKENS = (
    "The most tokens to generate. By default 64, or all of a turn or structured output."
)


@loads_model
def generate(
    loading: Loading,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="The text, or - to read stdin.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Many prompts: one a line, or JSON Lines.")
    ] = None,
    prompt_key: Annotated[
        str | None, Option(metavar="KEY", help="The key of the prompt in each JSON object.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="For the results of --prompts. A rerun resumes.")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Send PROMPT as a user's message, through the chat template.")
    ] = False,
    system: options.System = None,
    template_option: options.TemplateOption = None,
    max_new_tokens: Annotated[int | None, Option(metavar="N", help=_MAX_NEW_TOKENS)] = None,
    min_new_tokens: Annotated[
        int | None, Option(metavar="N", help="Ban end tokens until there are this many.")
    ] = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: Annotated[
        float | None, Option(metavar="P", help="Taken off the logit of each generated token.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option(metavar="P", help="The same, for each time that it was generated.")
    ] = None,
    seed: options.Seed = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. Can be repeated.")
    ] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False,
    skip_special_tokens: Annotated[
        bool, Option(help="Leave special tokens out of the text.")
    ] = True,
    json_schema: options.JsonSchema = None,
    regex: options.Regex = None,
    choice: options.Choice = None,
    grammar: options.Grammar = None,
    json: options.Json = False,
) -> None:
    """Continue a prompt, streaming the new text, or a whole file of prompts.

    It is greedy unless --temperature is given.
    """
    sampling = archzoo.Sampling(
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
        skip_special_tokens=skip_special_tokens,
        **structure(json_schema, regex, choice, grammar),
    )
    template = template_options(template_option)
    if prompt is not None and not chat and (system is not None or template):
        raise BadRequest("--system and --template-option need --chat")
    if (prompt is None) == (prompts is None):
        raise BadRequest("give either a PROMPT or --prompts FILE")
    if prompts is None and (output or prompt_key):
        raise BadRequest("--output and --prompt-key need --prompts FILE")
    with suppress(OSError):
        if prompts and output and output.is_file() and output.samefile(prompts):
            raise BadRequest(f"{output} is the file of prompts; choose another --output")
    from archzoo.cli.batch import run_file  # these import torch
    from archzoo.cli.ranks import on_ranks

    if prompt is not None:
        on_ranks(loading, _one, prompt, sampling, chat, system, template, json)
    else:
        defaults = {"system": system, "template_options": template}
        on_ranks(loading, run_file, prompts, prompt_key, sampling, chat, defaults, json, output)


def _one(
    ranks: "Coordinator",
    loading: Loading,
    prompt: str,
    sampling: "archzoo.Sampling",
    chat: bool,
    system: str | None,
    template: dict[str, Any],
    json: bool,
) -> None:
    from archzoo.cli.answers import show_answer
    from archzoo.cli.batch import is_cut

    if prompt == "-":
        prompt = ranks.share("the prompt", "" if ranks.rank else _read_stdin())
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": prompt})
    with loading.load() as model:
        if json:
            with stdout_kept_clear():
                [completion] = (
                    model.chat(messages, sampling=sampling, template_options=template)
                    if chat
                    else model.generate(prompt, sampling=sampling)
                )
            show_json(asdict(completion))
            return
        _, ended = show_answer(model, messages if chat else prompt, sampling, template)
    if ended and ended.finish_reason == "length" and is_cut(sampling, chat):
        count = len(ended.token_ids)
        cause = "--max-new-tokens" if count == sampling.max_new_tokens else "the end of the context"
        report(f"the answer was cut short after {count} tokens by {cause}")


def _read_stdin() -> str:
    try:
        return decode_text(sys.stdin.buffer.read()).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise BadRequest(f"the prompt on stdin is not UTF-8: {error}") from None
