"""A family as transformers has it: its classes, its defaults, and its logits on tiny configs."""

import difflib
import inspect
import json
import re
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch
import transformers

from archzoo import ArchzooError
from archzoo.layers import RopeSpec
from archzoo_conformance.errors import Skip, one_line
from archzoo_conformance.keys import catalog, recording
from archzoo_conformance.keys.catalog import Key
from archzoo_conformance.keys.edits import Config
from archzoo_conformance.keys.runs import Run, Weights, native_model, native_run
from archzoo_conformance.oracles import library

TOKENS = [(7 * position * position + position) % 23 + 1 for position in range(40)]
ROPE_KINDS = get_args(RopeSpec.model_fields["kind"].annotation)
_NO_SPECIAL_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
_WITHOUT = "leave out --from to start from a Llama-style model"


class Family:
    def __init__(self, model_type: str) -> None:
        """Of a multimodal model, this is its language model."""
        self.model_type = _language_model(model_type)
        self.config_class: Any = transformers.CONFIG_MAPPING[self.model_type]
        self.model_class = library.causal_class(self.default)
        self.prefix: str = self.config_class.__name__.removesuffix("Config").removesuffix("Text")
        self.wrapper: tuple[str, str] | None = None
        """The `model_type` and the class of the multimodal model, if one was asked for."""
        if kind := library.wrappers([model_type], ()).get(model_type):
            self.wrapper = model_type, kind.__name__
        self.entry: str = self.model_class.__name__.replace("ConditionalGeneration", "CausalLM")
        """The name of the port's entry class."""
        self.failure = ""
        """Why the last config that was refused was."""
        self._weights = Weights()
        self._runs: dict[str, Run | None] = {}

    @cached_property
    def default(self) -> Any:
        """The config of an empty config.json, with what transformers derives filled in."""
        return library.parse({"model_type": self.model_type})

    @cached_property
    def keys(self) -> dict[str, Key]:
        """That config's keys, but for RoPE's tables."""
        found = catalog.of_class(self.default, {}, {})
        return {name: key for name, key in found.items() if not is_rope(name)}

    @cached_property
    def rope(self) -> dict[str, Any]:
        """The default `rope_parameters`."""
        return dict(vars(self.default).get("rope_parameters") or {})

    def rope_of(self, config: Config) -> dict[str, Any]:
        """The `rope_parameters` that transformers makes of a config; none if it refuses it."""
        try:
            parsed = library.parse({"model_type": self.model_type} | config)
        except Skip:
            return {}
        return dict(vars(parsed).get("rope_parameters") or {})

    @cached_property
    def parents(self) -> set[str]:
        """The families that transformers derives this one's code from."""
        folder = Path(inspect.getfile(self.model_class)).parent
        source = "".join(file.read_text(encoding="utf-8") for file in folder.glob("modular_*.py"))
        return set(re.findall(r"from \.\.(\w+)\.modeling_", source))

    @cached_property
    def ignored(self) -> list[str]:
        """Patterns for the stored tensors that transformers skips, such as MTP layers'."""
        kinds = self.model_class.__mro__
        found = {p for k in kinds for p in vars(k).get("_keys_to_ignore_on_load_unexpected") or ()}
        return sorted({glob for glob in map(_glob, found) if glob is not None})

    @cached_property
    def interleaves(self) -> bool:
        """Whether RoPE pairs neighbouring dimensions, where the family has the usual helper."""
        scope = vars(sys.modules[self.model_class.__module__])
        rotate = scope.get("rotate_half") or scope.get("rotate_every_two")
        return (
            rotate is not None
            and float(rotate(torch.arange(4.0).view(1, 1, 1, 4)).flatten()[0]) == -1
        )

    def whole(self, config: Config) -> Config:
        names = {"model_type": self.model_type, "architectures": [self.model_class.__name__]}
        return names | _NO_SPECIAL_TOKENS | config

    def parse(self, config: Config) -> Any:
        return library.parse(self.whole(config))

    def build(self, parsed: Any) -> Any:
        """With random weights, the same for the same name and shape."""
        return native_model(parsed, self._weights)

    def run(self, config: Config) -> Run | None:
        """None if transformers refuses the config, fails on it, or builds no tiny model."""
        if (key := json.dumps(config, sort_keys=True)) not in self._runs:
            try:
                self._runs[key] = self._run(config)
            except Exception as error:  # transformers' code, on a config that may make no sense
                self._runs[key], self.failure = None, one_line(error)
        return self._runs[key]

    def _run(self, config: Config) -> Run:
        parsed = self.parse(config)
        with recording.recorded() as reads:
            run = native_run(parsed, config, TOKENS, self._weights, reads)
        if run.logits is None or not run.logits.amax(-1).isfinite().all():
            raise ArchzooError("its logits are not finite")
        return run


def is_rope(key: str) -> bool:
    """Whether a `RopeSpec` field reads it."""
    shared = "rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"
    return key.partition(".")[0] in shared


def _glob(pattern: str) -> str | None:
    """For a regular expression that is searched for; None if it is more than text and gaps."""
    glob = re.sub(r"\.[*+]|\\d[*+]", "*", pattern.replace("\\.", "\0"))
    glob = re.sub(r"\*+", "*", f"*{glob}*".removeprefix("*^").removesuffix("$*")).replace("\0", ".")
    return glob if re.fullmatch(r"[\w.*]+", glob) else None


def _language_model(model_type: str) -> str:
    mapping, version = transformers.CONFIG_MAPPING, f"transformers {library.VERSION}"
    if model_type not in mapping:
        close = difflib.get_close_matches(model_type.lower(), list(mapping.keys()))
        hint = f" (the closest: {', '.join(close)})" if close else ""
        raise ArchzooError(f"{version} has no model_type {model_type!r:.80}{hint}; {_WITHOUT}")
    if "text_config" in mapping[model_type].sub_configs:
        text = library.parse_any({"model_type": model_type}).get_text_config()
        model_type = type(text).model_type  # a wrapper may pass its own name down
    if not library.has_class(model_type):
        raise ArchzooError(f"{version} has no causal language model for {model_type!r}; {_WITHOUT}")
    if mapping[model_type] in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise ArchzooError(
            f"{model_type} is an encoder or has one, and archzoo runs only decoder-only models"
        )
    return model_type
