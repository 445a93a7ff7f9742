"""`archzoo serve`. It imports torch and the HTTP stack only when it runs."""

from typing import Annotated

from typer import Option

from archzoo import BadRequest
from archzoo.cli.loading import Loading, loads_model
from archzoo_server.settings import Settings, parse_adapters


@loads_model
def serve(
    loading: Loading,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs a key.")
    ] = Settings.host,
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = Settings.port,
    api_key: Annotated[
        str | None,
        Option(
            metavar="KEY",
            envvar="ARCHZOO_API_KEY",
            help="Clients must send it to every route but /health.",
        ),
    ] = None,
    max_requests: Annotated[
        int, Option(metavar="N", min=1, help="The most requests under way. More get a 429.")
    ] = Settings.max_requests,
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=SOURCE", help="Offer an adapter as the model NAME too. Repeatable."),
    ] = None,
) -> None:
    """Serve a model over OpenAI's HTTP API.

    Its id there is MODEL as typed.
    """
    adapters = parse_adapters(lora or [], loading.source)
    if adapters and loading.adapter is not None:
        raise BadRequest("--lora cannot be mixed with --adapter; give each adapter as --lora")
    for source in adapters.values():  # a mistyped folder shows before the model loads
        Loading(source).files()
    settings = Settings(loading.source, host, port, api_key, max_requests, adapters)
    from archzoo.cli.ranks import on_ranks
    from archzoo_server.run import run

    on_ranks(loading, run, settings)
