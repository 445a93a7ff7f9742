"""`archzoo new --from`: what it writes for each family of transformers, and what it says of it."""

import dataclasses
import json
import re
import subprocess
import sys
import zipfile
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from itertools import product

import pytest

import archzoo
from archzoo import testing
from archzoo_conformance.oracles import library
from archzoo_conformance.scaffold.port import excerpt, family
from archzoo_conformance.scaffold.port.adaptations import without
from archzoo_conformance.scaffold.port.excerpt import CONFIG, Entangled, Excerpt
from archzoo_conformance.tiny_checkpoint import MAX_PARAMETERS, full_config
from built_wheels import metadata_of, wheel_of
from zoo.decoders import text_decoders


@pytest.fixture
def new(command, tmp_path, monkeypatch):
    """Writes a port with only these families installed, and imports it."""

    def run(model_type, installed):
        found = archzoo.architectures()
        catalog = type(found)([found[name] for name in installed], {})
        monkeypatch.setattr(archzoo, "architectures", lambda: catalog, raising=False)
        ran = command("new", "port", "--from", model_type, "--dir", tmp_path)
        monkeypatch.undo()
        assert ran.status == 0, ran.err
        ran.folder = tmp_path / "archzoo-port"
        ran.source = (ran.folder / "src/archzoo_port/model.py").read_text()
        monkeypatch.syspath_prepend(ran.folder / "src")
        [ran.architecture] = import_module("archzoo_port").archzoo_architectures()
        return ran

    yield run
    for name in [name for name in sys.modules if name.startswith("archzoo_port")]:
        del sys.modules[name]


def listed(architecture, config):
    """A pattern for the names of all the tensors that the weight map speaks of."""
    rules = architecture._weight_map(config)._rules(range(16))
    stored = {entry.stored for rule in rules for way in rule for entry in way}
    names = {s.name + end for s in stored for end in ("", s.weight, s.bias)}
    return re.compile("|".join(map(re.escape, names)).replace(r"\{e\}", r"\d+"))


def ruff(folder, *words):
    ran = subprocess.run([sys.executable, "-m", "ruff", *words, "-n", folder], capture_output=True)
    assert ran.returncode == 0, ran.stdout.decode()


@pytest.mark.slow
def test_every_excerpt_of_a_model_defines_what_it_uses_and_uses_what_it_assigns(tmp_path):
    found = archzoo.architectures()
    packages = frozenset(a.entry_class.__module__.partition(".")[0] for a in found.values())
    for (name, architecture), edits in product(found.items(), [(), without("window", "rotary")]):
        with suppress(Entangled):
            part = Excerpt(architecture, packages, edits)
            config = "\n".join([f"class {CONFIG}:\n    pass", *part.methods])
            text = "\n".join([*part.imports, *part.definitions, config])
            later = "from __future__ import annotations\nfrom archzoo import Config\n"
            (tmp_path / f"{name}{len(edits)}.py").write_text(later + text)
    assert len(list(tmp_path.iterdir())) > len(found)
    ruff(tmp_path, "check", "--select=F821,F841", "--output-format=concise")


def test_a_family_that_runs_with_none_of_the_guesses_gets_a_short_error(command, tmp_path):
    """transformers' DBRX needs keys that its config class does not declare."""
    ran = command("new", "port", "--from", "dbrx", "--dir", tmp_path)
    assert ran.status == 2 and "leave out --from" in ran.err and not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [name for name in text_decoders() if name != "dbrx"])
def test_every_family_gets_a_package(model_type, new):
    found = archzoo.architectures()
    others = [n for n, a in found.items() if model_type not in (a.model_type, *a.model_types)]
    made = new(model_type, others)
    architecture = made.architecture
    config = testing.blueprint(architecture, architecture.examples[0]).config
    for example in architecture.examples:
        try:
            config = testing.parse(architecture, example)
        except archzoo.ArchzooError:
            assert "TODO: RopeSpec has no" in made.source or "cannot be built" in made.out
        parsed = library.parse(full_config(architecture, example))
        model = library.uninitialised(library.causal_class(parsed), parsed, MAX_PARAMETERS)
        names = {name for old in (True, False) for name in library.saved(model, old)}
        known = listed(architecture, config)
        assert sorted(name for name in names if not known.fullmatch(name)) == []
    assert architecture.names[0] == type(model).__name__

    fields, spellings = architecture.config.model_fields, testing.spellings(architecture)
    by_key = {key: name for name, keys in spellings.items() for key in keys}
    for field in dataclasses.fields(parsed):
        if field.name in by_key and field.name not in ("architectures", "layer_types"):
            assert json.dumps(fields[by_key[field.name]].default) == json.dumps(field.default)
    for alias, key in parsed.attribute_map.items():
        assert key not in by_key or by_key.get(alias) == by_key[key]

    ruff(made.folder, "check", "--select=B,C4,E,F,I,PIE,RET,RUF,SIM,UP,W")
    ruff(made.folder, "format", "--diff")


def failures(results, architecture, *checks):
    found = list(results(replace(architecture, plugin="port"), *checks))
    assert any(result.status != "skipped" for result in found)
    return [f"{r.check}: {r.case}" for r in found if r.status == "failed"]


@pytest.mark.slow
def test_a_port_builds_as_a_wheel_that_registers_it(new, tmp_path):
    made = new("helium", ["llama"])
    wheel = wheel_of(made.folder, tmp_path)
    assert zipfile.Path(wheel, "archzoo_port/model.py").read_text() == made.source
    [entry] = metadata_of(wheel).entry_points.select(group="archzoo")
    assert [found.model_type for found in entry.load().archzoo_architectures()] == ["helium"]


@pytest.mark.sample("helium")
@pytest.mark.parametrize("model_type", ["helium", "ernie4_5"])
def test_tensor_names_make_no_match(model_type, new, results):
    made = new(model_type, ["llama", "gemma", "gpt2"])
    assert "No installed family has the logits" in made.out
    assert "llama, with interleaved RoPE" in made.out and "TODO" not in made.source
    assert failures(results, made.architecture, "prefill", "weights") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "installed", "same"),
    [
        ("sarvam_mla", ["deepseek_v3", "mixtral"], True),
        ("gpt-sw3", ["gpt2"], True),
        ("granitemoeshared", ["granitemoe", "llama"], False),  # only once a size is no longer 0
        ("cwm", ["smollm3"], False),  # only from the fourth block on
        ("seed_oss", ["internlm3"], False),  # only when one bias is switched alone
    ],
)
def test_a_match_goes_by_the_numbers(model_type, installed, same, new):
    assert (f"already matches: {installed[0]}." in new(model_type, installed).out) == same


@pytest.mark.slow
def test_an_unfinished_port_says_so_and_fails_the_check(new, results):
    made = new("apertus", ["qwen3", "llama"])
    readme = " ".join((made.folder / "README.md").read_text().split())
    for text in made.out, readme:
        assert "starts from qwen3 and does not give" in text
        assert "hidden_act" in text and "mlp.act_fn.alpha_p" in text
    assert "TODO" in made.source and failures(results, made.architecture, "prefill")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "near", "far"),
    [("jetmoe", "mixtral", "persimmon"), ("dots3_note_text", "deepseek_v3", "hy_v3")],
)
def test_the_start_has_the_same_kinds_of_layers(model_type, near, far, new):
    assert f"starts from {near}" in new(model_type, [near, far]).out


@pytest.mark.slow
def test_a_language_model_that_only_a_wrapper_has(new):
    """Its fused MLP holds up before gate, as only the names that transformers gives them show."""
    made = new("molmo2", ["qwen3"])
    assert made.architecture.model_type == "molmo2_text" and '"mlp.{up,gate}"' in made.source
    assert made.architecture.names == ("Molmo2ForCausalLM", "Molmo2ForConditionalGeneration")


@pytest.mark.slow
def test_a_layer_with_a_kernel_is_imported_and_its_plugin_required(new):
    made = new("axk2", ["deepseek_v32", "deepseek_v3"])
    assert "from archzoo_deepseek.indexer import LightningIndexer" in made.source
    assert '"archzoo-deepseek"]' in (made.folder / "pyproject.toml").read_text()


@pytest.mark.slow
def test_w1_is_the_gate(new):
    source = new("mistral_large4", ["deepseek_v3"]).source
    assert '"mlp.{gate,up}": ["experts.{e}.{w1,w3}"' in source


@pytest.mark.slow
def test_a_key_for_training_counts_if_it_moves_the_logits(new):
    assert "initializer_range" in new("dory", ["llama"]).architecture.config.model_fields


@pytest.mark.slow
def test_the_examples_switch_the_options(new):
    first, *others = new("stablelm", ["llama"]).architecture.examples
    switched = {key for example in others for key in example if key not in first}
    assert switched >= {"use_qkv_bias", "qk_layernorm", "use_parallel_residual"}


@pytest.mark.slow
def test_tensors_that_only_a_null_size_brings_are_listed(new):
    assert "q" in re.search(r'"attn\.\{([\w,]*kv_b[\w,]*)', new("youtu", ["deepseek_v3"]).source)[
        1
    ].split(",")


@pytest.mark.slow
def test_both_layouts_load_and_unused_published_tensors_are_skipped(new, results):
    made = new("glm4_moe", ["deepseek_v3", "glm4_moe"])
    assert "'glm' has glm4_moe already" in made.out
    found = list(results(made.architecture, "weights"))
    assert {result.status for result in found} == {"passed"}
    assert any("as transformers holds it" in result.case for result in found)
    assert "*model.layers.46*" in made.architecture.weights.ignore


@pytest.mark.slow
@pytest.mark.parametrize("installed", ["llama", "internlm3"])
def test_a_wrapper_gives_its_language_model_and_loads(installed, new, results):
    made = new("llava", [installed])
    assert made.architecture.model_type == "llama" and "is multimodal" in made.out
    assert failures(results, made.architecture, "wrapper") == []
    assert failures(results, made.architecture, "prefill") == []


@pytest.mark.slow
def test_a_wrapper_leaves_an_installed_family_its_checkpoints(new, registered, checkpoint):
    registered(new("llava", ["llama"]).architecture)
    with archzoo.load(checkpoint(), "cpu") as model:
        assert model.architecture.plugin == "llama"


@pytest.mark.slow
def test_each_bias_follows_its_own_switch(new):
    source = new("hy_v3", ["deepseek_v3", "glm4_moe"]).source
    assert re.findall(r"GatedMLP\(.*bias=c\.(\w+)", source) == ["mlp_bias"] * 2


@pytest.mark.slow
def test_a_default_rope_scaling_is_written(new, results):
    made = new("cwm", ["mistral"])
    assert testing.parse(made.architecture, {}).rope.kind == "llama3"
    failed = failures(results, made.architecture, "defaults", "spellings")
    assert "The default of layer_types" in made.out
    assert failed and [case for case in failed if "rope" in case or "spellings" in case] == []


@pytest.mark.slow
def test_a_key_of_the_rope_table_is_a_field_and_is_left_to_do(new):
    made = new("ministral3", ["mistral"])
    assert testing.parse(made.architecture, {}).llama_4_scaling_beta == 0.1
    assert "does not yet: rope_parameters.llama_4_scaling_beta\n" in made.out
    assert "modeling_ministral3.py" in made.out and "mlp_bias" not in made.out


@pytest.mark.slow
def test_the_old_rope_keys_reach_only_the_tables_that_they_do_in_transformers(new):
    old = {"rope_theta": 123.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    config = testing.parse(new("olmo3", ["llama"]).architecture, old)
    assert (config.rope.theta, config.rope.kind) == (123, "linear")
    assert (config.sliding_rope.theta, config.sliding_rope.kind) == (500_000, "default")


@pytest.mark.slow
def test_partial_rope_is_allowed_where_the_reference_has_it(new):
    architecture = new("minimax_m2", ["olmoe"]).architecture
    assert testing.parse(architecture, {"partial_rotary_factor": 0.5}).rope.partial == 0.5


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("Helium", "the closest: helium"),
        ("", "has no model_type"),
        ("vit", "no causal language model"),
        ("clip", "no causal language model"),
        ("bert", "is an encoder"),
        ("vision-text-dual-encoder", "is an encoder"),
    ],
)
def test_a_bad_model_type_writes_nothing(model_type, message, command, tmp_path):
    ran = command("new", "port", "--from", model_type, "--dir", tmp_path)
    assert ran.status == 2 and message in ran.err and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("pattern", "glob"),
    [
        (r"^mtp\.", "mtp.*"),
        (r"model\.layers\.61.*", "*model.layers.61*"),
        (r"h\.\d+\.attn\.bias$", "*h.*.attn.bias"),
        (r"layers\.(46|92)", None),
    ],
)
def test_patterns_of_ignored_tensors(pattern, glob):
    assert family._glob(pattern) == glob


def test_most_installed_families_can_be_started_from():
    found = list(archzoo.architectures().values())
    packages = frozenset(item.entry_class.__module__.partition(".")[0] for item in found)
    entangled = []
    for item in found:
        try:
            assert excerpt.ENTRY in excerpt.Excerpt(item, packages, ()).definitions[-1]
        except excerpt.Entangled:
            entangled.append(item.model_type)
    assert len(entangled) < len(found) / 10, entangled
