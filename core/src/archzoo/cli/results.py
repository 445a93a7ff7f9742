"""The results file of `archzoo generate --output`: a line of JSON for each result.

In format 1 a line has index, id, prompt, text, token_ids, finish_reason and settings. Format 2
adds `checkpoint`, by which it is known, and its `settings` cover the row's own options.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from os.path import exists, realpath
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from archzoo.api.results import Completion
from archzoo.cli.fingerprint import fingerprint
from archzoo.cli.loading import Loading
from archzoo.cli.rows import ID_KEYS, Row
from archzoo.cli.terminal import report
from archzoo.engine.sampling import Sampling
from archzoo.errors import BadRequest

Record = dict[str, Any]
Key = tuple[int, int]
"""A row's index, and which of its `n` samples."""
_OPENING = b'{"index": '
_FOREIGN = "is not a result of this command"


@dataclass(frozen=True)
class Batch:
    """All that the results depend on."""

    rows: Sequence[Row]
    loading: Loading
    sampling: Sampling
    chat: bool

    @cached_property
    def keys(self) -> list[Key]:
        return [(i, sample) for i, row in enumerate(self.rows) for sample in range(row.sampling.n)]

    @cached_property
    def checkpoint(self) -> str:
        return fingerprint(self.loading)

    def head(self, index: int) -> Record:
        """What a result repeats of its row."""
        return {"index": index, **self.rows[index].ids, "prompt": self.rows[index].prompt}

    def record(self, key: Key, completion: Completion, seed: bytes) -> Record:
        row = self.rows[key[0]]
        sampling = row.sampling
        optional = {
            "sample": key[1] if sampling.n > 1 else None,
            "sample_seed": seed.hex() if is_seeded(sampling) else None,
            "logprobs": completion.logprobs,
            "top_logprobs": completion.top_logprobs,
        }
        parts = {
            "content": completion.content,
            "reasoning": completion.reasoning,
            "tool_calls": [asdict(call) for call in completion.tool_calls],
        }
        return self.head(key[0]) | {
            "text": completion.text,
            **(parts if completion.content != completion.text else {}),
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            **{name: value for name, value in optional.items() if value is not None},
            "settings": self.settings(row),
            "checkpoint": self.checkpoint,
        }

    def settings(self, row: Row) -> str:
        """A digest of the options that change a row's answer by more than rounding."""
        names = "plugin", "dtype", "quantize", "activation_dtype", "kv_cache_dtype", "max_length"
        sampling = row.sampling.model_dump(exclude_defaults=True)
        if row.messages and "max_new_tokens" in row.sampling.model_fields_set:
            sampling["max_new_tokens"] = row.sampling.max_new_tokens  # 64 is not its default
        inputs = [row.messages, row.template_options, row.add_special_tokens]
        inputs += [] if row.tool_choice == "auto" else [row.tool_choice]
        # Defaults are left out, so that a new option keeps the digests of existing files.
        given = {name: getattr(self.loading, name) for name in names}
        loading = {name: value for name, value in given.items() if value != getattr(Loading, name)}
        return _digest([loading, sampling, inputs], True)

    @cached_property
    def format_1_settings(self) -> str:
        loading = self.loading
        sources = [realpath(s) if s and exists(s) else s for s in (loading.source, loading.adapter)]
        names = "revision", "subfolder", "dtype", "quantize", "kv_cache_dtype", "max_length"
        model = sources, *(getattr(loading, name) for name in names)
        return _digest([model, self.chat, self.sampling.model_dump(exclude_defaults=True)], False)


def is_seeded(sampling: Sampling) -> bool:
    return sampling.seed is not None and sampling.temperature > 0


def line_of(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


@contextmanager
def results_file(
    path: Path, batch: Batch, verify: Callable[[list[Record]], None]
) -> Iterator[tuple[dict[Key, Record], Callable[[Record], None]]]:
    """The results that a file holds already, and a function that adds one.

    A file is changed only once all of it is known to be this batch's. `verify` gets its records.
    """

    def add(record: Record) -> None:
        with _writing(path):
            file.write(line_of(record))
            file.flush()

    def close() -> None:
        with suppress(OSError):  # `add` has reported it
            file.close()

    with ExitStack() as stack:
        done, real = dict[Key, Record](), Path(realpath(path))
        with _writing(path):
            regular = path.is_file() or not path.exists()  # and not a pipe or a device
            if regular:
                path.open("ab").close()
                stack.enter_context(_locked(real))
                done, size = _read(path, batch)
        verify(list(done.values()))
        with _writing(path):
            if regular:
                _repair(real, batch, done, size)
            file = path.open("ab")
        stack.callback(close)
        yield done, add


def _read(path: Path, batch: Batch) -> tuple[dict[Key, Record], int]:
    """The records, and the size of the file without a last line that was cut short."""
    done, size = dict[Key, Record](), 0
    owners = {_identity(batch.head(index)) for index, row in enumerate(batch.rows) if row.ids}
    with path.open("rb") as file:
        if file.peek().lstrip(b"\xef\xbb\xbf \t\r\n")[:1] not in b"{":  # it may be huge
            raise BadRequest(f"{path}, line 1 {_FOREIGN}; choose another --output")
        for number, line in enumerate(file, 1):
            if _is_cut(line, batch, bool(done)):
                break
            size += len(line)
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                problem = _problem(record, batch, owners)
                done[record["index"], record.get("sample", 0)] = record
            except (ValueError, LookupError, TypeError, RecursionError):
                problem = _FOREIGN
            if problem:
                raise BadRequest(f"{path}, line {number} {problem}; choose another --output")
    return done, size


def _problem(record: Record, batch: Batch, owners: set[str]) -> str | None:
    index, settings = record["index"], record["settings"]
    if type(index) is not int or not record.keys() >= {"text", "token_ids", "finish_reason"}:
        return _FOREIGN
    if index not in range(len(batch.rows)) or record["prompt"] != batch.rows[index].prompt:
        return "belongs to other prompts"
    if (identity := _identity(record)) in owners and identity != _identity(batch.head(index)):
        return "belongs to a row that has moved"
    if "checkpoint" not in record:
        same = settings == batch.format_1_settings and batch.loading.activation_dtype == "auto"
        return None if same else "was made with another model or other options"
    if record["checkpoint"] != batch.checkpoint:
        return "was made with another model: its weights, adapter, config or tokenizer differ"
    return None if settings == batch.settings(batch.rows[index]) else "was made with other options"


def _is_cut(line: bytes, batch: Batch, follows_results: bool) -> bool:
    """Whether it is the start of a result, as a kill or a full disk leaves one."""
    if line.endswith(b"\n"):
        return False
    with suppress(ValueError, RecursionError):
        json.loads(line)
        return False
    if follows_results:  # a power cut can leave zeros
        return _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)])
    heads = (line_of(batch.head(i) | {"text": ""})[: -len('"}\n')] for i in range(len(batch.rows)))
    return any(head.startswith(line[: len(head)]) for head in heads)


def _repair(path: Path, batch: Batch, done: dict[Key, Record], size: int) -> None:
    """End the file with a whole line, and give its results the ids that their rows have now."""
    stale = [key for key, record in done.items() if _ids(record) != batch.rows[key[0]].ids]
    for key in stale:
        rest = {name: value for name, value in done[key].items() if name not in ID_KEYS}
        done[key] = batch.head(key[0]) | rest
    if stale:
        _replace(path, b"".join(map(line_of, done.values())))
        report(f"gave {len(stale)} results in {path.name} the ids that their rows have now")
        return
    with path.open("r+b") as file:
        if size < path.stat().st_size:
            file.truncate(size)
        file.seek(max(size - 1, 0))
        if file.read(1) not in b"\n":
            file.write(b"\n")


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.archzoo-partial")
    try:
        with partial.open("wb") as file:
            shutil.copymode(path, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Two runs at once would repeat results. Where no lock can be made, a run goes without."""
    lock = FileLock(path.with_name(f".{path.name}.archzoo-lock"), timeout=0)
    with suppress(OSError, NotImplementedError):
        try:
            lock.acquire()
        except Timeout:
            raise BadRequest(f"another run is writing to {path}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadRequest(f"cannot write to {path}: {error.strerror}") from None


def _ids(record: Record) -> Record:
    return {name: record[name] for name in ID_KEYS if name in record}


def _identity(record: Record) -> str:
    return _digest([_ids(record), record["prompt"]], True)


def _digest(value: object, sort_keys: bool) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys).encode()).hexdigest()[:12]
