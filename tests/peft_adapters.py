"""LoRA adapters, written by PEFT."""

import copy

import torch
from peft import LoraConfig, get_peft_model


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
