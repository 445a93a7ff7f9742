import json

import pytest

import archzoo
from archzoo import ArchzooError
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
        ({"head_dim": 512}, "head_dim is 512"),
        ({"head_dim": 7}, "rotary cannot turn 7"),
        ({"rms_norm_eps": -1}, "eps"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps=nan"),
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
