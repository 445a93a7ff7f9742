"""A model as its config describes it, and giving it weights."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from archzoo.checkpoint.source import Source
from archzoo.device import known_dtype
from archzoo.distributed.coordinator import Coordinator
from archzoo.errors import BadCheckpoint, Unsupported, warn
from archzoo.kernels.backend import Backend
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.classifier import Classifier
from archzoo.layers.linear import Linear
from archzoo.layers.rotary import Rotary
from archzoo.loader.allocate import arrange
from archzoo.loader.bindings import Alternatives, bind
from archzoo.loader.fill import load_weights, randomize
from archzoo.loader.match import Match, drop_absent_head, match
from archzoo.loader.tensors import open_tensors
from archzoo.quant.formats.base import Format
from archzoo.quant.formats.detect import side_format, stated_format
from archzoo.quant.kv_scales import Scales, stored_scales
from archzoo.quant.matrix import Quantised
from archzoo.quant.quantiser import Quantiser
from archzoo.quant.stored import LazyTensor
from archzoo.registry.architecture import Architecture
from archzoo.registry.config import Config
from archzoo.registry.plugins import choose

_CLASSIFIER = "ForSequenceClassification"


@dataclass(frozen=True)
class Blueprint:
    """All that follows from config.json: a model with no memory yet."""

    raw: dict[str, Any]
    architecture: Architecture
    config: Config
    module: CausalLM
    format: Format | None = None
    """How the config says that the weights are quantised."""

    @classmethod
    def read(cls, source: Source, plugin: str | Architecture | None) -> "Blueprint":
        raw = source.config()
        if isinstance(plugin, Architecture):
            chosen = plugin
        else:
            chosen = choose(raw, plugin, source.arguments)
        config = chosen._parse(raw)
        stated = stated_format(raw, config._section)
        plan = cls(raw, chosen, config, chosen._build(config).eval(), stated)
        if any(str(name).endswith(_CLASSIFIER) for name in raw.get("architectures") or ()):
            plan.add_classifier(_labels(raw))
        return plan

    def add_classifier(self, labels: int) -> Classifier:
        if any(isinstance(layer, Linear) for layer in self.module.head.children()):
            name = self.architecture.model_type
            raise Unsupported(f"a classifier of {name} has several layers; only one is supported")
        pad_token = (self.section or self.raw).get("pad_token_id")
        self.module._classifier = added = Classifier(self.module.head.inputs, labels, pad_token)
        return added

    @contextmanager
    def tensors(
        self, source: Source, rules: list[Alternatives]
    ) -> Iterator[Mapping[str, LazyTensor]]:
        """The stored tensors, with those of each quantised weight as one."""
        with open_tensors(source, rules) as tensors:
            found = self.format or side_format(tensors, source.json)
            yield tensors if found is None else found.gather(tensors)

    @property
    def section(self) -> dict[str, Any]:
        """The language model's own keys, if the config is a multimodal one."""
        return self.raw.get(self.config._section or "") or {}

    @property
    def max_positions(self) -> int | None:
        """The hard limit on a sequence's length, if a layer has one, as learned positions do."""
        limits = (getattr(layer, "max_positions", None) for layer in self.module.modules())
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def context_length(self) -> int:
        """`max_position_embeddings`, or the length to which YaRN or dynamic RoPE scaling extends.

        Whoever adds the scaling to a config seldom raises that key too.
        """
        specs = (layer.spec for layer in self.module.modules() if isinstance(layer, Rotary))
        scaled = (
            int(min((spec.original_length or 0) * (spec.factor or 1), sys.maxsize))
            for spec in specs
            if spec.kind in ("yarn", "dynamic")
        )
        return max([self.config.max_position_embeddings, *scaled])

    @property
    def stated_dtype(self) -> torch.dtype | None:
        stated = (own.get(k) for own in (self.raw, self.section) for k in ("dtype", "torch_dtype"))
        return known_dtype(next(filter(None, stated), None))

    def fill(
        self,
        source: Source,
        device: torch.device,
        dtype: torch.dtype | None,
        backend: Backend,
        random_weights: bool = False,
        *,
        quantiser: Quantiser | None = None,
        read_scales: bool = False,
        ranks: Coordinator | None = None,
    ) -> Scales:
        """Give the module its weights; by default in the checkpoint's dtype.

        With `read_scales`, the result is the checkpoint's scales for an FP8 KV cache.
        """
        module, weight_map = self.module, self.architecture._weight_map(self.config)
        rules, dtype = bind(module, weight_map), dtype or self.stated_dtype
        if random_weights:
            if self.format is not None and quantiser is None:
                quantiser = self.format.imitation()
                if quantiser is None:
                    warn("random weights are not quantised as the config says; pass quantize")
            dtype = dtype or torch.bfloat16
            randomize(module, device, dtype, backend.transposes(device, dtype), quantiser)
            arrange(module, backend, dtype)
            return {}
        with self.tensors(source, rules) as tensors:
            scales = stored_scales(tensors) if read_scales else {}
            rules = drop_absent_head(module, self.raw, rules, tensors, source.matching(["*.json"]))
            matches = match(rules, tensors, weight_map.ignore, module.head.tied)
            module._stored_shapes = {b.name: tensors.get(t.name, t).shape for b, t in matches}
            dtype = dtype or _stored_dtype(matches)
            transposed, ranks = backend.transposes(device, dtype), ranks or Coordinator()
            if ranks.size > 1:
                ranks.agree("load", checkpoint=_sample(matches))
            load_weights(module, matches, device, dtype, transposed, quantiser, ranks.check)
        arrange(module, backend, dtype)
        return scales


def _labels(raw: Mapping[str, Any]) -> int:
    """transformers saves neither key for its default of two."""
    names = raw.get("id2label")
    labels = raw.get("num_labels", len(names) if isinstance(names, Mapping) else 2)
    if type(labels) is not int or not 0 < labels < 2**31:
        raise BadCheckpoint(f"config.json: num_labels or id2label gives {labels!r:.40} labels")
    return labels


def _sample(matches: list[Match]) -> list[torch.Tensor]:
    """The first values of the smallest vector and matrix, which tell most checkpoints apart."""
    plain = [tensor for _, tensor in matches if not isinstance(tensor, Quantised)]
    by_size = sorted(plain, key=lambda tensor: -prod(tensor.shape))
    smallest = {len(tensor.shape): tensor for tensor in by_size if len(tensor.shape) in (1, 2)}
    return [tensor.read().flatten()[:32] for tensor in smallest.values()]


def _stored_dtype(matches: list[Match]) -> torch.dtype:
    """The dtype of most unquantised matrices, or if there are none, of the other tensors."""
    plain = [tensor for _, tensor in matches if not isinstance(tensor, Quantised)]
    counts = Counter(t.dtype for t in [t for t in plain if len(t.shape) > 1] or plain)
    return known_dtype(max(counts, key=counts.__getitem__, default=None)) or torch.float32
