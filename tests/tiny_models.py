"""Tiny checkpoints and tokenizers, written by transformers' and tokenizers' own classes."""

import json
from contextlib import ExitStack, contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import archzoo

VOCAB = 320
BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIALS = ["<s>", "</s>", "<end>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_theta": 100.0,
    "bos_token_id": BOS,
    "eos_token_id": None,
    "pad_token_id": None,
}


def build(model_type="llama", seed=0, **config):
    """An eager fp32 transformers model, with weights large enough for any fault to show."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = AutoConfig.for_model(model_type, **SIZES | config)
    model = AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.3, generator=generator)
        elif weight.ndim == 1:
            weight.uniform_(0.5, 1.5, generator=generator)
        else:
            gain = 1.3 if "q_proj" in name or "k_proj" in name else 1.0
            weight.normal_(std=gain * weight.shape[-1] ** -0.5, generator=generator)
        weight.copy_(weight.bfloat16())
    return model.eval()


def save(folder, tokenizer=None, **config):
    """Write a checkpoint, and return the model that it holds."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    model = build(**config)
    model.save_pretrained(folder)
    if tokenizer is not None:
        save_tokenizer(folder, tokenizer)
    return model


def byte_level():
    """As GPT-2's, with tokens that hold a character and a half."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(wide, _)] = split.pre_tokenize_str("é日")
    merges = [("h", "e"), ("l", "l"), ("Ġ", "w"), ("he", "ll"), (wide[0], wide[1])]
    merges += [(wide[:2], wide[2])]
    pieces = [*SPECIALS, *sorted(split.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    return _with_bos(tokenizer)


def sentencepiece():
    """As Llama 2's: spaces lead their words, the first is dropped, and bytes are a fallback."""
    merges = [("h", "e"), ("l", "l"), ("▁", "w"), ("▁", "he"), ("▁he", "ll")]
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    return _with_bos(tokenizer)


def _with_bos(tokenizer):
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def save_tokenizer(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(path, drop=(), **changes):
    held = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in held.items() if k not in drop} | changes))


@contextmanager
def editing_weights(folder):
    """The stored tensors as a dict, which is written back afterwards."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    path.unlink()
    save_file(tensors, path)


def tokens(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(len(SPECIALS), VOCAB, (length,), generator=generator).tolist()


def logits_of(reference, ids):
    return reference(torch.tensor([ids])).logits[0]


def assert_logits_match(model, reference, ids=None):
    ids = tokens(20) if ids is None else ids
    torch.testing.assert_close(model.logits([ids])[0], logits_of(reference, ids), atol=1e-4, rtol=0)


def assert_greedy(completion, reference):
    """Each new token is the reference's best, to rounding, and has its log-probability."""
    prompt, new = completion.prompt_token_ids, torch.tensor(completion.token_ids)
    rows = logits_of(reference, prompt + completion.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
    chosen = rows.gather(1, new[:, None])[:, 0]
    torch.testing.assert_close(chosen, rows.amax(-1), atol=1e-4, rtol=0)
    if completion.logprobs is not None:
        torch.testing.assert_close(torch.tensor(completion.logprobs), chosen, atol=1e-4, rtol=0)


def refused(source, *words, **options):
    with pytest.raises(archzoo.ArchzooError) as caught:
        archzoo.load(source, **{"device": "cpu"} | options)
    for word in words:
        assert word in str(caught.value)


def saying(script):
    """A logits processor that makes a model say these tokens, in one request."""
    remaining = iter(script)
    return lambda ids, logits: torch.full_like(logits, -1e9).index_fill(
        1, torch.tensor([next(remaining)]), 0
    )


def install(site, name, source, group="archzoo", target=""):
    """Put a one-module distribution with one entry point into a folder on the path."""
    module = f"fake_{name}"
    (site / f"{module}.py").write_text(source)
    info = site / f"{module}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}{target}\n")


def close(ours, theirs):
    torch.testing.assert_close(ours.cpu(), theirs, atol=1e-4, rtol=0)


def streams_of(reference, ids):
    """[blocks + 1, tokens, hidden]: what enters each block of a Llama, and its final norm."""
    seen = []
    with ExitStack() as hooks:
        for module in *reference.model.layers, reference.model.norm:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x: seen.append(x[0])))
        logits_of(reference, ids)
    return torch.cat(seen)
