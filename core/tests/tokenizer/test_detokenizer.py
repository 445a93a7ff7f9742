"""Incremental decoding and stop strings, against Python's own UTF-8 decoder and string search."""

import codecs

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

import tiny_models
from archzoo.checkpoint.source import Source
from archzoo.tokenizer.detokenizer import Detokenizer
from archzoo.tokenizer.stop_strings import StopStrings
from archzoo.tokenizer.tokenizer import Tokenizer
from tiny_models import END_OF_TURN, VOCAB

codecs.register_error("each_byte", lambda error: ("\ufffd", error.start + 1))
FRAGMENTS = [b"a", b" ", b"\x80", b"\xff", b"\xe6", b"\xe6\x97", b"\xf0\x9f\xa6", b"\xa5"]
FRAGMENTS += [text.encode() for text in "é日🦦\ufffd"]


class Vocabulary:
    """A tokenizer, and the token of each byte."""

    def __init__(self, folder, kind):
        raw = getattr(tiny_models, kind)()
        tiny_models.save_tokenizer(folder, raw)
        self.tokenizer = Tokenizer(Source(folder), {}, False)
        by_bytes = kind == "byte_level"
        self._names = bytes_to_unicode() if by_bytes else {b: f"<0x{b:02X}>" for b in range(256)}
        self._raw, self.errors = raw, "replace" if by_bytes else "each_byte"
        self.prompt = raw.encode("a").ids

    def ids(self, data):
        return [self._raw.token_to_id(self._names[byte]) for byte in data]

    def stream(self, ids, stop=(), skip_special_tokens=True):
        detokenizer = Detokenizer(self.tokenizer.decoder(skip_special_tokens), self.prompt, stop)
        pieces = []
        for token in ids:
            detokenizer.push(token)
            pieces.append(detokenizer.take())
        detokenizer.finish()
        text = "".join(pieces) + detokenizer.take()
        assert text == detokenizer.text
        return text, detokenizer.stop_string


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def vocabulary(request, tmp_path_factory):
    return Vocabulary(tmp_path_factory.mktemp("vocabulary"), request.param)


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=16).map(b"".join), st.integers(0, 20))
@example(b"\x80" * 9 + "🦦".encode(), 11)
@example("\ufffd日".encode() + b"\x80\xef\xbf\xbd", 0)
def test_invalid_bytes_spoil_no_valid_character(vocabulary, data, special_at):
    ids = vocabulary.ids(data)
    ids.insert(special_at, END_OF_TURN)
    expected = data.decode(errors=vocabulary.errors)
    assert vocabulary.stream(ids)[0] == expected
    assert vocabulary.tokenizer.decoder().continuation(vocabulary.prompt, ids) == expected


def test_a_space_survives_a_prompt_that_ends_in_an_invalid_byte(vocabulary):
    prompt = [*vocabulary.prompt, *vocabulary.ids(b"\xff")]
    assert vocabulary.tokenizer.decoder().continuation(prompt, vocabulary.ids(b" a")) == " a"


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("run", ["special", "unknown", b"\x80", b"\xe6", "\ufffd".encode(), b" "])
def test_the_work_for_each_token_is_bounded(vocabulary, monkeypatch, run, skip):
    unit = {"special": [END_OF_TURN], "unknown": [VOCAB + 9]}.get(run) or vocabulary.ids(run)
    decode, sizes = vocabulary.tokenizer.tokenizer.decode, []

    def counting(ids, *arguments, **options):
        sizes.append(len(ids))
        return decode(ids, *arguments, **options)

    monkeypatch.setattr(vocabulary.tokenizer.tokenizer, "decode", counting)
    vocabulary.stream(unit * 150, ["never"], skip)
    vocabulary.tokenizer.decoder(skip).continuation(vocabulary.prompt, unit * 150)
    long = [size for size in sizes if size > 16]
    assert len(long) <= 1  # `continuation` first tries all the tokens at once
    assert len(sizes) <= 2 * 4 * len(unit * 150)


@pytest.mark.parametrize(
    ("stop", "skipped", "kept"),
    [
        ([], ("abc", None), ("a<end>b<end>c", None)),
        (["<end>"], ("a", "<end>"), ("a", "<end>")),
        (["b<end>"], ("a", "b<end>"), ("a<end>", "b<end>")),
        (["c", "<end>c"], ("ab", "<end>c"), ("a<end>b", "<end>c")),
        (["ab"], ("", "ab"), ("a<end>b<end>c", None)),
        (["end"], ("abc", None), ("a<", "end")),
        (["b<end>d"], ("abc", None), ("a<end>b<end>c", None)),
    ],
    ids=str,
)
def test_stop_strings_and_special_tokens(vocabulary, stop, skipped, kept):
    a, b, c = vocabulary.ids(b"abc")
    ids = [a, END_OF_TURN, b, END_OF_TURN, c]
    assert vocabulary.stream(ids, stop) == skipped
    assert vocabulary.stream(ids, stop, skip_special_tokens=False) == kept


words = st.text("ab", min_size=1, max_size=6)


@given(pieces=st.lists(words, max_size=8), stop=st.lists(words, min_size=1, max_size=3))
def test_exactly_what_may_begin_a_stop_string_is_held_back(pieces, stop):
    output, seen = StopStrings(stop), ""
    for piece in pieces:
        output.add(piece)
        seen += piece
        if hits := [(seen.index(string), string) for string in stop if string in seen]:
            start, string = min(hits)
            assert (output.text(0, final=False), output.found) == (seen[:start], string)
            return
        held = (i for i in range(len(seen) + 1) if any(s.startswith(seen[i:]) for s in stop))
        assert (output.text(0, final=False), output.found) == (seen[: next(held)], None)
    assert output.text(0, final=True) == seen
