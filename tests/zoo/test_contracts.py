"""Core's contracts for plugins, tested apart from any one family."""

from dataclasses import replace

import pytest
import torch

import archzoo
from archzoo.layers import Attention, RopeSpec, Rotary
from archzoo_llama.llama import LLAMA, LlamaConfig
from zoo import kit
from zoo.kit import SIZES


def with_rotaries(make):
    class Config(LlamaConfig):
        def attention(self, i):
            return Attention(64, 4, kv_heads=2, rotary=make(i))

    return replace(LLAMA, config=Config)


def test_one_rotary_can_serve_every_layer(tmp_path):
    reference = kit.build("llama", **SIZES | {"num_hidden_layers": 40})
    reference.save_pretrained(tmp_path)
    rotary = Rotary(RopeSpec())
    with kit.load(tmp_path, plugin=with_rotaries(lambda i: rotary)) as model:
        kit.assert_close(model.logits([kit.ids(8)])[0], kit.forward(reference, kit.ids(8)))


def test_rotaries_that_differ_only_in_a_buffer_do_not_share_a_cos_sin_cache(tmp_path):
    class Slowed(Rotary):
        def __init__(self, speed):
            super().__init__(RopeSpec())
            self.register_buffer("speed", torch.tensor(speed))

        def frequencies(self, positions, prompt_lengths):
            return self.base * self.speed

    reference = kit.build("smollm3", **SIZES, rope_theta=1e4, no_rope_layers=[1, 0])
    reference.save_pretrained(tmp_path)
    with kit.load(tmp_path, plugin=with_rotaries(lambda i: Slowed(1.0 - i))) as model:
        kit.assert_close(model.logits([kit.ids()])[0], kit.forward(reference, kit.ids()))


@pytest.mark.parametrize(
    "body, head",
    [
        ("", "lm_head."),
        ("model.model.", "lm_head."),
        ("model.model.", "model.lm_head."),
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.", "lm_head."),
        ("module.language_model._orig_mod.", "module.lm_head."),
    ],
)
def test_tensor_names_under_a_wrappers_prefix(tmp_path, body, head):
    reference = kit.build("llama", **SIZES)
    tensors = reference.model.state_dict(prefix=body) | reference.lm_head.state_dict(prefix=head)
    kit.write(tmp_path, reference.config.to_dict(), tensors)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


def test_one_weight_under_two_prefixes_is_refused(tmp_path):
    reference = kit.build("llama", **SIZES)
    tensors = reference.state_dict() | {"language_model.norm.weight": torch.ones(64)}
    with pytest.raises(archzoo.ArchzooError, match="one weight twice"):
        kit.load(kit.write(tmp_path, reference.config.to_dict(), tensors))
