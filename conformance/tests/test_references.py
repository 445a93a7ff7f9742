"""Twins, plain references and known faults, as an outsider would write them."""

import sys
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations import hub_kernels

import archzoo
from archzoo import WeightMap
from archzoo_conformance import KnownFault, Plain, Twin, Unsupported
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.keys.runs import Weights

KNOWN_FAULTS = []


class Llama(Plain):
    def blocks(self):
        return self.config["num_hidden_layers"]

    def embed(self, ids):
        return self.weight("model.embed_tokens.weight")[ids]

    def block(self, h, index):
        at = f"model.layers.{index}"
        h = h + self.attention(self.norm(h, f"{at}.input_layernorm"), f"{at}.self_attn")
        return h + self.mlp(self.norm(h, f"{at}.post_attention_layernorm"), f"{at}.mlp")

    def head(self, h):
        return self.linear(self.norm(h, "model.norm"), "lm_head")

    def linear(self, x, name):
        return x @ self.weight(f"{name}.weight").T

    def norm(self, x, name):
        normed = F.rms_norm(x.float(), x.shape[-1:], eps=self.config.get("rms_norm_eps", 1e-6))
        return normed.to(self.dtype) * self.weight(f"{name}.weight")

    def mlp(self, x, at):
        gated = F.silu(self.linear(x, f"{at}.gate_proj")) * self.linear(x, f"{at}.up_proj")
        return self.linear(gated, f"{at}.down_proj")

    def attention(self, x, at):
        q, k, v = (
            self.linear(x, f"{at}.{part}_proj").unflatten(1, (-1, 16)).transpose(0, 1)
            for part in "qkv"
        )
        q, k = self.turn(q), self.turn(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.linear(mixed.transpose(0, 1).flatten(1), f"{at}.o_proj")

    def turn(self, x):
        positions = torch.arange(x.shape[1])[:, None]
        base = torch.tensor(self.config["rope_theta"])
        if scaling := self.config.get("rope_scaling"):
            limit, factor = self.config["max_position_embeddings"], scaling["factor"]
            length = (positions + 1).clamp(min=max(self.prompt_length, limit))
            base = base * (factor * length / limit - factor + 1) ** (16 / 14)
        angles = positions / base ** (torch.arange(8) / 8)
        (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x), angles.sin().to(x)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Opaque(Llama):
    """It shows its blocks, but not their parts."""

    def block(self, h, index):
        return Llama(self.config, self.tensors).block(h, index)


def twin(config, tensors):
    return Twin({**config, "model_type": "llama"}, tensors)


def native(config, tensors):
    return None


def declining(config, tensors):
    raise Unsupported("it has no rotary")


def confused(config, tensors):
    return "llama"


@pytest.fixture
def own(family, monkeypatch):
    """Llama under a name that transformers lacks, with a reference from this file."""
    monkeypatch.setitem(sys.modules, "own_references", sys.modules[__name__])

    def make(reference, example=None, block=None, **fields):
        right = family("llama").weights
        fields["weights"] = WeightMap(
            right.model, blocks=right.blocks, block=right.block | (block or {})
        )
        fields = {"model_type": "own"} | fields
        return family("llama", example, reference=f"own_references:{reference}", **fields)

    return make


@pytest.mark.parametrize(
    ("reference", "name"), [("Llama", "plain torch"), ("twin", "twin on Llama")]
)
def test_a_right_plugin_passes_in_every_dtype(reference, name, own, results):
    targets = [PLAIN, PLAIN._replace(dtype=torch.bfloat16)]
    found = list(results(own(reference), "prefill", "decode", "weights", targets=targets))
    assert [result.status for result in found] == ["passed"] * 5, found
    assert all(result.reference.startswith(name) for result in found)


@pytest.mark.parametrize("reference", ["Llama", "twin"])
def test_rotary_that_depends_on_length_is_decoded_as_generation_does(reference, own, results):
    dynamic = {"max_position_embeddings": 20, "rope_scaling": {"type": "dynamic", "factor": 3.0}}
    found = list(results(own(reference, dynamic), "prefill", "decode", "ragged", "prefix"))
    assert [result.status for result in found] == ["passed"] * 4, found


@pytest.mark.parametrize(
    ("reference", "part"), [("Llama", "mlp"), ("twin", "mlp"), ("Opaque", "unknown")]
)
def test_a_wrong_map_fails_though_it_lays_out_the_checkpoint(reference, part, own, results):
    swapped = own(reference, block={"mlp.{gate,up,down}": "mlp.{up,gate,down}_proj"})
    (found,) = results(swapped, "prefill")
    assert (found.first_divergence.block, found.first_divergence.part) == (0, part)


@pytest.mark.parametrize("reference", ["Llama", "twin", "native"])
def test_a_wrong_name_fails(reference, own, results):
    (found,) = results(own(reference, block={"attn_norm": "ln_1"}, model_type="llama"), "prefill")
    assert found.status == "failed" and "input_layernorm" in found.reason


@pytest.mark.parametrize(
    ("reference", "status", "reason"),
    [
        ("native", "skipped", "no class for the model_type 'own'"),
        ("declining", "skipped", "it has no rotary"),
        ("confused", "failed", "must return a Twin"),
        ("absent", "failed", "cannot import the reference"),
    ],
)
def test_no_check_passes_without_a_reference(reference, status, reason, own, results):
    found = list(results(own(reference)))
    assert {result.status for result in found} == {status}
    assert all(reason in result.reason for result in found)


def test_the_keys_check_says_so_if_it_could_try_none(own, results, monkeypatch):
    monkeypatch.setattr(Weights, "__missing__", lambda self, key: torch.full(key[1], torch.nan))
    (found,) = results(own("Llama"), "keys")
    assert found.status == "failed" and "not finite" in found.reason


@pytest.mark.slow
def test_checks_that_run_one_by_one_share_the_search(own, results, monkeypatch):
    architecture, sizes = own("Llama"), []
    first = [(r.case, r.status) for r in results(architecture, "depth")]
    monkeypatch.setattr(Weights, "__missing__", lambda self, key: sizes.append(key))
    assert [(r.case, r.status) for r in results(architecture, "depth")] == first and not sizes


def test_a_default_that_the_reference_lacks_is_skipped(own, results):
    found = results(own("Llama", {"rms_norm_eps": 1e-3}), "defaults")
    statuses = {result.case.split()[-1]: result.status for result in found}
    assert (statuses["rms_norm_eps"], statuses["rope_theta"]) == ("passed", "skipped")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "skipped"),
        ({"mend": lambda config: {**config, "rope_theta": config["rope_theta"] * 2}}, "passed"),
        ({"versions": "<5"}, "failed"),
        ({"when": lambda config: False}, "failed"),
    ],
)
def test_known_faults(options, status, own, results, monkeypatch):
    def halving(config, tensors):
        return twin({**config, "rope_theta": config["rope_theta"] / 2}, tensors)

    fault = KnownFault("llama", "it halves the base", **{"when": bool, "versions": ">=5"} | options)
    monkeypatch.setitem(globals(), "halving", halving)
    monkeypatch.setitem(globals(), "KNOWN_FAULTS", [fault])
    (found,) = results(own("halving"), "prefill")
    said = "transformers>=5: it halves the base" in str([found.reason, *found.notes])
    assert (found.status, said) == (status, status != "failed")


def test_yarns_attn_factor_which_transformers_ignores_is_checked(family, results):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    (found,) = results(family("llama", {"rope_scaling": yarn | {"attn_factor": 0.6}}), "prefill")
    assert found.status == "passed", found


def test_no_reference_downloads_a_kernel_beside_a_gpu(results, monkeypatch):
    code, asked = import_module("transformers.models.rwkv.modeling_rwkv"), []
    for name in "is_ninja_available", "is_torch_cuda_available", "is_kernels_available":
        monkeypatch.setattr(code, name, lambda: True)
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: asked.append(name))
    assert next(results(archzoo.architectures()["rwkv"], "prefill")).status == "passed"
    assert asked == []
