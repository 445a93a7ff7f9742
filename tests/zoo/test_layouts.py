"""Published layouts that transformers reads, but does not write as they were published."""

import re

import pytest
import torch
from safetensors.torch import load_file

from zoo import kit, published
from zoo.test_wrappers import build, tensors_of, text_logits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")]


def test_dory_with_two_layers_for_a_block(tmp_path):
    def in_pairs(found):
        index, part = int(found[1]), found[2]
        name = {"lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}.get(part, "mixer")
        return f"layers.{2 * index + (part in ('mlp', 'lambda_2'))}.{name}"

    reference = kit.build("dory", **published.KEYS["dory"][1])
    reference.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    tensors = {re.sub(r"layers\.(\d+)\.(\w+)", in_pairs, name): t for name, t in saved.items()}
    kit.write(tmp_path, reference.config.to_dict(), tensors)
    again = type(reference).from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(again[name], t) for name, t in reference.state_dict().items())
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


def test_molmo_with_a_few_new_rows_of_the_embedding_apart(tmp_path):
    model, raw = build(*published.WRAPPED["molmo2_text"])
    tensors, table = tensors_of(model, as_saved=True), model.get_input_embeddings().weight
    for name, rows in zip(("embedding", "new_embedding"), table.split([97, 5]), strict=True):
        tensors[f"model.transformer.wte.{name}"] = rows
    kit.assert_gives(kit.write(tmp_path, raw, tensors), text_logits(model))
