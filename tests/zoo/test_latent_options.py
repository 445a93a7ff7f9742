"""MLA's window, sinks, query scale, gate and unrotated keys, against an edited DeepSeek-V3."""

from dataclasses import replace

import pytest
import torch
import transformers

import archzoo
from archzoo import layers
from archzoo_deepseek.decoder import weight_map
from archzoo_deepseek.deepseek_v3 import DEEPSEEK_V3, DeepseekV3Config
from tensor_ranks import Threads, everywhere
from zoo import kit
from zoo.routed import DEEPSEEK

WINDOW, HEADS, VALUE = 7, 4, 20
KEYS = DEEPSEEK | {"rope_scaling": None, "first_k_dense_replace": 2}
SIZES = {"q_rank": 40, "kv_rank": 32, "plain_dim": 12, "value_dim": VALUE}


class Gated(layers.LatentAttention):
    def __init__(self, columns, **options):
        super().__init__(64, HEADS, **SIZES | {"rotary_dim": 8, "rotary": None} | options)
        self.gate = layers.ColumnLinear(64, columns, act="sigmoid")

    def forward(self, x):
        return super().forward(x, gate=self.gate(x))


class Config(DeepseekV3Config):
    def attention(self, i):
        if i == 0:
            return Gated(HEADS, window=WINDOW, sinks=True)
        rotary = layers.Rotary(self.rope.model_copy(update={"interleaved": True}))
        return Gated(HEADS * VALUE, rotary=rotary, query_scale=lambda at: 1 + at / 20)


def weights(c):
    names = {"attn": "self_attn", "attn.{q_a,q_b,kv_b,o,gate}": "self_attn.{}_proj"}
    names |= {"attn.kv_a": "self_attn.kv_a_proj_with_mqa"}
    return weight_map(c, names | {"attn.{q,kv}_norm": "self_attn.{}_a_layernorm"})


def attend(module, q, k, v, mask, scaling, **_):
    at = torch.arange(q.shape[2])
    scores, distance = q @ k.mT * scaling, at[:, None] - at
    if module.layer_idx == 0:
        scores = scores.masked_fill((distance < 0) | (distance >= WINDOW), -torch.inf).exp()
        mixed = scores / (scores.sum(-1, keepdim=True) + module.sinks.exp()[:, None, None])
    else:
        mixed = (scores * (1 + at / 20)[:, None]).masked_fill(distance < 0, -torch.inf).softmax(-1)
    return (mixed @ v).transpose(1, 2) * module.gates, None


def gate_and_unrotate(module, args, kwargs):
    x = kwargs["hidden_states"]
    module.gates = module.gate_proj(x).sigmoid().unflatten(-1, (HEADS, -1))
    if module.layer_idx == 0:
        cos, sin = kwargs["position_embeddings"]
        kwargs["position_embeddings"] = torch.ones_like(cos), torch.zeros_like(sin)
    return args, kwargs


def test_every_option_in_prefill_and_decode_and_under_tp(tmp_path):
    transformers.AttentionInterface.register("with_options", attend)
    reference = kit.build("deepseek_v3", **KEYS)
    reference.config._attn_implementation = "with_options"
    reference.model.layers[0].self_attn.sinks = torch.nn.Parameter(torch.empty(HEADS))
    for block, columns in zip(reference.model.layers, (HEADS, HEADS * VALUE), strict=True):
        block.self_attn.gate_proj = torch.nn.Linear(64, columns, bias=False)
        block.self_attn.register_forward_pre_hook(gate_and_unrotate, with_kwargs=True)
    kit.write(
        tmp_path, {"model_type": "deepseek_v3"} | KEYS, kit.randomized(reference).state_dict()
    )
    expected = kit.forward(reference, kit.ids())

    def work(model):
        return model.logits([kit.ids()])[0], kit.decoded(model, (kit.ids(), 20))[0]

    plugin = replace(DEEPSEEK_V3, config=Config, weights=weights)
    with kit.load(tmp_path, plugin=plugin, max_batch_tokens=16) as model:
        alone = work(model)
    for prefill, decode in alone, everywhere(Threads(), 2, tmp_path, work, plugin=plugin):
        kit.assert_close(prefill, expected)
        kit.assert_close(decode, expected[19:-1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": 0}, "window must be positive"),
        ({"rotary_dim": 0, "rotary": layers.Rotary(layers.RopeSpec())}, "rotary_dim is 0"),
    ],
)
def test_refused(options, cause):
    with pytest.raises(archzoo.ArchzooError, match=cause):
        Gated(HEADS, **options)


def test_a_gate_of_another_width_is_refused(tmp_path):
    class Wrong(DeepseekV3Config):
        def attention(self, i):
            return Gated(HEADS + 1)

    kit.write(tmp_path, {"model_type": "deepseek_v3"} | KEYS)
    plugin = replace(DEEPSEEK_V3, config=Wrong, weights=weights)
    with pytest.raises(archzoo.ArchzooError, match="gate must be a Stream of width 4 or 80, not 5"):
        kit.load(tmp_path, plugin=plugin, random_weights=True).logits([kit.ids()])
