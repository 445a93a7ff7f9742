"""`archzoo generate`."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from json import dumps
from os.path import exists, realpath
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import archzoo
from archzoo.cli import options
from archzoo.cli.prompt_files import Entry, read_prompts
from archzoo.cli.terminal import report, show, show_json, stdout_kept_clear


def generate(
    source: options.Source,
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

    def load() -> "archzoo.Model":
        return archzoo.load(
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

    if prompt is not None:
        _one(load, _read_stdin() if prompt == "-" else prompt, sampling, chat, json)
    elif prompts is not None:
        sources = [realpath(s) if s and exists(s) else s for s in (source, adapter)]
        model = sources, revision, subfolder, dtype, quantize, kv_cache_dtype, max_length
        stated = model, chat, sampling.model_dump(exclude_defaults=True)
        settings = hashlib.sha256(dumps(stated).encode()).hexdigest()[:12]
        _many(load, read_prompts(prompts, prompt_key), sampling, chat, json, output, settings)


def _many(
    load: Callable[[], "archzoo.Model"],
    entries: list[Entry],
    sampling: "archzoo.Sampling",
    chat: bool,
    json: bool,
    output: Path | None,
    settings: str,
) -> None:
    from archzoo.cli import batch  # it imports torch

    def to_stdout(record: batch.Record) -> None:
        if not json:
            print(dumps(record), file=stdout, flush=True)

    stdout, nothing = sys.stdout, dict[int, batch.Record]()
    results = batch.results_file(output, entries, settings) if output else None
    with results or nullcontext((nothing, to_stdout)) as (done, add), stdout_kept_clear():
        if done:
            report(f"{output} has {len(done)} of the {len(entries)} results already")
        if len(done) < len(entries):
            with load() as model:
                batch.run(model, entries, sampling, chat, settings, done, add)
    if json:
        show_json([done[index] for index in range(len(entries))])


def _one(
    load: Callable[[], "archzoo.Model"],
    prompt: str,
    sampling: "archzoo.Sampling",
    chat: bool,
    json: bool,
) -> None:
    messages = [{"role": "user", "content": prompt}]
    with stdout_kept_clear():
        model = load()
    with model:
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
