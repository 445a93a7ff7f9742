"""The error for a checkpoint that no installed architecture claims."""

import runpy
from pathlib import Path

import pytest

import archzoo
from archzoo.registry.catalog import Catalog

ROOT = Path(__file__).parents[3]


def error(model_type, name=None, without=(), plugin=None, failures=None, **more):
    found = [item for item in archzoo.architectures().values() if item.plugin not in without]
    raw = {"model_type": model_type, "architectures": [name] if name else [], **more}
    with pytest.raises(archzoo.Unsupported, match="no architecture matches") as caught:
        Catalog(found, failures or {})._choose(raw, plugin, ["my model"])
    assert len(str(caught.value)) < 400
    return str(caught.value)


def test_the_index_of_plugins_is_current():
    script = runpy.run_path(str(ROOT / "scripts/plugin_index.py"))
    assert script["INDEX"].read_text() == script["index"](), "run `python scripts/plugin_index.py`"


def test_every_shipped_architecture_leads_to_its_plugin():
    for item in archzoo.architectures().values():
        if (ROOT / "plugins" / item.plugin).is_dir():
            message = error(item.model_type, item.names[0], without=[item.plugin])
            assert f"archzoo-{item.plugin}, which is not installed" in message
            assert f"`pip install ./plugins/{item.plugin}`" in message


def test_the_plugins_that_it_needs_are_installed_with_it():
    assert "`pip install ./plugins/llama ./plugins/moe`" in error("olmoe", without=["llama", "moe"])


def test_a_class_name_alone_finds_the_plugin():
    assert "archzoo-gemma" in error(None, "Gemma2ForCausalLM", without=["gemma"])


def test_a_plugin_that_is_broken_or_not_chosen_is_not_called_missing():
    broken = error("gemma2", without=["gemma"], failures={"gemma": ImportError("no such module")})
    assert "pip install" not in broken and "no such module" in broken
    other = error("gemma2", plugin="olmo2")
    assert "pip install" not in other and "'olmo2' has only olmo2" in other


def test_a_family_of_transformers_can_be_tested_or_ported():
    message = error("xlnet", "XLNetLMHeadModel")
    assert "has it." in message and "`archzoo new xlnet --from xlnet`" in message
    assert "`archzoo check 'my model' --architecture " in message and "remote" not in message


def test_a_wrapper_is_ported_from_its_language_model():
    message = error("llava", text_config={"model_type": "xlnet"})
    assert "has its language model, xlnet" in message and "--from xlnet`" in message


def test_a_wrapper_leads_to_the_plugin_of_its_language_model():
    for text in {"model_type": "mistral"}, {}:
        assert "archzoo-llama," in error("mistral3", without=["llama"], text_config=text)
    assert "archzoo-qwen," in error("qwen2_vl", without=["qwen"])


def test_no_port_of_an_encoder_is_suggested():
    for message in error("bert", "BertModel"), error("t5", is_encoder_decoder=True):
        assert "only decoder-only" in message and "archzoo new" not in message


def test_any_other_family_is_tested_only_against_its_own_code():
    message = error("otter", "OtterForCausalLM")
    assert "`archzoo new otter`" in message and "archzoo check" not in message
    assert "--trust-remote-code`" in error("otter", auto_map={"AutoModelForCausalLM": "a.B"})


@pytest.mark.parametrize("model_type", ["7b", "a; b", "a" * 50])
def test_a_model_type_that_cannot_name_a_plugin_stays_out_of_the_command(model_type):
    assert "`archzoo new my-model`" in error(model_type)
