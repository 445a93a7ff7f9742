"""A zoo of language-model architectures: write one in a page, prove it, run it fast.

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from archzoo.errors import (
    ArchzooError,
    ArchzooWarning,
    BadCheckpoint,
    BadRequest,
    EngineDead,
    Unsupported,
)

if TYPE_CHECKING:
    from archzoo.api.load import load
    from archzoo.api.model import Model
    from archzoo.api.results import Completion, Delta, Scores, Span
    from archzoo.engine.sampling import Sampling
    from archzoo.engine.stats import Stats
    from archzoo.layers.block_inputs import Carry, TokenIds
    from archzoo.layers.causal_lm import CausalLM
    from archzoo.layers.draft_lm import DraftLM, MtpLM
    from archzoo.layers.module import Module
    from archzoo.layers.op import Op
    from archzoo.layers.stream import Stream
    from archzoo.registry.architecture import API_VERSION, Architecture, Draft, Mtp
    from archzoo.registry.chat_format import CallSyntax, ChatFormat
    from archzoo.registry.config import ByLayer, Config, WindowedConfig, key
    from archzoo.registry.plugins import architectures, hookimpl, register, unregister
    from archzoo.registry.reader import Reader, StoredTensor
    from archzoo.registry.weight_map import Stored, WeightMap
    from archzoo.tokenizer.tools import ToolCall

__version__ = "0.1.0"
__all__ = [
    "API_VERSION",
    "Architecture",
    "ArchzooError",
    "ArchzooWarning",
    "BadCheckpoint",
    "BadRequest",
    "ByLayer",
    "CallSyntax",
    "Carry",
    "CausalLM",
    "ChatFormat",
    "Completion",
    "Config",
    "Delta",
    "Draft",
    "DraftLM",
    "EngineDead",
    "Model",
    "Module",
    "Mtp",
    "MtpLM",
    "Op",
    "Reader",
    "Sampling",
    "Scores",
    "Span",
    "Stats",
    "Stored",
    "StoredTensor",
    "Stream",
    "TokenIds",
    "ToolCall",
    "Unsupported",
    "WeightMap",
    "WindowedConfig",
    "architectures",
    "hookimpl",
    "key",
    "load",
    "register",
    "unregister",
]

_HOMES = {
    "engine.sampling": ("Sampling",),
    "engine.stats": ("Stats",),
    "layers.block_inputs": ("Carry", "TokenIds"),
    "layers.causal_lm": ("CausalLM",),
    "layers.draft_lm": ("DraftLM", "MtpLM"),
    "layers.module": ("Module",),
    "layers.op": ("Op",),
    "layers.stream": ("Stream",),
    "api.load": ("load",),
    "api.model": ("Model",),
    "api.results": ("Completion", "Delta", "Scores", "Span"),
    "registry.architecture": ("API_VERSION", "Architecture", "Draft", "Mtp"),
    "registry.chat_format": ("CallSyntax", "ChatFormat"),
    "registry.config": ("ByLayer", "Config", "WindowedConfig", "key"),
    "registry.plugins": ("architectures", "hookimpl", "register", "unregister"),
    "registry.reader": ("Reader", "StoredTensor"),
    "registry.weight_map": ("Stored", "WeightMap"),
    "tokenizer.tools": ("ToolCall",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"archzoo.{home}"), name)
        raise AttributeError(f"module 'archzoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
