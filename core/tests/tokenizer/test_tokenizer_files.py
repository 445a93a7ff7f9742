"""Which files make a tokenizer, when they are read, and that the ids are AutoTokenizer's."""

import base64
import json
import shutil

import pytest
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer

import archzoo
import tiny_models
from archzoo.checkpoint.source import Source
from archzoo.tokenizer.tokenizer import Tokenizer
from tiny_models import edit_json

HELLO = [{"role": "user", "content": "hello"}]
TEXTS = ["hello world", " hello", "<s>hello<end>world</s> hello", "a\nhello  é"]


def open_tokenizer(folder):
    source = Source(folder)
    return Tokenizer(source, source.config(), False)


def assert_as_auto_tokenizer(folder):
    ours, theirs = open_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for special in True, False:
        ids = ours.encode(TEXTS, special)
        assert ids == theirs(TEXTS, add_special_tokens=special).input_ids
        assert [ours.decoder(False).decode(row) for row in ids] == theirs.batch_decode(ids)
    return ours, theirs


def write_tekken(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"he", b"ll", b"hell"]
    specials = ["<unk>", "<s>", "</s>", "<pad>", "<end>"]
    sizes = {"default_vocab_size": len(pieces) + 8, "default_num_special_tokens": 8}
    document = {
        "config": {"pattern": r"\p{L}+|\s+|.", "version": "v7", **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [{"rank": i, "token_str": name} for i, name in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(document))


@pytest.mark.parametrize("tekken", [False, True])
def test_no_temporary_space_is_an_error_that_passes(folder, monkeypatch, tekken):
    if tekken:
        (folder / "tokenizer.json").unlink()
        write_tekken(folder)
    model = archzoo.load(folder, "cpu", cache_tokens=64)
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(folder / "absent"))
        with pytest.raises(archzoo.ArchzooError, match="set TMPDIR"):
            model.generate([[5]], 1)
    assert model.tokenizer.decode(model.tokenizer.encode("hello")).endswith("hello")


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "tekken.json", "vocab.json"])
def test_a_loaded_model_no_longer_needs_its_folder(folder, vocabulary):
    if vocabulary != "tokenizer.json":
        (folder / "tokenizer.json").unlink()
    if vocabulary == "tekken.json":
        write_tekken(folder)
    if vocabulary == "vocab.json":
        tiny_models.byte_level().model.save(str(folder))
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    (folder / "chat_template.jinja").write_text("!" + tiny_models.TEMPLATE)
    expected, model = archzoo.load(folder, "cpu").chat(HELLO, 4), archzoo.load(folder, "cpu")
    shutil.rmtree(folder)
    assert model.chat(HELLO, 4) == expected
    assert model.tokenizer.decode(expected[0].prompt_token_ids) == "!<s>user: hello<end>assistant:"


def test_loading_does_not_parse_the_tokenizer(folder):
    (folder / "tokenizer.json").write_text("{")
    assert len(archzoo.load(folder, "cpu").logits([[3, 4]])[0]) == 2


@pytest.mark.parametrize("settings", [None, {}, {"tokenizer_class": "GPT2Tokenizer"}], ids=str)
def test_special_tokens_that_come_from_the_class(tmp_path, settings):
    raw = tiny_models.byte_level()
    raw.add_special_tokens(["<|endoftext|>"])
    raw.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "config.json", model_type="gpt2")
    if settings is not None:
        edit_json(tmp_path / "tokenizer_config.json", **settings)
    ours, theirs = open_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.tokenizer.special_tokens_map == theirs.special_tokens_map != {}
    assert ours.end_tokens == {raw.token_to_id("<|endoftext|>")}


def test_the_class_adds_no_token_that_the_model_has_never_seen(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    tokenizer = open_tokenizer(folder).tokenizer
    assert tokenizer.get_vocab() == tiny_models.byte_level().get_vocab()
    assert tokenizer.special_tokens_map == {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize("saved_with", ["normalizer", "metaspace"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"legacy": False}, {"legacy": True}, {"legacy": False, "add_prefix_space": False}],
    ids=str,
)
def test_the_space_before_a_text_follows_the_settings(folder, settings, saved_with):
    raw = tiny_models.sentencepiece()
    if saved_with == "metaspace":
        raw.normalizer, raw.pre_tokenizer = None, pre_tokenizers.Metaspace(split=False)
    tiny_models.save_tokenizer(folder, raw)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    ours, _ = assert_as_auto_tokenizer(folder)
    [ids] = ours.encode(["<end>world"], False)
    assert (raw.id_to_token(ids[1]) == "▁w") == bool(settings.get("legacy"))


def test_a_file_that_adds_no_space_gets_none(folder):
    raw = tiny_models.sentencepiece()
    raw.normalizer = normalizers.Replace(" ", "▁")
    tiny_models.save_tokenizer(folder, raw)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    assert open_tokenizer(folder).encode(TEXTS, True) == [raw.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("settings", [None, {"add_bos_token": True, "bos_token": "<s>"}], ids=str)
def test_tekken(tmp_path, settings):
    write_tekken(tmp_path)
    edit_json(tmp_path / "config.json", model_type="mistral")
    if settings is not None:
        edit_json(tmp_path / "tokenizer_config.json", **settings)
    ours, _ = assert_as_auto_tokenizer(tmp_path)
    assert ours.encode(["hello"], True) == [[*[1] * bool(settings), 8 + 258, 8 + ord("o")]]
    assert ours.end_tokens == {2}


def test_tekken_starts_with_bos_where_mistrals_own_tokenizer_is_installed(tmp_path, monkeypatch):
    write_tekken(tmp_path)
    edit_json(tmp_path / "config.json", model_type="mistral")
    monkeypatch.setattr("archzoo.tokenizer.fast.find_spec", "mistral_common".__eq__)
    tokenizer = open_tokenizer(tmp_path)
    assert tokenizer.encode(["he"], True) == [[1, 8 + 256]]
    assert tokenizer.encode(["he"], False) == [[8 + 256]]


def test_an_adapter_supplies_only_what_it_has(checkpoint, tmp_path):
    base = open_tokenizer(checkpoint)
    assert base.for_adapter(Source(tmp_path)) is base
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}own")
    assert base.for_adapter(Source(tmp_path)).render(HELLO, {}) == "<s>own"
    (tmp_path / "chat_template.jinja").unlink()
    raw = tiny_models.sentencepiece()
    tiny_models.save_tokenizer(tmp_path, raw)
    edit_json(tmp_path / "tokenizer_config.json", drop=["chat_template"])
    own = base.for_adapter(Source(tmp_path))
    assert own.encode(["a"], True) == [raw.encode("a").ids]
    assert own.render(HELLO, {}) == base.render(HELLO, {}) == "<s>user: hello<end>assistant:"


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizers(name):
    ours, theirs = assert_as_auto_tokenizer(name)
    assert ours.tokenizer.special_tokens_map == theirs.special_tokens_map
