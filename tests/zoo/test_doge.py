"""Doge past `keep_window_size`. The check leaves that out, since its tokens repeat and so tie."""

import pytest
import torch

import archzoo
from zoo import kit

TOKENS = torch.randperm(97, generator=torch.Generator().manual_seed(0))[:60].tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_keys_with_the_highest_biases_are_kept(tmp_path, device):
    reference = kit.build("doge", **kit.SIZES, keep_window_size=9)
    reference.save_pretrained(tmp_path)
    expected = kit.forward(reference, TOKENS)
    with archzoo.load(tmp_path, device, max_length=64, max_batch_tokens=32) as model:
        kit.assert_close(model.logits([TOKENS])[0].cpu(), expected)
        kit.assert_close(kit.decoded(model, (TOKENS, 5))[0].cpu(), expected[4:-1])
