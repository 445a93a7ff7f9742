"""Quantised weights, through the plugin's weight map and layers."""

import json
import warnings
from collections.abc import Sequence
from functools import partial

import torch
from safetensors.torch import save_file

import archzoo
from archzoo import ArchzooWarning, testing
from archzoo_conformance import rounding, tolerance
from archzoo_conformance.checks import variants
from archzoo_conformance.comparison import compare
from archzoo_conformance.oracles.transformers_model import TransformersOracle
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_LENGTH, _DECODED = 20, 3
_PROMPTS, _PROMPT = 12, 6


def cases(examples: Sequence[tuple[str, TinyCheckpoint]]) -> variants.Cases:
    """One example for each set of tensor names."""
    for label, tiny in {frozenset(t.tensors): (n, t) for n, t in reversed(examples)}.values():
        yield f"{label}, stored in FP8", partial(_stored, tiny)
    label, tiny = examples[0]
    yield f"{label}, quantised to int8 as it loads", partial(_as_it_loads, tiny)
    if isinstance(tiny.oracle, TransformersOracle):  # plain torch may multiply in any way
        yield f"{label}, with FP8 activations", partial(_activations, tiny)


def _stored(base: TinyCheckpoint) -> Result:
    """Every matrix, with a power of two for each row's scale, so that bf16 holds the product."""
    bindings = [b for ways in testing.rules(base.plan) for way in ways for b in way]
    mapped = {b.name for b in bindings if b.slots[0].attribute != "bias"}  # experts' are stacked
    stored, plain = dict(base.tensors), dict(base.tensors)
    for name, tensor in base.tensors.items():
        if tensor.ndim > 1 and tensor.is_floating_point() and name in mapped:
            spread = torch.arange(tensor.shape[-2])[:, None] % 3
            scales = (tensor.float().abs().amax(-1, keepdim=True) / 448 + 1e-20).log2().ceil()
            stored[f"{name}_scale"] = scales = (scales + spread).exp2()
            stored[name] = (tensor / scales).to(torch.float8_e4m3fn)
            plain[name] = (stored[name].float() * scales).to(tensor.dtype)
    with TinyCheckpoint(base.architecture, base.config, base.seed, plain) as tiny:
        config = tiny.raw | {"quantization_config": {"quant_method": "fp8"}}
        (tiny.folder / "config.json").write_text(json.dumps(config))
        save_file(stored, tiny.folder / "model.safetensors")
        with _load(tiny, None) as model:
            return compare(model, tiny.oracle, _scenario(tiny))


def _as_it_loads(base: TinyCheckpoint) -> Result:
    with _load(base, "int8") as model, _as_rounded(base, model) as tiny:
        return compare(model, tiny.oracle, _scenario(tiny))


def _activations(base: TinyCheckpoint) -> Result:
    """As in 16 bits, the bound is the reference's own error with its inputs rounded to FP8.

    No closer match can be asked: a value between two FP8 numbers may fall either way.
    """
    prompts = [base.tokens(("activations", n), _PROMPT) for n in range(_PROMPTS)]
    with _load(base, "fp8", "fp8") as model, _as_rounded(base, model) as tiny:
        ours, oracle = torch.cat(model.logits(prompts)), tiny.oracle
        expected = torch.cat([oracle.logits(Tokens(ids)) for ids in prompts])
        with rounding.FP8Inputs():
            own = torch.cat([oracle.once(Tokens(ids)) for ids in prompts])
    verdict = tolerance.by_own_error(ours, own, expected)
    return Result(status=verdict.status, verdict=verdict, reference=oracle.name)


def _as_rounded(base: TinyCheckpoint, model: archzoo.Model) -> TinyCheckpoint:
    """The reference gets the rounded weights back through the map."""
    tensors, changed = dict(base.tensors), testing.transformed(base.plan)
    for way in reversed(range(max(len(ways) for ways in testing.rules(base.plan)))):
        for name, tensor in testing.exported(model, way).items():
            if name in tensors and name not in changed and tensor.shape == tensors[name].shape:
                tensors[name] = tensor
    return TinyCheckpoint(base.architecture, base.config, base.seed, tensors)


def _load(tiny: TinyCheckpoint, quantize: str | None, activations: str = "auto") -> archzoo.Model:
    with warnings.catch_warnings(action="ignore", category=ArchzooWarning):  # on memory
        return archzoo.load(
            tiny.folder,
            "cpu",
            plugin=tiny.architecture,
            backend="torch",
            quantize=quantize,
            activation_dtype=activations,
            cache_tokens=8 * _LENGTH,
            max_length=tiny.room(_LENGTH) + 1,
        )


def _scenario(tiny: TinyCheckpoint) -> Scenario:
    ids = tiny.tokens("quantised", tiny.room(_LENGTH))
    return Scenario([[Tokens(ids)], [Tokens(ids, max(1, len(ids) - _DECODED))]])
