"""A family's examples as checkpoints, with the logits that transformers gives for them."""

import re
import warnings
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

import archzoo
from archzoo import Architecture
from archzoo_conformance import tolerance
from archzoo_conformance.keys.edits import Config
from archzoo_conformance.oracles import library
from archzoo_conformance.scaffold.port.family import TOKENS, Family
from archzoo_conformance.scaffold.port.tensors import Checkpoint

_SAME = 1e-4
"""The relative error in a token's logits below which two fp32 models are the same."""


class Sample:
    def __init__(self, family: Family, example: Config, parent: Path) -> None:
        self.config = family.whole(example)
        self.folder = folder = Path(mkdtemp(dir=parent))
        run, parsed = family.run(example), family.parse(example)
        assert run is not None and run.logits is not None
        self._logits = run.logits
        (folder / "config.json").write_text(parsed.to_json_string(), encoding="utf-8")
        model = family.build(parsed)
        kinds = {type(module).__name__ for module in model.modules()}
        self.norms = {kind for kind in ("LayerNorm", "RMSNorm") if any(kind in k for k in kinds)}
        self.has_experts = any(re.search("Expert|MoE$|MoeBlock", kind) for kind in kinds)
        save_file(library.saved(model), folder / "model.safetensors")
        self._model = model

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """With the head untied, since some checkpoints store even a tied one."""
        model, generator = self._model, torch.Generator().manual_seed(0)
        if (head := model.get_output_embeddings()) is not None:
            head.weight = nn.Parameter(torch.randn(head.weight.shape, generator=generator))
        return Checkpoint(library.saved(model), library.saved(model, original_format=False))

    def is_matched_by(self, architecture: Architecture) -> bool:
        sizes: dict[str, Any] = {"max_length": 64, "cache_tokens": 256}
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                archzoo.load(
                    self.folder, "cpu", torch.float32, plugin=architecture, backend="torch", **sizes
                ) as model,
            ):
                (logits,) = model.logits([TOKENS])
        except Exception:  # any plugin's code, on another family's checkpoint
            return False
        same_shape = logits.shape == self._logits.shape
        return same_shape and bool(tolerance.relative_errors(logits, self._logits).max() < _SAME)
