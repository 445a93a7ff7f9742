"""GGUF files against transformers with the weights that the `gguf` package reads from them."""

import io
import json
import math
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import sentencepiece
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType
from hypothesis import given
from hypothesis import strategies as st

import archzoo
import gguf_files
import tiny_models
from archzoo import ArchzooError, ArchzooWarning
from archzoo.checkpoint.source import Source
from archzoo.convert import convert
from archzoo.kernels.specs import Packed
from archzoo.loader.tensors import open_tensors
from archzoo.tokenizer.tokenizer import Tokenizer
from gguf_files import write
from tiny_models import BOS, EOS, assert_logits_match, refused

pytestmark = pytest.mark.filterwarnings("error::archzoo.ArchzooWarning")
SIZES = {"hidden_size": 64, "intermediate_size": 96}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 5}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LENGTH = "original_max_position_embeddings"
FAMILIES = {
    "llama": {},
    "llama biased": {"attention_bias": True, "mlp_bias": True, "head_dim": 8},
    "llama 3.1": {
        "rope_scaling": LLAMA3 | {LENGTH: 8192},
        "rope_theta": 5e5,
        "max_position_embeddings": 2**17,
    },
    "llama other divisors": {"rope_scaling": LLAMA3 | {LENGTH: 16}, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 3},
    "qwen2": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, LENGTH: 64}},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "qwen2_moe": MOE | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": MOE | {"norm_topk_prob": True},
    "gemma": {"head_dim": 8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
TEXT = "Hello,  wörld!\n\n\tIt's 12345 o'clock: 日本語 🦦 x.y/z HTTPServer I'LL  \r\n end "


def build(case="llama", **sizes):
    return tiny_models.build(case.split()[0], **SIZES | FAMILIES[case] | sizes)


def with_tokenizer(writer, pre="gpt-2"):
    tokenizer = tiny_models.byte_level()
    gguf_files.add_byte_level(writer, tokenizer, pre, BOS, EOS, tiny_models.TEMPLATE)


@pytest.mark.parametrize("kind", [Kind.F16, Kind.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("case", FAMILIES)
def test_each_family(tmp_path, case, kind):
    path = write(tmp_path / "a.gguf", reference := build(case), lambda name: kind)
    assert_logits_match(archzoo.load(path, "cpu"), reference)


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", [Kind.F16, Kind.Q4_0, Kind.Q8_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("case", ["llama biased", "qwen2", "gemma2", "mixtral", "qwen3_moe"])
def test_fused_qkv_and_fused_experts(tmp_path, case, kind):
    path = write(tmp_path / "a.gguf", reference := build(case), lambda name: kind, fuse=True)
    assert b"attn_qkv" in path.read_bytes()
    assert_logits_match(archzoo.load(path, "cpu"), reference)


def stating(**keys):
    """Adds metadata. `__` stands for a dot."""

    def extra(writer):
        for key, value in keys.items():
            writer.add_key_value(key.replace("__", "."), value, GGUFValueType.get_type(value))

    return extra


@pytest.mark.parametrize(
    ("stated", "source"),
    [
        ({"yarn_truncate": False}, {"truncate": False}),
        ({"yarn_attn_factor": 1.0}, {"attention_factor": 1.0}),
        ({"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
        ({"yarn_attn_factor": 0.87824886}, {"attention_factor": 1.0}),
        ({"attn_factor": 0.5}, {"attention_factor": 0.5 * (1 + math.log(4) / 10)}),
        ({"yarn_beta_fast": 4.0, "yarn_beta_slow": 2.0}, {"beta_fast": 4.0, "beta_slow": 2.0}),
        ({"yarn_ext_factor": -1.0, "yarn_log_multiplier": 0.0}, {}),
    ],
    ids=str,
)
def test_yarns_keys(tmp_path, stated, source):
    reference = build("qwen2", rope_scaling=FAMILIES["qwen2"]["rope_scaling"] | source)
    extra = stating(**{f"qwen2__rope__scaling__{key}": value for key, value in stated.items()})
    path = write(tmp_path / "a.gguf", reference, extra=extra)
    assert_logits_match(archzoo.load(path, "cpu"), reference)


@pytest.mark.parametrize("case", ["gemma2", "gemma3_text"])
def test_a_sliding_window_flag_for_each_layer(tmp_path, case):
    types = ["full_attention", "sliding_attention"]
    reference = build(case, num_hidden_layers=2, layer_types=types)
    path = write(
        tmp_path / "a.gguf", reference, extra=lambda w: w.add_sliding_window_pattern([False, True])
    )
    assert_logits_match(archzoo.load(path, "cpu"), reference)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05},
            {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05},
        ),
        ({"top_k": -5}, {"temperature": 1.0, "top_k": 0}),
        ({"temp": 0.0, "top_k": 20, "penalty_repeat": 1.05}, {"repetition_penalty": 1.05}),
        ({"penalty_repeat": 1.05, "penalty_last_n": 0}, {}),
    ],
    ids=range(5),
)
def test_sampling_defaults(tmp_path, stated, expected):
    extra = stating(**{f"general__sampling__{key}": value for key, value in stated.items()})
    path = write(tmp_path / "a.gguf", build(num_hidden_layers=1), extra=extra)
    assert archzoo.load(path, "cpu").sampling_defaults == expected


@pytest.mark.parametrize(
    ("controls", "normal", "ends"),
    [
        (["<eos>", "<|end|>", "<|file_sep|>"], [], ["<eos>", "<|end|>", "<|file_sep|>"]),
        ([], ["<end_of_turn>", "<eos>"], ["<end_of_turn>"]),
        (["<|end|>", "<|return|>", "<|call|>"], [], ["<|return|>", "<|call|>"]),
    ],
    ids=["controls", "typed as text", "harmony"],
)
def test_every_end_of_turn_token_stops(tmp_path, controls, normal, ends):
    tokenizer = tiny_models.byte_level()
    tokenizer.add_special_tokens(controls)
    tokenizer.add_tokens(normal)
    extra = partial(gguf_files.add_byte_level, tokenizer=tokenizer, pre="gpt-2", bos=BOS, eos=EOS)
    model = archzoo.load(write(tmp_path / "a.gguf", build(), extra=extra), "cpu")
    for token in controls + normal:
        bias = {tokenizer.token_to_id(token): 100.0}
        [done] = model.generate("hello", 3, logit_bias=bias)
        assert len(done.token_ids) == (1 if token in ends else 3), token


def test_named_chat_templates_are_the_files_that_transformers_saves(tmp_path):
    from transformers import PreTrainedTokenizerFast

    templates = {"default": "plain", "tool_use": "{{ tools | length }} tools", "rag": "documents"}
    theirs = PreTrainedTokenizerFast(tokenizer_object=tiny_models.byte_level())
    theirs.chat_template = templates
    theirs.save_pretrained(tmp_path / "saved")
    saved = {p.relative_to(tmp_path / "saved").as_posix(): p for p in tmp_path.rglob("*.jinja")}
    listed = [{"name": name, "template": text} for name, text in templates.items()]

    def extra(writer):
        gguf_files.add_byte_level(writer, tiny_models.byte_level(), "gpt-2", BOS, EOS, listed)

    source = Source(path := write(tmp_path / "a.gguf", build(), extra=extra))
    model, messages = archzoo.load(path, "cpu"), [{"role": "user", "content": "hello"}]
    tool = {"type": "function", "function": {"name": "now"}}
    for options in {}, {"tools": [tool]}, {"chat_template": "rag"}:
        expected = theirs.apply_chat_template(messages, **options)["input_ids"]
        assert model.chat(messages, 1, template_options=options)[0].prompt_token_ids == expected
    ours = source.matching(["*.jinja", "additional_chat_templates/*.jinja"])
    assert len(ours) == 3
    assert {name: source.text(name) for name in ours} == {
        name: path.read_text() for name, path in saved.items()
    }
    assert Tokenizer(source, {}, False).tokenizer.chat_template == templates


def test_an_embedding_models_pooling(tmp_path):
    reference, ids = build("qwen3"), tiny_models.tokens(9)
    path = write(tmp_path / "a.gguf", reference, extra=stating(qwen3__pooling_type=1))
    mean = reference.model(torch.tensor([ids])).last_hidden_state.mean(1)
    convert(Source(path), tmp_path / "out", None, "auto", 10**9)
    for source in path, tmp_path / "out":
        tiny_models.close(archzoo.load(source, "cpu").embed([ids], normalize=False), mean)


def test_the_files_written_here_are_read_alike_by_transformers(tmp_path):
    from transformers import AutoModelForCausalLM

    path = write(tmp_path / "a.gguf", build(), extra=with_tokenizer)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    assert_logits_match(archzoo.load(path, "cpu"), theirs.requires_grad_(False))


def test_q8_0_and_q4_0_stay_packed_unless_asked(tmp_path):
    def kind(name):
        return Kind.Q4_0 if "ffn" in name else Kind.Q8_0

    path = write(tmp_path / "a.gguf", reference := build(), kind)
    for dequantize in False, True:
        model = archzoo.load(path, "cpu", reader_options={"dequantize": dequantize})
        assert_logits_match(model, reference)
        module = model._engine.runner.model
        block = module.blocks[0]
        for layer in module.embed, module.head, block.attn.qkv, block.mlp.down:
            assert isinstance(layer.weight, Packed) != dequantize


@pytest.mark.parametrize("kind", ["Q4_1", "Q5_0", "Q4_K", "Q6_K", "MXFP4"])
def test_other_types_are_dequantised_and_the_cost_is_told(tmp_path, kind):
    reference = build(hidden_size=256, num_hidden_layers=1)
    kinds = {"blk.0.attn_q.weight": Kind[kind], "output.weight": Kind.Q8_0}
    path = write(tmp_path / "a.gguf", reference, lambda name: kinds.get(name, Kind.BF16))
    with pytest.warns(ArchzooWarning, match=f"{kind}, .* take 0.131 MB in 16 bits"):
        assert_logits_match(archzoo.load(path, "cpu"), reference)


def test_splits_folders_and_a_choice_of_files(tmp_path):
    write(tmp_path / "q.gguf", reference := build(), split_max_tensors=8)
    (tmp_path / "mmproj-f16.gguf").write_bytes(b"never opened")
    first, second, _ = sorted(tmp_path.glob("q-*"))
    for source in tmp_path, first, second:
        assert_logits_match(archzoo.load(source, "cpu"), reference)
    (tmp_path / "other.gguf").write_bytes(b"never opened")
    refused(tmp_path, "2 sets of weights", "name one")
    second.unlink()
    refused(first, f"{second.name} is missing")
    refused(first.rename(tmp_path / "renamed.gguf"), "one of 3 splits")


def test_text_and_chat_need_nothing_but_the_file(tmp_path):
    reference = tiny_models.save(tmp_path / "plain", tiny_models.byte_level())
    path = write(tmp_path / "a.gguf", reference, extra=with_tokenizer)
    (tmp_path / "config.json").write_text("another model's")
    ours, plain = archzoo.load(path, "cpu"), archzoo.load(tmp_path / "plain", "cpu")
    messages = [{"role": "user", "content": "hello é"}]
    assert ours.chat(messages, 8) == plain.chat(messages, 8)
    assert ours.generate("hello world", 8) == plain.generate("hello world", 8)


def test_the_pre_tokenizer_of_an_older_llama_3_file_is_recognised(tmp_path):
    tokenizer = tiny_models.byte_level()
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|start_header_id|>"])
    found = []
    for pre in "default", "llama-bpe":
        extra = partial(gguf_files.add_byte_level, tokenizer=tokenizer, pre=pre, bos=BOS, eos=EOS)
        path = write(tmp_path / f"{pre}.gguf", build(), extra=extra)
        found.append(json.loads(Source(path).text("tokenizer.json")))
    assert found[0] == found[1]


@pytest.mark.parametrize("pre", ["new", "default"])
def test_an_unknown_tokenizer_is_not_guessed_at(tmp_path, pre):
    path = write(tmp_path / "a.gguf", build(), extra=lambda writer: with_tokenizer(writer, pre))
    with pytest.warns(ArchzooWarning, match=rf"\(gpt2, {pre}\) is not supported"):
        assert archzoo.load(path, "cpu").tokenizer is None
        tiny_models.save_tokenizer(tmp_path, tiny_models.byte_level())
        assert archzoo.load(path, "cpu").generate("hello", 1)[0].prompt_token_ids[0] == BOS


def text_of(path):
    return Tokenizer(Source(path), {}, False)


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_ids_are_sentencepieces_own(tmp_path, space_prefix):
    lines, proto = (Path(__file__).parents[1] / "LICENSE").read_text().splitlines(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=proto,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=space_prefix,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    path = tmp_path / "a.gguf"
    write(path, build(), extra=lambda w: gguf_files.add_sentencepiece(w, theirs, space_prefix))
    ours, texts = text_of(path), [TEXT, *filter(None, lines)]
    encoded = ours.encode(texts, True)
    assert encoded == theirs.encode(texts, add_bos=True)
    assert list(map(ours.decoder().decode, encoded)) == texts


@pytest.mark.hub
def test_a_published_byte_level_vocabulary(tmp_path):
    theirs = text_of("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer.backend_tokenizer
    path = tmp_path / "a.gguf"
    write(path, build(), extra=lambda w: gguf_files.add_byte_level(w, theirs, "smollm", 1, 2))
    text = f"<|im_start|>{TEXT}<|im_end|>"
    assert text_of(path).encode([text], True) == [theirs.encode(text).ids]


def test_convert_gives_transformers_the_dequantised_model(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    reference = build("llama 3.1")
    path = write(tmp_path / "a.gguf", reference, lambda name: Kind.Q8_0, with_tokenizer)
    convert(Source(path), tmp_path / "out", None, "auto", 10**9)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    torch.testing.assert_close(theirs.state_dict(), reference.state_dict(), atol=0, rtol=0)
    assert theirs.config.rope_parameters == reference.config.rope_parameters
    ids = AutoTokenizer.from_pretrained(tmp_path / "out")("hello")["input_ids"]
    assert ids == tiny_models.byte_level().encode("hello").ids


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "'mamba' are not supported"),
        (lambda w: w.add_type("adapter"), "general.type is 'adapter'"),
        (lambda w: w.add_head_count_kv([2, 1]), "differs by layer"),
        (lambda w: w.add_rope_dimension_count(4), "rope.dimension_count"),
        (lambda w: w.add_causal_attention(False), "causal"),
        (lambda w: w.add_block_count(10**6), "past the limit"),
        (lambda w: w.kv_data[0].pop("llama.context_length"), "lacks llama.context_length"),
        (lambda w: w.add_tensor("blk.0.odd.weight", torch.ones(4).numpy()), "uses: blk.0.odd"),
        (lambda w: w.add_rope_scaling_attn_factors(1.2), "rope.scaling.attn_factor is 1.2"),
        (stating(llama__rope__scaling__type="longrope"), "(longrope) is not supported"),
        (lambda w: w.add_tensor("blk.0.attn_qkv.bias", torch.ones(4).numpy()), "4 rows, not 128"),
    ],
    ids=range(11),
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, extra, words):
    refused(write(tmp_path / "a.gguf", build(), extra=extra), words)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "a.gguf"
    return write(path, build(num_hidden_layers=1), lambda name: Kind.Q4_0, with_tokenizer)


@pytest.mark.parametrize("size", [6, 100, 3000, -1000])
def test_a_file_cut_short(sound, tmp_path, size):
    (tmp_path / "a.gguf").write_bytes(sound.read_bytes()[:size])
    refused(tmp_path / "a.gguf", "cut short")


@pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")
@given(st.lists(st.tuples(st.integers(0, 6000), st.sampled_from([0, 1, 2, 8, 9, 255])), max_size=2))
def test_any_damage_to_a_header(sound, changes):
    content = bytearray(sound.read_bytes())
    for at, byte in changes:
        content[at] = byte
    (path := sound.with_name("damaged.gguf")).unlink(missing_ok=True)
    path.write_bytes(content)
    with suppress(ArchzooError), open_tensors(source := Source(path)) as tensors:
        assert source.config()["model_type"] == "llama"
        assert all(tensor.read().shape == tensor.shape for tensor in tensors.values())
