"""The command's entry point. Nothing here imports torch or a plugin, so `--help` is quick."""

import sys
import warnings
from importlib.metadata import entry_points

import typer

from archzoo.errors import ArchzooError

COMMANDS = "archzoo.commands"
"""The entry-point group through which other packages add commands: Typer-style functions."""


def build() -> typer.Typer:
    app = typer.Typer(
        help="A zoo of language-model architectures.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for point in entry_points(group=COMMANDS):
        app.command(point.name)(point.load())
    return app


def main() -> None:
    warnings.simplefilter("default")
    try:
        build()()
    except ArchzooError as error:
        print(f"archzoo: {error}", file=sys.stderr)
        sys.exit(2)
