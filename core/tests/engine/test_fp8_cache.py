"""An FP8 cache, against transformers with a cache that rounds what it is given."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

import archzoo
from archzoo import ArchzooError
from archzoo.quant.kv_scales import file_scales
from tiny_models import assert_logits_match, editing_weights, tokens

IDS = tokens(12)
SCALES = [(0.004, 0.03), (0.7, 0.002)]  # some so small that values are clamped


class Rounding(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, layer, *rest, **more):
        rounded = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), self.scales[layer], strict=True)
        )
        return super().update(*rounded, layer, *rest, **more)


def check(source, reference, scales, **options):
    expected = reference(torch.tensor([IDS]), past_key_values=Rounding(scales)).logits[0]
    with archzoo.load(source, "cpu", kv_cache_dtype="fp8", max_batch_tokens=5, **options) as model:
        torch.testing.assert_close(model.logits([IDS])[0], expected, atol=1e-4, rtol=0)
        assert {c.keys.dtype for c in model._engine.runner.kv_cache.layers.values()} == {
            torch.float8_e4m3fn
        }


def test_without_scales_they_are_one(checkpoint, reference):
    check(checkpoint, reference, [(1, 1)] * 2)


@pytest.mark.parametrize(
    "name",
    [
        "self_attn.{}_scale",
        "self_attn.{0}_proj.{0}_scale",
        "self_attn.qkv_proj.{}_scale",
        "self_attn.attn.{}_scale",
        "self_attn.{}_proj.output_scale",
        "self_attn.{}_cache.scale",
        "attention.{}_fake_quantizer.qscale_act",
        "self_attn.kv_scale",
    ],
)
def test_scales_under_every_name(folder, reference, name):
    with editing_weights(folder) as stored:
        for layer, pair in enumerate(SCALES):
            stored[f"model.layers.{layer}.self_attn.prob_output_scale"] = torch.tensor(9.0)
            for side, scale in zip("qkv", (9.0, *pair), strict=True):
                stored[f"model.layers.{layer}.{name.format(side)}"] = torch.tensor([scale, 1e-3])
    check(folder, reference, SCALES if "{" in name else [(v, v) for _, v in SCALES])
    assert_logits_match(archzoo.load(folder, "cpu"), reference)


def scale_file(ranks, model_type="llama", dtype="float8_e4m3fn"):
    return {"model_type": model_type, "kv_cache": {"dtype": dtype, "scaling_factor": ranks}}


def test_a_scale_file_wins_over_the_checkpoint(folder, reference):
    with editing_weights(folder) as stored:
        stored["model.layers.0.self_attn.k_scale"] = torch.tensor(0.0)
    with pytest.raises(ArchzooError, match="k_scale must be positive"):
        archzoo.load(folder, "cpu", kv_cache_dtype=torch.float8_e4m3fn)
    path = folder / "scales.json"
    path.write_text(json.dumps(scale_file({0: {0: 0.003, 1: 0.3}, 1: {0: 0.005, 1: 0.1}})))
    check(folder, reference, [(0.005, 0.005), (0.3, 0.3)], kv_cache_scales=path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (scale_file({0: {0: 1, 1: 1}}, model_type="gptj"), "for gptj, not for llama"),
        (scale_file({0: {0: 1, 1: 1}}, dtype="float8_e5m2"), "float8_e5m2"),
        (scale_file({0: {0: 1}}), "layers 0 to 1"),
        (scale_file({0: {0: 1, 1: -1}}), "greater than"),
        (None, "not a readable JSON file"),
    ],
)
def test_a_bad_scale_file_is_refused(checkpoint, tmp_path, content, message):
    if content is not None:
        (tmp_path / "scales.json").write_text(json.dumps(content))
    with pytest.raises(ArchzooError, match=message):
        archzoo.load(checkpoint, kv_cache_dtype="fp8", kv_cache_scales=tmp_path / "scales.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
        ({"kv_cache_scales": "a.json"}, "needs kv_cache"),
    ],
)
def test_bad_options_are_refused(checkpoint, options, message):
    with pytest.raises(ArchzooError, match=message):
        archzoo.load(checkpoint, "cpu", **options)


NUMBERED = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.dictionaries(st.sampled_from(["0", "1", "-1", "x"]), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=100)
@given(
    st.binary(max_size=8) | (NUMBERED | NUMBERED.map(scale_file)).map(json.dumps).map(str.encode)
)
def test_any_scale_file_is_read_or_refused(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "scales.json"
    path.write_bytes(content)
    try:
        scales = file_scales(path, "llama", 1)
    except ArchzooError as error:
        assert "scales.json" in str(error)
    else:
        assert scales.keys() == {0} and 0 < scales[0][0] < torch.inf
