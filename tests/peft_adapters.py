"""LoRA adapters, written by PEFT."""

import copy
import os

import torch
from peft import LoraConfig, get_peft_model

import archzoo
import tiny_models


def train(folder, base, vocab=None, embeddings=False, **options):
    """Save an adapter whose every weight has moved, and return the adapted model."""
    torch.manual_seed(len(str(options)))
    base = copy.deepcopy(base)
    if vocab is not None:
        base.resize_token_embeddings(vocab, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    adapted = get_peft_model(base, LoraConfig(**options))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=embeddings)
    return adapted.eval().requires_grad_(False)


def adapters_of(folder, base, targets="all-linear"):
    """With other ranks and targets."""
    return {
        None: base,
        "a": train(folder / "a", base, target_modules=targets),
        "b": train(folder / "b", base, target_modules=["v_proj", "o_proj"], r=20, use_rslora=True),
    }


def share_a_batch_on_ranks(checkpoint, folder, options):
    """Here, so that the ranks can import it."""
    references = adapters_of(folder / str(os.getpid()), tiny_models.build())
    with archzoo.load(checkpoint, "cpu", cache_tokens=512, **options) as model:
        for name in "ab":
            model.add_adapter(name, references[name])
        sampling = [
            archzoo.Sampling(max_new_tokens=6, ignore_eos=True, logprobs=True, adapter=name)
            for name in references
        ]
        completions = model.generate([list(range(3, 38))] * 3, sampling=sampling)
    for completion, reference in zip(completions, references.values(), strict=True):
        tiny_models.assert_greedy(completion, reference)
    return True
