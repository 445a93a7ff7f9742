import json
import math

import pytest
from pydantic import model_validator

import archzoo
import tiny_models
from archzoo import ArchzooError, BadCheckpoint, Unsupported
from tiny_models import assert_logits_match, edit_json


def rope(**settings):
    return {"rope_parameters": {"rope_theta": 100.0} | settings}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_size": "wide"}, "hidden_size='wide'"),
        ({"hidden_size": None}, "hidden_size=None"),
        ({"hidden_size": 32.5}, "hidden_size=32.5"),
        ({"vocab_size": -1}, "-1"),
        ({"vocab_size": 2**40}, str(2**40)),
        ({"num_hidden_layers": 0}, "block|num_hidden_layers"),
        ({"num_attention_heads": 0}, "0 attention heads|num_attention_heads"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"head_dim": 514}, "head_dim is 514"),
        ({"head_dim": 7}, "RoPE cannot rotate 7"),
        ({"rms_norm_eps": -1}, "eps"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps=nan"),
        ({"rms_norm_eps": {"__float__": "NaN"}}, "rms_norm_eps=nan"),
        ({"rms_norm_eps": float("inf")}, "epsilon cannot be inf"),
        ({"per_layer_config": {"1": {"head_dim": 4}}}, "cannot vary head_dim by layer"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "cannot vary skip by layer"),
        ({"per_layer_config": {"2": {}}}, r"per_layer_config\[2\].* from 0 to 1"),
        ({"per_layer_config": {"0": 3}}, "must be an object"),
        ({"per_layer_config": [{}]}, "must be an object"),
        ({"max_position_embeddings": 0}, "max_position_embeddings=0"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"tie_word_embeddings": "perhaps"}, "tie_word_embeddings='perhaps'"),
        ({"model_type": 3}, "model_type must be a name"),
        ({"architectures": "LlamaForCausalLM"}, "architectures a list"),
        ({"model_type": None, "architectures": None}, "neither model_type nor architectures"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantization_config \(gptq\).*bits"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"rope_scaling": {"factor": 2.0}}, "no rope_type"),
        (rope(rope_type="spiral"), "rope_type='spiral'"),
        (rope(rope_type="linear"), "linear scaling needs factor"),
        (rope(rope_type="linear", factor=2.0, twist=1), "twist"),
        (rope(rope_type="linear", factor=2.0, attn_factor=0.5), "attn_factor"),
        (rope(rope_theta=0), "rope_theta=0"),
        (rope(rope_type="longrope", short_factor=[1], long_factor=[1]), "need 4 entries"),
    ],
    ids=str,
)
def test_a_value_that_cannot_be_honoured_is_refused_by_name(folder, change, named):
    edit_json(folder / "config.json", **change)
    with pytest.raises(ArchzooError, match=named) as caught:
        archzoo.load(folder, "cpu")
    assert "config.json" in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"null", b"\xff\x00\xfe", b"[" * 100_000], ids=range(6)
)
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_broken_json_names_its_file(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(ArchzooError, match=name):
        archzoo.load(folder, "cpu")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(folder, reference, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_logits_match(archzoo.load(folder, "cpu"), reference)


def test_old_spellings_nulls_and_unread_keys(folder, reference):
    path = folder / "config.json"
    assert "rope_parameters" in json.loads(path.read_text())
    old = {"rope_theta": 100, "rope_scaling": None, "head_dim": None, "trainer": {"lr": 1}}
    edit_json(path, drop=["rope_parameters"], quantization_config=None, **old)
    model = archzoo.load(folder, "cpu")
    assert model.config.hidden_size == 32
    assert_logits_match(model, reference)


def test_the_first_spelling_found_wins_and_dots_reach_inside():
    class Family(archzoo.Config):
        width: int = archzoo.key(1, "d_model", "ffn.size")

    assert Family._parse({}).width == 1
    assert Family._parse({"width": 2}).width == 2
    assert Family._parse({"width": 2, "ffn": {"size": 3}}).width == 3
    assert Family._parse({"d_model": 4, "ffn": {"size": 3}}).width == 4


def test_infinity_as_transformers_saves_it():
    from transformers import Mamba2Config

    class Family(archzoo.Config):
        time_step_limit: tuple[float, float] = (1.0, 2.0)

    saved = json.loads(Mamba2Config().to_json_string())
    assert saved["time_step_limit"][1] == {"__float__": "Infinity"}
    for raw in saved, json.loads('{"time_step_limit": [0.0, Infinity]}'):
        assert Family._parse(raw).time_step_limit == (0, math.inf)


def test_per_layer_config_as_transformers_saves_it():
    from transformers import Gemma4Config

    class Family(archzoo.WindowedConfig):
        section = "text_config"
        per_layer = ("size", "num_key_value_heads")

        size: int = archzoo.key(1, "d_head", "head_dim")
        num_key_value_heads: int

    theirs = Gemma4Config(text_config={"num_hidden_layers": 12})
    raw = json.loads(theirs.to_json_string(use_diff=False))
    raw["text_config"]["d_head"] = raw["text_config"]["head_dim"]
    sizes = [layer.head_dim for layer in theirs.text_config.per_layer_config]
    assert len(set(sizes)) == 2
    config = Family._parse(raw)
    assert [config.layer(i).size for i in range(12)] == sizes
    raw["text_config"]["per_layer_config"]["03"] = {"head_dim": "wide"}
    with pytest.raises(BadCheckpoint, match=r"per_layer_config\[03\].*'wide'"):
        Family._parse(raw)
    raw["text_config"]["per_layer_config"]["03"] = {"sliding_window": 7}
    with pytest.raises(Unsupported, match="cannot vary sliding_window"):
        Family._parse(raw)
    Family.per_layer += ("sliding_window",)
    assert [Family._parse(raw).window(i) for i in (3, 4, 5)] == [7, config.sliding_window, None]


def test_overrides_that_change_nothing_are_accepted(folder, reference):
    same = {"hidden_size": 32, "attention_dropout": 0.0, "skip": []}
    edit_json(folder / "config.json", per_layer_config={"0": same, "1": {}})
    assert_logits_match(archzoo.load(folder, "cpu"), reference)


def test_a_validator_sees_the_text_section():
    class Family(archzoo.Config):
        section = "text_config"
        width: int = 0

        @model_validator(mode="before")
        @classmethod
        def _from_halves(cls, raw):
            return raw | {"width": 2 * raw["half"]}

    assert Family._parse({"half": 1, "text_config": {"half": 4}}).width == 8
    assert Family._parse({"half": 1}).width == 2


@pytest.mark.parametrize(
    ("stated", "same"),
    [
        ({"attn_factor": 0.8782488562869419}, {"attention_factor": 1.0}),  # 1 / (1 + ln(4) / 10)
        ({"attn_factor": 1.0, "extrapolation_factor": 1.0}, {}),
        ({"attn_factor": 0.5, "attention_factor": 1.5}, {"attention_factor": 1.5}),
        ({"extrapolation_factor": 0.0, "attention_factor": 1.0}, {"rope_type": "linear"}),
    ],
    ids=str,
)
def test_yarns_own_spellings(tmp_path, stated, same):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    reference = tiny_models.save(tmp_path, rope_scaling=yarn | same)
    edit_json(tmp_path / "config.json", **rope(**yarn | stated))
    assert_logits_match(archzoo.load(tmp_path, "cpu"), reference)
