"""`archzoo check`. Nothing heavy is imported until it runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from archzoo import ArchzooError
from archzoo.cli import options as shared
from archzoo_conformance import checks


def _option(metavar: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **more)


_Names = list[str] | None
_CHECKS = f"Plugins only: {', '.join([*checks.ALL, *checks.GROUPS])}."


def check(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A folder or a hub id.", show_default=False),
    ] = None,
    plugin: Annotated[
        str | None, _option("NAME", "The plugin to check, or to run MODEL with.")
    ] = None,
    device: shared.Device = "auto",
    dtype: Annotated[_Names, _option("NAME", "float32, bfloat16 or float16.")] = None,
    backend: Annotated[_Names, _option("NAME", "torch, triton or flashinfer.")] = None,
    seed: Annotated[int, _option("N", "For random weights, tokens and drawn cases.")] = 0,
    json: shared.Json = False,
    html: Annotated[Path | None, _option("FILE", "Also write a page with plots.")] = None,
    reference: Annotated[
        str | None, _option("OTHER", "The checkpoint that MODEL is a copy of.")
    ] = None,
    max_kl: Annotated[
        float | None, _option("NATS", "MODEL is a lossy copy: the most mean KL from OTHER.")
    ] = None,
    text: Annotated[
        str | None, _option("TEXT", "Run MODEL on this, not on random tokens.", "--text")
    ] = None,
    tokens: Annotated[
        int | None, _option("N", "How many tokens to run MODEL on; 128 without --text.", min=2)
    ] = None,
    by_block: Annotated[
        bool, typer.Option("--by-block", help="Hold one block of MODEL at a time, even if all fit.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Use MODEL's own code as the reference.")
    ] = False,
    revision: shared.Revision = None,
    subfolder: shared.Subfolder = None,
    architecture: Annotated[
        _Names, _option("NAME", "Just this one; or run MODEL as this one, whatever it names.")
    ] = None,
    only: Annotated[_Names, _option("NAME", _CHECKS, "--check")] = None,
    budget: Annotated[
        int | None,
        _option("N", f"Plugins only: cases for Hypothesis to draw; {checks.BUDGET}.", min=0),
    ] = None,
    replay: Annotated[
        str | None, _option("CASE", "Plugins only: a drawn case, as it was printed.")
    ] = None,
    jobs: Annotated[
        int | None, _option("N", "Plugins only: processes on a CPU; one for each core.", min=1)
    ] = None,
    tensor_parallel: Annotated[
        int | None, _option("N", "Plugins only: the engine checks on N tensor ranks.", min=1)
    ] = None,
    pipeline_parallel: Annotated[
        int | None, _option("N", "Plugins only: the engine checks on N stages.", min=1)
    ] = None,
) -> None:
    """Prove that a checkpoint or a plugin computes what its reference computes.

    With MODEL, checks that checkpoint. Without, checks one plugin, or all, on tiny random models,
    on every backend and dtype there is; names may then be repeated, or listed with commas.
    Exit status: 0 passed, 1 failed, 2 bad input or nothing could be checked.
    """
    of_model: dict[str, Any] = {
        "reference": reference,
        "max_kl": max_kl,
        "text": text,
        "tokens": tokens,
        "by_block": by_block or None,
        "trust_remote_code": trust_remote_code or None,
        "revision": revision,
        "subfolder": subfolder,
    }
    of_plugins = {
        "check": only,
        "budget": budget,
        "replay": replay,
        "jobs": jobs,
        "tensor_parallel": tensor_parallel,
        "pipeline_parallel": pipeline_parallel,
    }
    for name, value in (of_model if model is None else of_plugins).items():
        if value is not None:
            need = "needs a MODEL" if model is None else "is for plugins, not for a MODEL"
            raise ArchzooError(f"--{name.replace('_', '-')} {need}")
    if max_kl is not None and (reference is None or not 0 <= max_kl < float("inf")):
        raise ArchzooError("--max-kl takes a bound in nats on the distance from a --reference")
    if html is not None and (html.is_dir() or not html.parent.is_dir()):
        raise ArchzooError(f"--html {html}: that is no file in a folder that exists")
    dtypes, backends, architectures = _split(dtype), _split(backend), _split(architecture)
    if model is not None and len(architectures) > 1:
        raise ArchzooError("a MODEL is checked as one --architecture at a time")
    if model is not None and (len(dtypes) > 1 or len(backends) > 1):
        raise ArchzooError("a MODEL is checked in one dtype and on one backend at a time")

    from archzoo_conformance import running

    if model is None:
        report = running.check_plugins(
            plugin=plugin,
            architectures=architectures,
            only=_split(only),
            device=device,
            backends=backends,
            dtypes=dtypes,
            budget=budget,
            seed=seed,
            replay=replay,
            jobs=jobs,
            split=(tensor_parallel or 1, pipeline_parallel or 1),
            trace=html is not None,
        )
    else:
        report = running.check_checkpoint(
            model=model,
            architecture=(*architectures, None)[0],
            plugin=plugin,
            device=device,
            dtype=(*dtypes, "auto")[0],
            backend=(*backends, "auto")[0],
            seed=seed,
            trace=html is not None,
            **{name: value for name, value in of_model.items() if value is not None},
        )
    raise typer.Exit(running.deliver(report, json, html))


def _split(names: _Names) -> list[str]:
    return [word.strip() for name in names or () for word in name.split(",")]
