"""Async calls on a GPU: the engine thread captures graphs while worker threads prepare calls."""

import asyncio

import pytest
import torch

import archzoo
import tiny_models
from engine_watch import assert_idle
from tiny_models import logits_of, tokens

pytestmark = pytest.mark.gpu
CONFIG = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def test_streams_scores_and_cancelled_calls_share_the_gpu(tmp_path):
    reference = tiny_models.save(tmp_path, tiny_models.byte_level(), **CONFIG)

    async def client(seed):
        await asyncio.sleep(0.002 * seed)
        prompt = tokens(5 + 2 * seed, seed)
        left = asyncio.create_task(model.agenerate([prompt], 150))
        new = [t async for d in model.astream(prompt, 40, ignore_eos=True) for t in d.token_ids]
        left.cancel()
        await asyncio.wait([left])
        [scores] = await model.ascore([prompt + new], len(prompt))
        return prompt, new, scores.logprobs.cpu()

    async def main():
        return await asyncio.gather(*map(client, range(32)))

    with archzoo.load(tmp_path, "cuda", "float32", cache_tokens=16384) as model:
        answers = asyncio.run(main())
        assert_idle(model)
    for prompt, new, logprobs in answers:
        rows = logits_of(reference, prompt + new)[len(prompt) - 1 : -1].log_softmax(-1)
        chosen = rows[range(40), new]
        torch.testing.assert_close(chosen, rows.amax(-1), atol=1e-3, rtol=0)
        torch.testing.assert_close(logprobs, chosen, atol=1e-3, rtol=0)
