"""`archzoo generate --prompts`: a line of JSON for each result, and picking up after a stop."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from archzoo.api.generate import as_completed, jobs_for, max_new_tokens
from archzoo.api.model import Model
from archzoo.api.requests import Input
from archzoo.cli.prompt_files import Entry, is_conversation
from archzoo.cli.terminal import report
from archzoo.engine.sampling import Sampling
from archzoo.errors import ArchzooError

Record = dict[str, Any]
_OPENING = b'{"index": '


@contextmanager
def results_file(
    path: Path, entries: Sequence[Entry], settings: str
) -> Iterator[tuple[dict[int, Record], Callable[[Record], None]]]:
    """The results that a file holds already, and a function that adds one."""

    def add(record: Record) -> None:
        try:
            file.write(json.dumps(record).encode() + b"\n")
            file.flush()
        except OSError as error:
            raise ArchzooError(f"cannot write to {path}: {error.strerror}") from None

    try:
        file = path.open("a+b")
    except OSError as error:
        raise ArchzooError(f"cannot write to {path}: {error}") from None
    try:
        _lock(path, file.fileno())
        file.seek(0)
        data = file.read(path.stat().st_size)
        *lines, last = data.split(b"\n")
        if not (last.startswith(_OPENING) or _OPENING.startswith(last)):
            lines.append(b"not ours")
        done = _earlier(path, lines, entries, settings)
        if last:  # cut short by a kill
            file.truncate(len(data) - len(last))
        yield done, add
    finally:
        with suppress(OSError):  # `add` has reported it
            file.close()


def run(
    model: Model,
    entries: Sequence[Entry],
    sampling: Sampling,
    chat: bool,
    settings: str,
    done: dict[int, Record],
    add: Callable[[Record], None],
) -> None:
    """Generate for the entries that `done` lacks. All are checked before any is run."""
    inputs = [_input(model, entry, sampling, chat) for entry in entries]
    # Finished entries count too, so that a repeated prompt gets the same seed after a resume.
    jobs = jobs_for(model._parts.builder, inputs, [sampling] * len(inputs))
    jobs = [job for index, job in enumerate(jobs) if index not in done]
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    live = console.is_terminal
    with (
        Progress(*columns, console=console, redirect_stdout=False, disable=not live) as progress,
        closing(as_completed(model._engine, jobs)) as finished,
    ):
        task = progress.add_task("Generating", total=len(entries), completed=len(done))
        for index, completion in finished:
            entry = entries[index]
            done[index] = {
                "index": index,
                **({} if entry.id is None else {"id": entry.id}),
                "prompt": entry.prompt,
                "text": completion.text,
                "token_ids": completion.token_ids,
                "finish_reason": completion.finish_reason,
                "settings": settings,
            }
            add(done[index])
            progress.advance(task)
            if not live and 10 * len(done) % len(entries) < 10:  # each tenth, for a log
                report(f"{len(done)} of {len(entries)} prompts done")


def _input(model: Model, entry: Entry, sampling: Sampling, chat: bool) -> Input:
    builder, prompt = model._parts.builder, entry.prompt
    if chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    try:
        if is_conversation(prompt):
            [found] = builder.read_conversations(prompt, None)
        else:
            [found] = builder.read([prompt], add_special_tokens=True)
        builder.check_room(0, len(found.ids), max_new_tokens(builder, found, sampling))
        return found
    except ArchzooError as error:
        message = str(error).replace("prompt 0 ", "the prompt ", 1)
        raise ArchzooError(f"{entry.place}: {message}") from None


def _earlier(
    path: Path, lines: Sequence[bytes], entries: Sequence[Entry], settings: str
) -> dict[int, Record]:
    done = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            index = record["index"]
            same = index in range(len(entries)) and record["prompt"] == entries[index].prompt
            problem = None if same else "belongs to other prompts"
            if record["settings"] != settings:
                problem = "was made with another model or other options"
        except (ValueError, KeyError, TypeError, RecursionError):
            problem = "is not a result of this command"
        if problem:
            raise ArchzooError(f"{path}, line {number} {problem}; choose another --output")
        done[index] = record
    return done


def _lock(path: Path, descriptor: int) -> None:
    """Two runs at once would repeat results. Not every system or file system has locks."""
    with suppress(ImportError, OSError):
        fcntl = import_module("fcntl")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ArchzooError(f"another run is writing to {path}") from None
