"""`archzoo generate`."""

import hashlib
import sys
from contextlib import nullcontext
from dataclasses import asdict
from json import dumps
from os.path import exists, realpath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import archzoo
from archzoo.cli import options
from archzoo.cli.loading import Loading, loads_model
from archzoo.cli.prompt_files import Entry, read_prompts
from archzoo.cli.terminal import report, show, show_json, stdout_kept_clear

if TYPE_CHECKING:
    from archzoo.distributed.coordinator import Coordinator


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
    max_new_tokens: options.MaxNewTokens = 64,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. Can be repeated.")
    ] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False,
    json: options.Json = False,
) -> None:
    """Continue a prompt, streaming the new text, or a whole file of prompts.

    It is greedy unless --temperature is given.
    """
    sampling = archzoo.Sampling(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
    )
    if (prompt is None) == (prompts is None):
        raise archzoo.ArchzooError("give either a PROMPT or --prompts FILE")
    if prompts is None and (output or prompt_key):
        raise archzoo.ArchzooError("--output and --prompt-key need --prompts FILE")
    from archzoo.cli.ranks import on_ranks  # it imports torch

    if prompt is not None:
        on_ranks(loading, _one, prompt, sampling, chat, json)
    else:
        on_ranks(loading, _many, prompts, prompt_key, sampling, chat, json, output)


def _many(
    ranks: "Coordinator",
    loading: Loading,
    prompts: Path,
    key: str | None,
    sampling: "archzoo.Sampling",
    chat: bool,
    json: bool,
    output: Path | None,
) -> None:
    from archzoo.cli import batch

    def to_stdout(record: batch.Record) -> None:
        if not json:
            print(dumps(record), file=stdout, flush=True)

    read = ranks.share("the prompts", [] if ranks.rank else read_prompts(prompts, key))
    entries, settings = [Entry(*entry) for entry in read], _settings(loading, sampling, chat)
    stdout, nothing = sys.stdout, dict[int, batch.Record]()
    results = batch.results_file(output, entries, settings) if output and not ranks.rank else None
    with results or nullcontext((nothing, to_stdout)) as (done, add), stdout_kept_clear():
        for index in ranks.share("the results so far", list(done)):
            done.setdefault(index, {})
        if done:
            report(f"{output} has {len(done)} of the {len(entries)} results already")
        if len(done) < len(entries):
            with loading.load() as model:
                batch.run(model, entries, sampling, chat, settings, done, add)
    if json:
        show_json([done[index] for index in range(len(entries))])


def _settings(loading: Loading, sampling: "archzoo.Sampling", chat: bool) -> str:
    """A digest of what the results depend on, so that a rerun cannot mix two kinds."""
    sources = [realpath(s) if s and exists(s) else s for s in (loading.source, loading.adapter)]
    names = "revision", "subfolder", "dtype", "quantize", "kv_cache_dtype", "max_length"
    model = sources, *(getattr(loading, name) for name in names)
    stated = model, chat, sampling.model_dump(exclude_defaults=True)
    return hashlib.sha256(dumps(stated).encode()).hexdigest()[:12]


def _one(
    ranks: "Coordinator",
    loading: Loading,
    prompt: str,
    sampling: "archzoo.Sampling",
    chat: bool,
    json: bool,
) -> None:
    if prompt == "-":
        prompt = ranks.share("the prompt", "" if ranks.rank else _read_stdin())
    messages = [{"role": "user", "content": prompt}]
    with loading.load() as model:
        if not json:
            for piece in model.stream(messages if chat else prompt, sampling=sampling):
                show(piece, end="")
            show("")
            return
        with stdout_kept_clear():
            [completion] = (
                model.chat(messages, sampling=sampling)
                if chat
                else model.generate(prompt, sampling=sampling)
            )
    show_json(asdict(completion))


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise archzoo.ArchzooError(f"the prompt on stdin is not UTF-8: {error}") from None
