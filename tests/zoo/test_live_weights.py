"""Every family takes a live transformers model's weights, and keeps the deterministic promise."""

import pytest
import torch
from safetensors.torch import load_file

from zoo import kit
from zoo.test_native import PUBLISHED, build


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_a_state_dict_goes_in_and_the_checkpoints_tensors_come_out(tmp_path, model_type):
    reference = build(model_type)
    reference.save_pretrained(tmp_path)
    model = kit.load(tmp_path, random_weights=True, deterministic=True)
    model.update_weights(reference.state_dict())
    [alone] = model.logits([kit.ids(19)])
    kit.assert_close(alone, kit.forward(reference, kit.ids(19)))
    model._engine.scheduler.max_batch_tokens = 6
    assert torch.equal(model.logits([kit.ids(5, seed=1), kit.ids(19)])[1], alone)
    for name, stored in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(model.get_weight(name), stored), name
