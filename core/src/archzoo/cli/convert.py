"""`archzoo convert`."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from archzoo.cli.loading import Loading, reads_model
from archzoo.cli.terminal import one_line, show, stdout_kept_clear
from archzoo.errors import ArchzooError


@reads_model()
def convert(
    loading: Loading,
    dest: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder.")],
    dtype: Annotated[
        str, Option(metavar="NAME", help="float32, bfloat16 or float16; auto casts nothing.")
    ] = "auto",
    max_shard_size: Annotated[str, Option(metavar="SIZE", help="As in 500MB or 2GiB.")] = "2GB",
) -> None:
    """Write a checkpoint as safetensors, under transformers' names.

    DEST appears only once it has been read back and compared with MODEL.
    """
    from pydantic import ByteSize, TypeAdapter, ValidationError

    from archzoo.convert import convert

    try:
        size = TypeAdapter(ByteSize).validate_python(max_shard_size)
    except ValidationError:
        raise ArchzooError(f"--max-shard-size {max_shard_size!r} is not a size like 2GB") from None
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    try:
        with stdout_kept_clear():
            count = convert(loading.files(), dest, loading.plugin, dtype, size)
    finally:
        signal.signal(signal.SIGTERM, before)
    show(one_line(f"Wrote and verified {count} tensors in {dest}"))
