"""The options of `archzoo.load`, as one group for every command that takes a model."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import archzoo
from archzoo.cli import options
from archzoo.cli.terminal import stdout_kept_clear

if TYPE_CHECKING:
    from archzoo.checkpoint.source import Source

Command = Callable[..., None]


@dataclass(frozen=True)
class Loading:
    source: options.Source
    revision: options.Revision = None
    subfolder: options.Subfolder = None
    trust_remote_code: options.TrustRemoteCode = False
    plugin: options.Plugin = None
    adapter: options.Adapter = None
    draft: options.Draft = None
    draft_tokens: options.DraftTokens = 3
    device: options.Device = "auto"
    dtype: options.Dtype = "auto"
    backend: options.Backend = "auto"
    quantize: options.Quantize = None
    activation_dtype: options.ActivationDtype = "auto"
    kv_cache_dtype: options.KvCacheDtype = "auto"
    deterministic: options.Deterministic = False
    max_length: options.MaxLength = None
    cache_tokens: options.CacheTokens = None
    cache_fraction: options.CacheFraction = 0.5
    max_batch_tokens: options.MaxBatchTokens = None
    max_sequences: options.MaxSequences = 256
    tensor_parallel: options.TensorParallel = 1
    pipeline_parallel: options.PipelineParallel = 1

    def files(self) -> "Source":
        from archzoo.checkpoint.source import Source  # it imports torch

        return Source(self.source, revision=self.revision, subfolder=self.subfolder)

    def load(self, **more: Any) -> "archzoo.Model":
        with stdout_kept_clear():
            return archzoo.load(**asdict(self), **more)


def loads_model(command: Command, only: Collection[str] | None = None) -> Command:
    """Show Typer the fields of `Loading`, or some, in place of the command's first parameter."""
    source, *shared = inspect.signature(Loading).parameters.values()
    shared = [parameter for parameter in shared if only is None or parameter.name in only]
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def run(**given: Any) -> None:
        command(Loading(**{p.name: given.pop(p.name) for p in (source, *shared)}), **given)

    every = [source, *own, *shared]
    vars(run)["__signature__"] = inspect.Signature(every)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
    return run


def reads_model(*more: str) -> Callable[[Command], Command]:
    """For a command that does not run the model: the options that find it, and `more`."""
    return partial(loads_model, only={"revision", "subfolder", "plugin", *more})
