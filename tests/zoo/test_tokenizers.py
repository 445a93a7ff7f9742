"""Tokenizers that are not a tokenizer.json generate from text, or say what to install or pass."""

import io
import json
import shutil
import sys

import pytest

import archzoo
from zoo import kit

sentencepiece = pytest.importorskip("sentencepiece")
TEXT = "the License"
# In the manner of transformers 4.30: the vocabulary is loaded late, and `_pad` has its old form.
OLD_CODE = """
import sentencepiece
from transformers import PreTrainedTokenizer


class OldTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, **kwargs):
        super().__init__(**kwargs)
        self.sp_model = sentencepiece.SentencePieceProcessor(vocab_file)

    @property
    def vocab_size(self):
        return self.sp_model.get_piece_size()

    def get_vocab(self):
        return {self.sp_model.id_to_piece(i): i for i in range(self.vocab_size)}

    def _tokenize(self, text):
        return self.sp_model.encode(text, out_type=str)

    def _convert_token_to_id(self, token):
        return self.sp_model.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.sp_model.id_to_piece(index)

    def convert_tokens_to_string(self, tokens):
        return self.sp_model.decode(tokens)

    def build_inputs_with_special_tokens(self, first, second=None):
        return [1, 1, *first]

    def _pad(self, inputs, max_length, padding_strategy, pad_to_multiple_of, return_attention_mask):
        return inputs
"""
OWN_CODE = {"auto_map": {"AutoTokenizer": ["tokenization_old.OldTokenizer", None]}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, proto = tmp_path_factory.mktemp("sentencepiece"), io.BytesIO()
    lines = (kit.ROOT / "LICENSE").read_text().splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=proto,
        vocab_size=97,
        model_type="bpe",
        minloglevel=2,
    )
    kit.build("llama", **kit.SIZES).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    (folder / "tokenization_old.py").write_text(OLD_CODE)
    return folder


@pytest.fixture
def folder(saved, tmp_path, monkeypatch):
    """A copy, whose code transformers imports from a cache of the test's own."""
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield shutil.copytree(saved, tmp_path / "model")
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def load(folder, settings, **options):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return kit.load(folder, **options)


@pytest.mark.parametrize(
    "settings, start",
    [({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}, [1]), (OWN_CODE, [1, 1])],
)
def test_generating_from_text(folder, settings, start):
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    model = load(folder, settings, trust_remote_code=True)
    [completion] = model.generate(TEXT, 8, logit_bias={0: -100, 1: -100, 2: -100})
    assert completion.prompt_token_ids == [*start, *pieces.encode(TEXT)]
    assert TEXT + completion.text == pieces.decode(pieces.encode(TEXT) + completion.token_ids)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json"])
def test_own_code_never_runs_untrusted_and_there_is_no_fallback(folder, file):
    (folder / "tokenization_old.py").write_text("raise SystemExit('it ran')")
    if file == "config.json":
        kit.write(folder, json.loads((folder / file).read_text()) | OWN_CODE)
    model = load(folder, {} if file == "config.json" else OWN_CODE)
    with pytest.raises(archzoo.ArchzooError, match=r"OldTokenizer.*trust_remote_code=True"):
        model.generate(TEXT, 1)
    assert len(model.generate([[5, 6]], 3)[0].token_ids) == 3


def test_missing_packages_are_named(folder, monkeypatch):
    for module in "sentencepiece", "google.protobuf", "tiktoken":
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(archzoo.ArchzooError, match="`pip install sentencepiece protobuf`"):
        load(folder, {}).generate(TEXT, 1)
    (folder / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")  # as GLM-4 has it
    with pytest.raises(archzoo.ArchzooError, match=r"`pip install tiktoken`.*--trust-remote-code"):
        load(folder, OWN_CODE).generate(TEXT, 1)


def test_code_that_fails_is_reported(folder):
    (folder / "tokenization_old.py").write_text(OLD_CODE.replace("[1, 1, *first]", "1 / 0"))
    with pytest.raises(archzoo.ArchzooError, match="its tokenizer failed: division by zero"):
        load(folder, OWN_CODE, trust_remote_code=True).generate(TEXT, 1)
