"""What the operator chooses, and the fixed caps on a request."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address

from archzoo import BadRequest

MAX_BODY_BYTES = 8 << 20
MAX_BODY_SECONDS = 60
MAX_N = 128
MAX_SEQUENCES = 2048
"""A request's prompts times its `n`."""
MAX_MESSAGES = 4096
MAX_CHARACTERS_PER_TOKEN = 32
"""Text that is longer than this times the context is refused without being tokenized."""
MAX_STOPS, MAX_STOP_CHARACTERS = 32, 1024
MAX_LOGPROBS = 20
MAX_BIASES = 1024
MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 256 << 10
"""As JSON: of a schema, a grammar, a regex, a list of choices, or all the tools together."""


@dataclass(frozen=True)
class Settings:
    name: str
    """The model's id."""
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_requests: int = 1024
    adapters: dict[str, str] = field(default_factory=dict)
    """Further models' ids, each with its LoRA adapter's folder or hub id."""

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise BadRequest("the API key must be one or more ASCII characters, without spaces")
        if self.api_key is None and not is_loopback(self.host):
            raise BadRequest(
                f"--host {self.host!r} lets other machines in, so it needs a key; "
                "pass --api-key or set ARCHZOO_API_KEY"
            )


def parse_adapters(given: list[str], model: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, _, source in (item.partition("=") for item in given):
        if not name or not source:
            raise BadRequest(f"--lora takes NAME=SOURCE, not {name or source!r}")
        if name == model or name in adapters:
            raise BadRequest(f"--lora: two models would have the id {name!r}")
        adapters[name] = source
    return adapters


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"
