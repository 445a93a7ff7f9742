"""Every family takes a live transformers model's weights, and is batch-invariant on request."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from archzoo import BadRequest, Unsupported, testing
from archzoo.checkpoint.source import Source
from archzoo.loader.blueprint import Blueprint
from zoo import kit
from zoo.test_native import PUBLISHED, build


@pytest.mark.parametrize("model_type", PUBLISHED)
@pytest.mark.sample(*kit.REPRESENTATIVES, "dory", "zamba2", "olmo_hybrid")
def test_update_weights_from_a_state_dict_and_get_weight(tmp_path, model_type):
    reference = build(model_type)
    reference.save_pretrained(tmp_path)
    model = kit.load(tmp_path, random_weights=True, deterministic=True)
    model.update_weights(reference.state_dict())
    [alone] = model.logits([kit.ids(19)])
    kit.assert_close(alone, kit.forward(reference, kit.ids(19)))
    model._engine.scheduler.max_batch_tokens = 6
    batched = model.logits([kit.ids(5, seed=1), kit.ids(19)])[1]
    torch.testing.assert_close(batched, alone, rtol=0, atol=0)
    plan = Blueprint.read(Source(tmp_path), None)
    mapped = {binding.name for ways in testing.rules(plan) for way in ways for binding in way}
    stored = load_file(tmp_path / "model.safetensors")
    # The rest are ignored by the weight map, or changed by it in a way that is not undone.
    names = (stored.keys() & mapped) - testing.transformed(plan)
    assert names
    model = kit.load(tmp_path)  # which of several layouts it gives, only the checkpoint says
    for update in {}, reference.state_dict():
        model.update_weights(update)
        for name in sorted(names):
            assert torch.equal(model.get_weight(name), stored[name]), name


def test_the_names_of_a_tied_weight_must_agree_and_take_no_adapter(tmp_path):
    reference = build("zamba")
    reference.save_pretrained(tmp_path / "base")
    model, tensors = kit.load(tmp_path / "base"), reference.state_dict()
    first, second, *_ = (name for name in tensors if name.endswith("self_attn.o_proj.weight"))
    model.update_weights(iter(tensors.items()))
    model.update_weights({second: 2 * tensors[first]})
    with pytest.raises(BadRequest, match=f"{first} and {second} are tied, but they differ"):
        model.update_weights(tensors | {second: 3 * tensors[first]})
    assert torch.equal(model.get_weight(first), 2 * tensors[first])

    settings = LoraConfig(r=4, target_modules=[first.removesuffix(".weight")])
    get_peft_model(reference, settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(Unsupported, match="one block's use of a tied weight"):
        model.set_adapter(tmp_path / "adapter")
