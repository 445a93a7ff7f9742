"""`archzoo generate --prompts`: running the rows that have no result yet."""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from archzoo.api.generate import Job, as_completed, jobs_for, max_new_tokens
from archzoo.api.model import Model
from archzoo.api.prompts import samplings_of
from archzoo.api.requests import Input, RequestBuilder
from archzoo.cli.fingerprint import weights_changed_at
from archzoo.cli.loading import Loading
from archzoo.cli.prompt_files import read_values
from archzoo.cli.results import Batch, Key, Record, is_seeded, results_file
from archzoo.cli.rows import Row, naming, parse_rows
from archzoo.cli.terminal import report, show_json, stdout_kept_clear, write
from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.sampling import Sampling
from archzoo.errors import BadRequest, Unsupported
from archzoo.tokenizer.tools import parse_tools

_RESCORED_RESULTS, _RESCORED_TOKENS = 8, 32
_ROUNDING = 0.25
"""The most by which a greedy token's log-probability may trail the best on another device."""


def run_file(
    ranks: Coordinator,
    loading: Loading,
    prompts: Path,
    key: str | None,
    sampling: Sampling,
    chat: bool,
    defaults: dict[str, Any],
    as_json: bool,
    output: Path | None,
) -> None:
    """The first rank reads and writes the files."""
    values = ranks.share("the prompts", [] if ranks.rank else read_values(prompts, bool(key)))
    batch, stdout = (
        Batch(parse_rows(values, key, sampling, chat, defaults), loading, sampling, chat),
        sys.stdout,
    )
    done = dict[Key, Record]()

    def to_stdout(record: Record) -> None:
        if not as_json:
            write(json.dumps(record) + "\n", stdout)

    add: Callable[[Record], None] = to_stdout
    with ExitStack() as stack, stdout_kept_clear():
        model = cache(lambda: stack.enter_context(loading.load()))
        verify = partial(_rescore, ranks, model, batch, output)
        if output and not ranks.rank:
            done, add = stack.enter_context(results_file(output, batch, verify))
        else:
            verify([])
        seeds: list[Any] = [[*at, record.get("sample_seed")] for at, record in done.items()]
        for index, sample, seed in ranks.share("the results so far", seeds):
            done.setdefault((index, sample), {"sample_seed": seed})
        if done:
            report(f"{output} has {len(done)} of the {len(batch.keys)} results already")
        if any(at not in done for at in batch.keys):
            _generate(model(), batch, done, None if ranks.rank else add)
    if ranks.rank:
        return
    lengths = [batch.rows[i] for i, n in batch.keys if done[i, n]["finish_reason"] == "length"]
    if cut := sum(is_cut(row.sampling, row.messages is not None) for row in lengths):
        report(f'{cut} of {len(batch.keys)} answers were cut short (finish_reason "length")')
    if as_json:
        show_json([done[at] for at in batch.keys])


def is_cut(sampling: Sampling, chat: bool) -> bool:
    """Whether ending for length needs a mark. A text of the length that was asked for does not."""
    has_end = chat or sampling._structure() is not None
    return not sampling.ignore_eos and (
        has_end or "max_new_tokens" not in sampling.model_fields_set
    )


def _generate(
    model: Model, batch: Batch, done: dict[Key, Record], add: Callable[[Record], None] | None
) -> None:
    keys, jobs = _jobs(model, batch, done)
    if add is not None:
        _ = batch.checkpoint  # now, while the files are those that were loaded
    seeds, total = {job.request.id: job.request.seed for job in jobs}, len(keys)
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    live = console.is_terminal
    with (
        Progress(*columns, console=console, redirect_stdout=False, disable=not live) as progress,
        closing(as_completed(model._engine, jobs)) as finished,
    ):
        task = progress.add_task("Generating", total=total, completed=len(done))
        for number, completion in finished:
            if add is not None:
                done[keys[number]] = record = batch.record(keys[number], completion, seeds[number])
                add(record)
                progress.advance(task)
                if not live and 10 * len(done) % total < 10:  # each tenth, for a log
                    report(f"{len(done)} of {total} prompts done")


def _jobs(model: Model, batch: Batch, done: dict[Key, Record]) -> tuple[list[Key], list[Job]]:
    """The key of each request id, and the jobs that are left. All rows are checked first.

    Repeats of a prompt get their seeds in order. So finished rows count too, and seeded rows are
    put in the order of their ids, which does not change when the file is shuffled.
    """
    rows = batch.rows
    inputs = [_input(model, row) for row in rows]
    order = sorted(range(len(rows)), key=lambda index: _id_order(rows[index]))
    keys = [(index, sample) for index in order for sample in range(rows[index].sampling.n)]
    samplings = [rows[index].sampling for index in order]
    every = jobs_for(model._parts.builder, [inputs[index] for index in order], samplings)
    jobs = [job for job in every if keys[job.request.id] not in done]
    used = {record.get("sample_seed") for record in done.values()}
    for job in jobs:
        while job.request.seed.hex() in used:  # a row that was added since took a finished one's
            seed = hashlib.blake2b(job.request.seed, digest_size=8).digest()
            job.request = replace(job.request, seed=seed)
    return keys, sorted(jobs, key=lambda job: keys[job.request.id])


def _id_order(row: Row) -> list[str]:
    """Numbers count as numbers, so that "q2" comes before "q10"."""
    text = json.dumps(row.ids, sort_keys=True) if is_seeded(row.sampling) else ""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(24), text), text]


def _input(model: Model, row: Row) -> Input:
    builder = model._parts.builder
    with naming(row.place):
        samplings_of(row.sampling, {}, 1, builder.vocab)
        if row.messages is not None:
            found = _conversation(builder, row)
        else:
            [found] = builder.read([row.prompt], row.add_special_tokens)
        builder.check_room(0, len(found.ids), max_new_tokens(builder, found, row.sampling))
    return found


def _conversation(builder: RequestBuilder, row: Row) -> Input:
    """Tools whose calls cannot be parsed are still offered, since a result has the whole text."""
    options = dict(row.template_options)
    tools = parse_tools(options.pop("tools", None), row.tool_choice)
    try:
        return builder.read_conversations(row.messages, options, tools)[0]
    except Unsupported:
        if tools is None or tools.held:
            raise
        return builder.read_conversations(row.messages, row.template_options)[0]


def _rescore(
    ranks: Coordinator,
    model: Callable[[], Model],
    batch: Batch,
    output: Path | None,
    records: Sequence[Record],
) -> None:
    """Format 1 has no digest of the weights. If they are newer than the results, they may be a
    copy or other weights, and greedy answers show which.
    """
    greedy = not batch.sampling.temperature and not batch.sampling._penalizes()
    unchecked = greedy and records and not any("checkpoint" in record for record in records)
    if not (unchecked and output and weights_changed_at(batch.loading) > output.stat().st_mtime):
        records = []
    answers = [[r["index"], r["token_ids"][:_RESCORED_TOKENS]] for r in records]
    if not (answers := ranks.share("earlier answers", answers[:_RESCORED_RESULTS])):
        return
    gaps = []
    for index, answer in answers:
        row = batch.rows[index]  # without the options of its own, which format 1 ignored
        messages = row.messages and (
            row.prompt if isinstance(row.prompt, list) else row.messages[-1:]
        )
        prompt = _input(model(), Row(row.place, row.prompt, {}, batch.sampling, messages)).ids
        if answer:
            [scores] = model().score([[*prompt, *answer]], len(prompt), top_k=1)
            assert scores.top is not None
            gaps += (scores.top.logprobs[:, 0] - scores.logprobs).tolist()
    if sum(gap > _ROUNDING for gap in gaps) > len(gaps) / 3:
        raise BadRequest(f"{output} has answers of other weights; choose another --output")
