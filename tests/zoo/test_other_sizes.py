"""Published checkpoints that are built otherwise than the rest of their family."""

import pytest
from safetensors.torch import load_file

from zoo import kit
from zoo.published import BARE, OLD, PLAIN, SHORT

RW = {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}
NATIVE = {
    "opt-350m": (
        "opt",
        OLD | {"ffn_dim": 96, "word_embed_proj_dim": 32, "do_layer_norm_before": False},
    ),
    "falcon-rw": ("falcon", BARE | RW | {"num_attention_heads": 16}),
    "falcon-alibi-multi-query": ("falcon", BARE | {"alibi": True, "num_attention_heads": 16}),
    "stablelm-2-12b": ("stablelm", PLAIN | {"qk_layernorm": True, "use_parallel_residual": True}),
}


@pytest.mark.parametrize("name", NATIVE)
def test_against_transformers(tmp_path, name):
    model_type, keys = NATIVE[name]
    reference = kit.build(model_type, **keys)
    reference.save_pretrained(tmp_path)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


def test_opt_350m_is_stored_without_its_prefix_and_head(tmp_path):
    reference = kit.build("opt", **NATIVE["opt-350m"][1])
    reference.save_pretrained(tmp_path)
    tensors = kit.renamed(load_file(tmp_path / "model.safetensors"), {"model.decoder": "decoder"})
    kit.write(tmp_path, reference.config.to_dict(), tensors)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


def test_falcon_rw_past_the_positions_that_bfloat16_holds(tmp_path):
    reference, tokens = kit.build("falcon", **NATIVE["falcon-rw"][1]), kit.ids(300)
    reference.save_pretrained(tmp_path)
    with kit.load(tmp_path, max_length=320) as model:
        kit.assert_close(model.logits([tokens])[0], kit.forward(reference, tokens))


def test_codegen2_has_eight_groups(tmp_path):
    reference = kit.build("codegen", **SHORT | {"n_head": 8, "rotary_dim": 4})
    for block in reference.transformer.h:
        block.attn.mp_num = 8
    reference.save_pretrained(tmp_path)
    kit.write(tmp_path, reference.config.to_dict() | {"head_dim": 128})
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))
