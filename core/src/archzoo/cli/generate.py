"""`archzoo generate`."""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import archzoo
from archzoo.cli import options
from archzoo.cli.terminal import show, show_json, stdout_kept_clear


def generate(
    source: options.Source,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text, or - to read stdin.")],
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
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    backend: options.Backend = "auto",
    max_length: options.MaxLength = None,
    cache_tokens: options.CacheTokens = None,
    max_batch_tokens: options.MaxBatchTokens = None,
) -> None:
    """Continue a prompt, streaming the new text.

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
    prompt = _read_stdin() if prompt == "-" else prompt
    messages = [{"role": "user", "content": prompt}]
    with stdout_kept_clear():
        model = archzoo.load(
            source,
            device,
            dtype,
            revision=revision,
            subfolder=subfolder,
            trust_remote_code=trust_remote_code,
            plugin=plugin,
            backend=backend,
            max_length=max_length,
            cache_tokens=cache_tokens,
            max_batch_tokens=max_batch_tokens,
        )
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
