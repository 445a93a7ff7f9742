"""The command's entry point. Nothing here imports torch or a plugin, so `--help` is quick."""

import io
import os
import sys
import warnings
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from archzoo import __version__
from archzoo.cli.terminal import BAD_INPUT, one_line, report, show, stdout_kept_clear
from archzoo.errors import ArchzooError

COMMANDS = "archzoo.commands"
"""The entry-point group through which other packages add commands: Typer-style functions."""

_BUILT_IN = {
    "generate": "archzoo.cli.generate:generate",
    "chat": "archzoo.cli.chat:chat",
    "list": "archzoo.cli.listing:list_architectures",
    "explain": "archzoo.cli.explain:explain",
    "convert": "archzoo.cli.convert:convert",
    "bench": "archzoo.cli.bench:bench",
}
_CONFORMANCE = ("check", "new")
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Commands(TyperGroup):
    """Each command is imported and built alone, when it is asked for, so it can only fail alone."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._points = {name: EntryPoint(name, at, COMMANDS) for name, at in _BUILT_IN.items()}
        for point in sorted(entry_points(group=COMMANDS), key=lambda point: point.name):
            self._points.setdefault(point.name, point)

    def list_commands(self, ctx: Any) -> list[str]:
        return list(dict.fromkeys([*self._points, *_CONFORMANCE]))

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in self._points:
            try:
                with stdout_kept_clear():
                    return _command(cmd_name, self._points[cmd_name].load())
            except (Exception, SystemExit) as error:
                cause = f"{type(error).__name__}: {error}"
                return _unavailable(cmd_name, "failed to load", cause)
        if cmd_name in _CONFORMANCE:
            remedy = "run `pip install ./conformance` in an archzoo checkout"
            return _unavailable(cmd_name, "needs the archzoo-conformance package", remedy)
        return None

    def invoke(self, ctx: Any) -> None:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except ArchzooError as error:
            report(error)
            sys.exit(BAD_INPUT)
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
        except BrokenPipeError:
            _drop_unwritten()
            sys.exit(_PIPE_CLOSED)


def _drop_unwritten() -> None:
    """Python flushes stdout once more as it exits, and would report the same error again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _command(name: str, function: Any, **options: Any) -> Any:
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(name, **options)(function)
    return typer.main.get_command(single)


def _unavailable(name: str, state: str, detail: str) -> Any:
    def refuse() -> None:
        raise ArchzooError(f"the command {name!r} {state}: {detail}")

    anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    summary = f"Unavailable: it {state}.\n\n{one_line(detail)}"
    return _command(name, refuse, help=summary, context_settings=anything)


def _show_version(asked: bool) -> None:
    if asked:
        show(f"archzoo {__version__}")
        raise typer.Exit


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """A zoo of language-model architectures: write one in a page, prove it, run it fast."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: report(f"warning: {message}")
    if sys.stdout is None:
        report("stdout is closed; redirect it to /dev/null instead")
        sys.exit(BAD_INPUT)
    try:
        app(prog_name="archzoo")
    except OSError as error:  # such as a full disk, whichever command or library met it
        if error.errno is None:
            raise
        report(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
        _drop_unwritten()
        sys.exit(BAD_INPUT)
