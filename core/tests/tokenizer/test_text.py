"""Text in and out: tokenizers, streaming, stop strings, end tokens and chat."""

import shutil
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import archzoo
import tiny_models
from archzoo import ArchzooError
from tiny_models import BOS, END_OF_TURN, EOS, VOCAB, edit_json, saying

HELLO = [{"role": "user", "content": "hello"}]
texts = st.lists(st.sampled_from(["he", "ll", "o", " ", " w", "\n", "é", "日", "🦦", "!"])).map(
    "".join
)


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def pair(request, checkpoint, tmp_path_factory):
    """A model, and the tokenizer that was saved with it."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("text") / "model")
    tokenizer = getattr(tiny_models, request.param)()
    tiny_models.save_tokenizer(folder, tokenizer)
    return archzoo.load(folder, "cpu", max_length=1024), tokenizer


def say(model, prompt, script, **options):
    """The completion and the streamed pieces, when the model says `script`."""
    [whole] = model.generate([prompt], len(script), logits_processor=saying(script), **options)
    pieces = list(model.stream(prompt, len(script), logits_processor=saying(script), **options))
    assert "".join(pieces) == whole.text
    assert all(pieces)
    return whole, pieces


def encode_after(tokenizer, prompt, text):
    """Ids for a prompt that ends in a full stop, and for the text that follows it."""
    before, both = tokenizer.encode(f"{prompt}.").ids, tokenizer.encode(f"{prompt}.{text}").ids
    assert both[: len(before)] == before
    return before, both[len(before) :]


@settings(max_examples=50)
@given(prompt=texts, text=texts)
@example(prompt="🦦🦦", text=" hello  é日🦦 w")
@example(prompt="\ufffd", text=" a\ufffd\ufffd b\ufffd")
def test_text_comes_back_exactly_in_whole_characters(pair, prompt, text):
    model, tokenizer = pair
    whole, _ = say(model, *encode_after(tokenizer, prompt, text))
    assert whole.text == text


def test_pieces_come_as_soon_as_they_are_whole(pair):
    model, tokenizer = pair
    assert say(model, *encode_after(tokenizer, "a", "a🦦 wb"))[1] == ["a", "🦦", " w", "b"]


@settings(max_examples=20)
@given(text=texts.filter(bool), cut=st.integers(1, 3))
def test_a_character_cut_off_at_the_end_spoils_no_other(pair, text, cut):
    model, tokenizer = pair
    prompt, script = encode_after(tokenizer, "", f"{text}🦦")
    whole, _ = say(model, prompt, script[:-cut])
    assert whole.text.rstrip("\ufffd") == text != whole.text


any_tokens = st.lists(st.integers(2, VOCAB - 1), min_size=1, max_size=12)


@settings(max_examples=25)
@given(prompt=any_tokens, script=any_tokens)
def test_any_tokens_at_all_stream_as_they_generate(pair, prompt, script):
    model, _ = pair
    plain, _ = say(model, prompt, script)
    watched, _ = say(model, prompt, script, stop="never said")
    assert plain == watched and plain.token_ids == script


@settings(max_examples=25)
@given(text=texts, stops=st.lists(texts.filter(bool).map(lambda text: text[:3]), max_size=3))
@example(text="hehehello w", stops=["hehell"])
@example(text="o hello", stops=["lo!"])
def test_the_text_ends_before_the_first_stop_string(pair, text, stops):
    model, tokenizer = pair
    prompt, script = encode_after(tokenizer, "".join(stops), text)
    whole, _ = say(model, prompt, script, stop=stops)
    expected = text, "length", script
    for size in range(len(script), 0, -1):
        said = tokenizer.decode(prompt + script[:size])[len(tokenizer.decode(prompt)) :]
        if found := [said.index(stop) for stop in stops if stop in said]:
            expected = text[: min(found)], "stop", script[:size]
    assert (whole.text, whole.finish_reason, whole.token_ids) == expected


@pytest.mark.parametrize(
    ("options", "text", "count", "stop_reason"),
    [
        ({}, "ab", 4, EOS),
        ({"skip_special_tokens": False}, "a<end>b", 4, EOS),
        ({"skip_special_tokens": False, "ignore_eos": True}, "a<end>b</s>a", 5, None),
        ({"stop": ["zz", "<end>"]}, "a", 2, "<end>"),
        ({"stop": "<end>b", "skip_special_tokens": False}, "a", 3, "<end>b"),
        ({"stop": "b</s>"}, "a", 4, "b</s>"),
        ({"stop": "zz"}, "ab", 4, EOS),
        ({"stop_token_ids": [END_OF_TURN], "skip_special_tokens": False}, "a", 2, END_OF_TURN),
    ],
    ids=range(8),
)
def test_special_tokens_and_the_stop_reason(pair, options, text, count, stop_reason):
    model, tokenizer = pair
    a, b = map(tokenizer.token_to_id, "ab")
    script = [a, END_OF_TURN, b, EOS, a]
    whole, _ = say(model, "b", script, **options)
    assert (whole.text, whole.token_ids, whole.stop_reason) == (text, script[:count], stop_reason)
    assert whole.finish_reason == ("length" if stop_reason is None else "stop")


def test_a_stream_takes_message_objects_and_returns_its_completion(model):
    def drain():
        assert (yield from model.stream([SimpleNamespace(**HELLO[0])], 8)) == expected

    [expected] = model.chat(HELLO, 8)
    assert "".join(drain()) == expected.text


def test_end_tokens_are_those_of_all_three_files(folder):
    edit_json(folder / "config.json", eos_token_id=70)
    edit_json(folder / "generation_config.json", eos_token_id=[71, END_OF_TURN])
    model = archzoo.load(folder, "cpu")
    [a] = model.tokenizer.encode("a", add_special_tokens=False)
    for end in 70, 71, END_OF_TURN, EOS:
        whole, _ = say(model, "b", [a, end, a])
        assert (whole.text, whole.token_ids, whole.finish_reason) == ("a", [a, end], "stop")
        assert say(model, "b", [a, end])[0].finish_reason == "stop"
        whole, _ = say(model, "b", [a, end, 72, a], ignore_eos=True, stop_token_ids=[72])
        assert whole.token_ids == [a, end, 72]


def test_one_bos_for_text_and_chat_and_none_added_to_ids(pair):
    model, tokenizer = pair
    rendered = "<s>user: hello<end>assistant:"
    [answer] = model.chat(HELLO, 8)
    assert answer.prompt_token_ids == tokenizer.encode(rendered, add_special_tokens=False).ids
    assert answer.prompt_token_ids.count(BOS) == 1
    assert model.generate(rendered, 8, add_special_tokens=False) == [answer]
    assert model.generate([answer.prompt_token_ids], 8) == [answer]
    assert model.chat([HELLO, HELLO], 8) == [answer, answer]
    assert "".join(model.stream(HELLO, 8)) == answer.text
    assert model.generate("hello", 0)[0].prompt_token_ids == tokenizer.encode("hello").ids
    assert tokenizer.encode("hello").ids[0] == BOS


def test_a_template_in_its_own_file_and_its_options(folder):
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    with pytest.raises(ArchzooError, match="no chat template"):
        archzoo.load(folder, "cpu").chat(HELLO)
    (folder / "chat_template.jinja").write_text(tiny_models.TEMPLATE)
    model = archzoo.load(folder, "cpu")
    [answer] = model.chat(HELLO, 0, template_options={"speaker": "otter"})
    assert model.tokenizer.decode(answer.prompt_token_ids) == "<s>user: hello<end>otter:"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for", "chat template"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_failing_template(folder, template, cause):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ArchzooError, match=cause):
        archzoo.load(folder, "cpu").chat(HELLO)


@pytest.mark.parametrize("tokenizer_class", ["LlamaTokenizer", "NoSuchTokenizer"])
def test_tokenizer_json_is_taken_as_it_stands_but_never_pads_or_cuts(folder, tokenizer_class):
    tokenizer, prompts = tiny_models.byte_level(), ["hello  world, 1234", "a"]
    expected = [tokenizer.encode(prompt).ids for prompt in prompts]
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    tiny_models.save_tokenizer(folder, tokenizer)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=tokenizer_class, model_max_length=4)
    completions = archzoo.load(folder, "cpu").generate(prompts, 0)
    assert [completion.prompt_token_ids for completion in completions] == expected


@pytest.mark.parametrize("settings_left_for", [None, "LlamaTokenizer", "GPT2Tokenizer"])
def test_without_a_tokenizer_token_ids_work(folder, model, settings_left_for):
    edit_json(folder / "tokenizer_config.json", tokenizer_class=settings_left_for)
    for path in folder.glob("tokenizer.json" if settings_left_for else "tokenizer*"):
        path.unlink()
    bare = archzoo.load(folder, "cpu")
    [completion] = bare.generate([[3, 4]], 5)
    assert completion.token_ids == model.generate([[3, 4]], 5)[0].token_ids
    assert (bare.tokenizer, completion.text) == (None, "")
    for call in (
        lambda: bare.generate("hello"),
        lambda: bare.generate([[3]], stop="a"),
        lambda: bare.stream([3]),
        lambda: bare.chat(HELLO),
    ):
        with pytest.raises(ArchzooError, match="needs a tokenizer"):
            call()


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_broken_tokenizer_is_an_error(folder, name):
    (folder / name).write_text("{")
    with pytest.raises(ArchzooError, match="tokenizer"):
        archzoo.load(folder, "cpu").generate("hello")


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"temperature": 0.5, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"do_sample": True, "top_k": 5, "top_p": None}, {"temperature": 1.0, "top_k": 5}),
        ({"do_sample": True, "temperature": 0.5, "top_k": -1}, {"temperature": 0.5, "top_k": 0}),
    ],
)
def test_the_checkpoints_sampling_defaults_apply_only_when_asked(folder, model, stated, expected):
    edit_json(folder / "generation_config.json", **stated)
    own = archzoo.load(folder, "cpu")
    assert own.sampling_defaults == expected
    assert own.chat(HELLO, 8) == model.chat(HELLO, 8)
