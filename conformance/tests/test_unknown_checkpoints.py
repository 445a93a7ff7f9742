"""A checkpoint that no plugin claims, run as an installed family."""

import re
import shlex

import pytest

import archzoo


@pytest.fixture
def only_llama(monkeypatch):
    """Whatever else is installed or shipped by now."""
    found = archzoo.architectures()
    catalog = type(found)([found["llama"]], {})
    monkeypatch.setattr("archzoo.loader.blueprint.choose", catalog._choose)
    monkeypatch.setattr("archzoo.registry.unknown.shipped", lambda raw: [])


def test_the_suggested_check_shows_that_tensor_names_prove_nothing(only_llama, checkpoint, command):
    folder = checkpoint("a model", "helium", head_dim=16)
    refused = command("check", folder)
    assert refused.status == 2
    words = shlex.split(re.search(r"`archzoo (check .*?)`", refused.err)[1])
    ran = command(*words, "--json")
    assert ran.status == 1
    assert "HeliumForCausalLM" in ran.json["subjects"][0]["results"][0]["reference"]


def test_a_family_that_is_another_in_all_but_name_passes(checkpoint, command):
    folder = checkpoint(model_type="granitemoeshared", num_local_experts=4)
    assert command("check", folder, "--architecture", "granitemoe").status == 0


def test_the_other_familys_own_reference_is_not_used(checkpoint, command, family, registered):
    registered(family("llama", reference="no_such_module:twin"))
    folder = checkpoint(model_type="helium", head_dim=16)
    ran = command("check", folder, "--plugin", "script", "--architecture", "llama")
    assert ran.status == 1 and "HeliumForCausalLM" in ran.out


def test_one_architecture_at_a_time(checkpoint, command):
    ran = command("check", checkpoint(), "--architecture", "llama,mistral")
    assert ran.status == 2 and "one --architecture" in ran.err
