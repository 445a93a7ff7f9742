from dataclasses import replace
from types import ModuleType

import pytest

import archzoo
from archzoo import ArchzooError, ArchzooWarning
from archzoo.registry import plugin_index, plugins
from archzoo_llama.llama import LLAMA, LlamaForCausalLM
from tiny_models import assert_logits_match, edit_json, install

pytestmark = pytest.mark.usefixtures("site")

PLUGIN = """
from dataclasses import replace
from archzoo import hookimpl
from archzoo_llama.llama import LLAMA, LlamaForCausalLM

class OtterForCausalLM(LlamaForCausalLM): ...

@hookimpl
def archzoo_architectures():
    return {}
"""
OTTER = PLUGIN.format("[replace(LLAMA, entry_class=OtterForCausalLM, model_type='otter')]")


def family(class_name, model_type, **changes):
    entry_class = type(class_name, (LlamaForCausalLM,), {})
    return replace(LLAMA, entry_class=entry_class, model_type=model_type, **changes)


def chosen(folder, model_type, classes, **options):
    edit_json(folder / "config.json", model_type=model_type, architectures=classes)
    return archzoo.load(folder, "cpu", **options).architecture


def test_an_entry_point_brings_a_plugin(site, folder, reference):
    install(site, "otter", OTTER)
    edit_json(folder / "config.json", model_type="otter", architectures=["OtterForCausalLM"])
    model = archzoo.load(folder, "cpu")
    assert model.architecture is archzoo.architectures()["otter"]
    assert model.architecture.plugin == "otter"
    assert_logits_match(model, reference)


def test_the_catalog_is_a_mapping_with_class_names_as_aliases():
    catalog = archzoo.architectures()
    assert catalog["LlamaForCausalLM"] is catalog["llama"] is dict(catalog)["llama"]
    assert "otter" not in catalog and catalog.get("otter") is None
    assert not catalog.failures
    with pytest.raises(ArchzooError, match="'otter'"):
        catalog["otter"]


def module_of(hook):
    module = ModuleType("script")
    module.archzoo_architectures = archzoo.hookimpl(hook)
    return module


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: [a], lambda a: module_of(lambda: [a])])
def test_a_script_registers_and_unregisters(folder, reference, wrap):
    archzoo.register(wrap(family("OtterForCausalLM", "otter")))
    assert chosen(folder, "otter", ["OtterForCausalLM"]).plugin == "script"
    model = archzoo.load(folder, "cpu")
    archzoo.unregister()
    assert "otter" not in archzoo.architectures()
    assert_logits_match(model, reference)
    with pytest.raises(ArchzooError, match="no plugin is named 'script'"):
        archzoo.unregister()


def test_registering_again_replaces_a_class_and_keeps_the_rest():
    archzoo.register([family("OtterForCausalLM", "otter"), family("SealForCausalLM", "seal")])
    archzoo.register(edited := family("OtterForCausalLM", "otter"))
    assert archzoo.architectures()["otter"].entry_class is edited.entry_class
    assert "seal" in archzoo.architectures()


@pytest.mark.parametrize(
    "bad",
    [None, "llama", LlamaForCausalLM, [1], module_of(lambda: 1 / 0), module_of(lambda what: [])],
    ids=["none", "name", "class", "list", "raises", "signature"],
)
def test_a_refused_registration_changes_nothing(bad):
    archzoo.register(family("OtterForCausalLM", "otter"))
    with pytest.raises(ArchzooError, match="cannot register the plugin 'script'"):
        archzoo.register(bad)
    assert "otter" in archzoo.architectures()


def test_a_script_can_stand_in_for_a_plugin_that_failed(site, folder):
    install(site, "otter", "import not_installed")
    archzoo.register(family("OtterForCausalLM", "otter"), "otter")
    assert chosen(folder, "otter", None, plugin="otter").plugin == "otter"
    assert not archzoo.architectures().failures


def test_a_family_saved_under_llamas_class_goes_by_its_model_type(folder):
    archzoo.register(family("OtterForCausalLM", "otter", class_names=["LlamaForCausalLM"]))
    assert chosen(folder, "otter", ["LlamaForCausalLM"]).model_type == "otter"
    assert chosen(folder, "llama", ["LlamaForCausalLM"]).model_type == "llama"
    assert chosen(folder, None, ["LlamaForCausalLM"]).model_type == "llama"
    with pytest.raises(ArchzooError, match="no architecture matches model_type 'seal'"):
        chosen(folder, "seal", ["LlamaForCausalLM"])


def test_a_family_that_reuses_a_model_type_goes_by_its_class(folder):
    archzoo.register(family("OtterForCausalLM", "llama"))
    assert chosen(folder, "llama", ["OtterForCausalLM"]).plugin == "script"
    assert chosen(folder, "llama", ["LlamaForCausalLM"]).plugin == "llama"
    assert chosen(folder, "llama", None).plugin == "llama"
    assert archzoo.architectures()["OtterForCausalLM"].plugin == "script"
    archzoo.unregister("llama")
    with pytest.raises(ArchzooError, match="no architecture matches"):
        chosen(folder, "llama", ["LlamaForCausalLM"])


@pytest.mark.filterwarnings("error::archzoo.ArchzooWarning")
@pytest.mark.parametrize("classes", [None, [], ["LLaMAForCausalLM"], ["LlamaModel"]])
def test_absent_and_odd_class_names_fall_back_to_the_model_type(folder, classes):
    assert chosen(folder, "llama", classes).names[0] == "LlamaForCausalLM"


def test_an_unknown_class_of_a_known_model_type_warns(folder):
    with pytest.warns(ArchzooWarning, match="OtterForCausalLM.*running it as LlamaForCausalLM"):
        chosen(folder, "llama", ["OtterForCausalLM"])


def test_an_unknown_class_with_code_of_its_own_is_not_run_as_another(folder):
    code = {"AutoModelForCausalLM": "modeling_otter.OtterForCausalLM"}
    edit_json(folder / "config.json", auto_map=code)
    with pytest.raises(archzoo.Unsupported, match=r"OtterForCausalLM.*auto_map"):
        chosen(folder, "llama", ["OtterForCausalLM"])
    assert chosen(folder, "llama", ["LlamaForCausalLM"]).plugin == "llama"


@pytest.mark.filterwarnings("error::archzoo.ArchzooWarning")
@pytest.mark.parametrize(
    ("model_type", "name", "family"),
    [
        ("llama", "LlamaForCausalLM", "llama"),
        ("gemma3", "Gemma3ForConditionalGeneration", "gemma3_text"),
        ("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
        ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    ],
)
def test_a_class_that_fsdp_renamed_or_that_is_not_stated(model_type, name, family):
    for classes in [f"FSDP{name}"], [], None:
        config = {"model_type": model_type, "architectures": classes}
        assert archzoo.architectures()._choose(config, None).model_type == family


def test_rivals_are_both_named_and_the_user_chooses(site, checkpoint):
    install(site, "rival", PLUGIN.format("[LLAMA]"))
    with pytest.raises(ArchzooError, match=r"'llama'.* and 'rival'.*plugin=NAME"):
        archzoo.load(checkpoint, "cpu")
    for given, name in ("rival", "rival"), ("llama", "llama"), ("archzoo-llama", "llama"):
        assert archzoo.load(checkpoint, "cpu", plugin=given).architecture.plugin == name
    assert {"llama:LlamaForCausalLM", "rival:LlamaForCausalLM"} <= set(archzoo.architectures())
    with pytest.raises(ArchzooError, match=r"no plugin is named 'nobody'.*llama.*rival"):
        archzoo.load(checkpoint, "cpu", plugin="nobody")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "ModuleNotFoundError: No module named 'not_installed'"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("", "needs a function archzoo_architectures"),
        (PLUGIN.format("1 / 0"), "ZeroDivisionError"),
        (PLUGIN.format("LLAMA"), "returns a list of Architecture"),
        (PLUGIN.format("[LlamaForCausalLM]"), "listed <class"),
        (PLUGIN.format("[replace(LLAMA, api_version=99)]"), "needs plugin API 99"),
        (OTTER.replace("def archzoo_architectures", "def archzoo_models"), "archzoo_models"),
    ],
    ids=range(9),
)
def test_a_broken_plugin_shows_its_exception_and_stops_nothing_else(site, folder, source, cause):
    install(site, "broken", source)
    install(site, "otter", OTTER)
    assert list(archzoo.architectures().failures) == ["broken"]
    assert chosen(folder, "llama", None).plugin == "llama"
    assert chosen(folder, "otter", None).plugin == "otter"
    for options in {}, {"plugin": "broken"}:
        with pytest.raises(ArchzooError, match="'broken' failed to load") as caught:
            chosen(folder, "seal", None, **options)
        assert cause in str(caught.value)


def test_an_interrupted_discovery_starts_again(site):
    once = "import os\nif os.environ.pop('INTERRUPT', None): raise KeyboardInterrupt\n"
    install(site, "otter", once + OTTER)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("INTERRUPT", "1")
        archzoo.architectures()
    assert {"llama", "otter"} <= set(archzoo.architectures())


@pytest.mark.parametrize(
    "change",
    [{"entry_class": object}, {"config": dict}, {"weights": {}}, {"model_type": ""}],
    ids=lambda change: next(iter(change)),
)
def test_a_malformed_architecture_names_its_field(change):
    with pytest.raises(ArchzooError, match=next(iter(change))):
        replace(LLAMA, **change)


def imported():
    return {name for name, items in plugins._plugins.provided.items() if items}


def test_loading_imports_only_the_plugin_that_is_needed_and_those_that_may_rival_it(site, folder):
    install(site, "otter", OTTER)
    assert chosen(folder, "llama", ["LlamaForCausalLM"]).plugin == "llama"
    eager = {name for name, entry in plugin_index.entries().items() if entry.eager}
    ours = imported() & plugin_index.entries().keys()
    assert ours - eager == {"llama"} and "otter" in imported()


def test_a_chat_format_is_found_in_a_plugin_that_no_checkpoint_needed():
    markers = plugin_index.entries()["gptoss"].markers[0]
    assert {own.plugin for own in plugins.chat_formats(" ".join(markers))} == {"gptoss"}
    assert "olmo2" not in imported()


def test_a_plugin_that_the_index_describes_wrongly_is_imported(monkeypatch, folder):
    stale = plugin_index.entries()["olmo2"]._replace(checksum=0)
    monkeypatch.setitem(plugin_index.entries(), "olmo2", stale)
    chosen(folder, "llama", None)
    assert "olmo2" in imported()


def test_a_name_that_the_index_lacks_is_still_found(monkeypatch, folder):
    short = plugin_index.entries()["llama"]._replace(model_types=[])
    monkeypatch.setitem(plugin_index.entries(), "llama", short)
    assert chosen(folder, "llama", None).plugin == "llama"


def test_a_class_with_code_of_its_own_that_the_index_lacks_is_found(monkeypatch, site, folder):
    install(site, "otter", PLUGIN.format("[replace(LLAMA, entry_class=OtterForCausalLM)]"))
    stale = plugin_index.entries()["llama"]._replace(model_types=[], classes=[])
    real = plugin_index.describing
    monkeypatch.setattr(
        plugin_index, "describing", lambda name, at: stale if name == "otter" else real(name, at)
    )
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.OtterForCausalLM"})
    assert chosen(folder, "llama", ["OtterForCausalLM"]).plugin == "otter"
