"""Each mistake raises the class that the manual gives for it."""

import json

import pytest

import archzoo
from archzoo import BadCheckpoint, BadRequest, EngineDead, Unsupported


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"backend": "other"}, BadRequest),
        ({"backend": "flashinfer"}, Unsupported),
        ({"tensor_parallel": 3}, BadRequest),
        ({"pipeline_parallel": 3}, BadRequest),
        ({"cache_tokens": 10**15}, BadRequest),
        ({"subfolder": "other"}, BadRequest),
    ],
    ids=str,
)
def test_options_of_load(checkpoint, options, kind):
    with pytest.raises(kind):
        archzoo.load(checkpoint, "cpu", **options)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"hidden_act": "other"}, Unsupported),
        ({"head_dim": 1024}, Unsupported),
        ({"model_type": "other", "architectures": ["Other"]}, Unsupported),
        ({"hidden_size": 64}, BadCheckpoint),
        ({"num_key_value_heads": 3}, BadCheckpoint),
    ],
    ids=str,
)
def test_configs(folder, change, kind):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(kind):
        archzoo.load(folder, "cpu")


def test_calls(checkpoint):
    with archzoo.load(checkpoint, "cpu", cache_tokens=16) as model:
        for prompts, options in ([[]], {}), ("a", {"top_p": 2}), ("a", {"max_new_tokens": 99}):
            with pytest.raises(BadRequest):
                model.generate(prompts, **options)
    with pytest.raises(EngineDead):
        model.generate("a")
