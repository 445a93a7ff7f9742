"""`archzoo chat`."""

import sys
from collections.abc import Generator
from contextlib import closing, suppress
from importlib import import_module
from typing import Annotated

from typer import Option

import archzoo
from archzoo.cli import options
from archzoo.cli.terminal import report, show, stdout_kept_clear


def chat(
    source: options.Source,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_new_tokens: options.MaxNewTokens = 1024,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    trust_remote_code: options.TrustRemoteCode = False,
    plugin: options.Plugin = None,
    adapter: options.Adapter = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    backend: options.Backend = "auto",
    quantize: options.Quantize = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    deterministic: options.Deterministic = False,
    max_length: options.MaxLength = None,
    cache_tokens: options.CacheTokens = None,
    max_batch_tokens: options.MaxBatchTokens = None,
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
    with stdout_kept_clear():
        model = archzoo.load(
            source,
            device,
            dtype,
            revision=revision,
            subfolder=subfolder,
            trust_remote_code=trust_remote_code,
            plugin=plugin,
            adapter=adapter,
            backend=backend,
            quantize=quantize,
            kv_cache_dtype=kv_cache_dtype,
            deterministic=deterministic,
            max_length=max_length,
            cache_tokens=cache_tokens,
            max_batch_tokens=max_batch_tokens,
        )
    with model:
        chosen = model.sampling_defaults | asked.model_dump(exclude_unset=True)
        opening = [] if system is None else [{"role": "system", "content": system}]
        _converse(model, opening, archzoo.Sampling(**chosen))


def _converse(
    model: "archzoo.Model", opening: list[dict[str, str]], sampling: "archzoo.Sampling"
) -> None:
    """At a terminal, an error or Ctrl-C ends only one turn. From a pipe, it ends the command."""
    model._text.require_template()
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import_module("readline")  # gives input() editing and history
        report("/clear forgets the conversation; /exit or Ctrl-D leaves")
    history = opening
    while (line := _next_line(interactive)) != "/exit":
        if line == "/clear":
            history = opening
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                answer = _show_answer(model.stream(messages, sampling=sampling), interactive)
            except archzoo.ArchzooError as error:
                if not interactive:
                    raise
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


def _show_answer(pieces: Generator[str, None, None], interactive: bool) -> str:
    answer = ""
    with closing(pieces), suppress(*[KeyboardInterrupt] * interactive):
        for piece in pieces:
            answer += piece
            show(piece, end="")
    show("")
    return answer
