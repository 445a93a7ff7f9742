"""Limits, and fuzzing of our parsers: whatever the input, only ArchzooError may come out."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import archzoo
from archzoo import ArchzooError, Stored, WeightMap
from archzoo.checkpoint import discovery
from archzoo.checkpoint.readers import Readers
from archzoo.checkpoint.source import Source
from archzoo.checkpoint.text_files import parse_object, read_text
from archzoo.loader.bindings import bind
from archzoo.loader.blueprint import Blueprint
from archzoo.loader.tensors import open_tensors
from archzoo.tokenizer.tokenizer import Tokenizer
from archzoo_llama.llama import LLAMA
from tiny_models import edit_json, refused

pytestmark = pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")
ROPE_KEYS = ["rope_type", "type", "factor", "rope_theta", "original_max_position_embeddings"]
ROPE_KEYS += ["short_factor", "long_factor", "beta_fast", "mscale", "full_attention"]
edges = st.sampled_from([0, 1, -1, 3, 2**24, 2**31, 2**63, 10**400, 1e-320, 1e308, "7", "\ud800"])
words = st.sampled_from(["yarn", "llama3", "longrope", "dynamic", "linear", "silu", "llama"])
values = edges | st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 70)
    | st.floats()
    | st.text(max_size=4)
    | edges
    | words,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(ROPE_KEYS), inner, max_size=4)
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def scratch(checkpoint, tmp_path_factory):
    return shutil.copytree(checkpoint, tmp_path_factory.mktemp("fuzz") / "model")


@pytest.mark.parametrize(
    "change",
    [
        {"num_hidden_layers": 10**6},
        {"num_hidden_layers": "1000000"},
        {"n_layer": 10**9, "num_hidden_layers": 10**9, "model_type": "gpt2"},
        {"head_dim": 2**34},
        {"hidden_size": 2**40},
        {"vocab_size": 10**30},
        {"max_position_embeddings": 10**30},
        {"num_local_experts": 10**8, "model_type": "mixtral"},
        {"num_local_experts": 60_000, "num_hidden_layers": 4000, "model_type": "mixtral"},
    ],
    ids=str,
)
def test_an_absurd_config_is_refused_before_a_layer_is_built(folder, monkeypatch, change):
    edit_json(folder / "config.json", architectures=None, **change)
    monkeypatch.setattr("archzoo.layers.Embedding.__init__", lambda *_, **__: pytest.fail("built"))
    refused(folder, "past the limit")


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("baichuan", {"num_attention_heads": 0}),
        ("chatglm", {"rope_ratio": 1e308}),
        ("phi3small", {"max_position_embeddings": 2**25}),
    ],
)
def test_values_that_only_a_plugins_own_code_trips_over(tmp_path, family, change):
    example = archzoo.architectures()[family].examples[-1]
    edit_json(tmp_path / "config.json", **example | change | {"model_type": family})
    refused(tmp_path, "config.json does not fit")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_json_file_that_is_too_large_or_too_deep(folder, name):
    (folder / "model.safetensors").unlink()
    for depth in 33, 100_000:
        (folder / name).write_text('{"a":' * depth + "1" + "}" * depth)
        refused(folder, name, "nested more than 32 deep")
    with (folder / name).open("wb") as file:
        file.truncate(300 << 20)
    refused(folder, name, "the limit is")


def test_a_header_that_is_too_large(folder):
    with (folder / "model.safetensors").open("wb") as file:
        file.write((200_000_000).to_bytes(8, "little") + b"{")
        file.truncate(300 << 20)
    refused(folder, "header of 200,000,000 bytes")


@settings(max_examples=3 * settings().max_examples)
@given(data=st.data())
def test_any_config(scratch, data):
    architecture = data.draw(st.sampled_from(list(archzoo.architectures().values())))
    keys = sorted(architecture.config._keys() | {"text_config"})
    raw = {"model_type": architecture.model_type, "architectures": architecture.names[:1]}
    raw |= data.draw(st.sampled_from(architecture.examples))
    raw |= data.draw(st.dictionaries(st.sampled_from(keys), values, min_size=1, max_size=2))
    (scratch / "config.json").write_text(json.dumps(raw))
    with suppress(ArchzooError):
        plan = Blueprint.read(source := Source(scratch), None)
        Tokenizer(source, plan.raw, False)
        assert bind(plan.module, plan.architecture._weight_map(plan.config))


@given(
    content=st.binary(max_size=30) | st.text('{}[]":,1e-\\u \ufeff', max_size=20).map(str.encode)
)
def test_any_bytes_as_json(scratch, content):
    (path := scratch / "bytes.json").write_bytes(content)
    with suppress(ArchzooError):
        assert parse_object(read_text(path), path) == json.loads(content)


def joined(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=5).map("".join)


patterns = joined("{", "}", ",", ".", "{i}", "{e}", "{}", "{q,k}", "{a,b,c}", "attn.", "q", "norm")
sources = patterns | st.builds(Stored, patterns, groups=st.integers(-1, 3), flat=st.booleans())


@settings(max_examples=3 * settings().max_examples)
@given(
    block=st.dictionaries(patterns | edges, sources | st.lists(sources) | values, max_size=2),
    blocks=st.just("model.layers.{i}") | patterns | values,
    ignore=st.lists(patterns) | values,
)
def test_any_weight_map(checkpoint, block, blocks, ignore):
    module, old = Blueprint.read(Source(checkpoint), LLAMA).module, LLAMA.weights
    with suppress(ArchzooError):
        weights = WeightMap(old.model, blocks=blocks, block=old.block | block, ignore=ignore)
        assert all(isinstance(pattern, str) for pattern in weights.ignore)
        assert all(b.shape() for ways in bind(module, weights) for way in ways for b in way)


paths = joined(
    "model.safetensors", "config.json", "..", ".", "/", "\\", "~", "C:", "\0", "\ud800", "["
)


@given(places=st.dictionaries(st.sampled_from(["lm_head.weight", ""]), paths | values) | values)
def test_any_index(scratch, places):
    (path := scratch / "a.index.json").write_text(json.dumps({"weight_map": places}))
    with suppress(ArchzooError), open_tensors(Source(path)) as tensors:
        assert tensors["lm_head.weight"].fetch.path == scratch / "model.safetensors"


@given(
    names=st.sets(
        st.builds(
            str.__add__,
            joined("model", "-00001", "-2", "-of-00002", "-of-0", "-TP-000", "-TP-common", "-001"),
            st.sampled_from([".safetensors", ".bin", ".bin.index.json", ""]),
        )
    )
)
def test_any_file_names(names):
    with suppress(ArchzooError):
        assert set(discovery.choose(names, None, Readers(), "here").files) <= names


@given(data=st.data())
def test_any_damage_to_a_header(checkpoint, scratch, data):
    content = bytearray((checkpoint / "model.safetensors").read_bytes())
    for at, byte in data.draw(
        st.lists(st.tuples(st.integers(0, 2000), st.sampled_from(b'019-"{U')))
    ):
        content[at] = byte
    (path := scratch / "damaged.safetensors").unlink(missing_ok=True)
    path.write_bytes(content)
    with suppress(ArchzooError), open_tensors(Source(path)) as tensors:
        assert all(tensor.read().shape == tensor.shape for tensor in tensors.values())
