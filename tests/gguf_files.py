"""GGUF files written by the `gguf` package, laid out as llama.cpp's converter does."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType

ARCHES = {"mixtral": "llama", "gemma3_text": "gemma3"}


def write(
    path, model, kind=lambda name: Kind.F32, extra=lambda writer: None, fuse=False, **options
):
    """Write a transformers model, and round its weights to what the file then holds."""
    c = model.config
    arch = ARCHES.get(c.model_type, c.model_type.replace("_", ""))
    writer = gguf.GGUFWriter(path, arch, **options)
    head_dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    _describe(writer, model, head_dim)
    extra(writer)
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names = gguf.get_tensor_name_map(code, c.num_hidden_layers)
    tensors = {}
    for name, weight in _weights(model):
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        order = torch.arange(len(weight))
        if arch == "llama" and re.search("[qk]_proj", name):
            order = order.view(-1, 2, head_dim // 2).mT.flatten()
        offset = arch.startswith("gemma") and name.endswith("norm.weight")
        plain = weight.ndim == 1 or "gate_inp" in stored
        chosen = Kind.F32 if plain else kind(stored)
        data = _quantize((weight[order] + offset).squeeze().numpy(), chosen)
        values = torch.tensor(gguf.dequantize(data, chosen)).view_as(weight)
        weight[order] = values - float(offset)
        tensors[stored] = data, chosen
    for name, (data, chosen) in (_fused(tensors) if fuse else tensors).items():
        writer.add_tensor(name, data, raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _fused(tensors):
    """As the converter's --fuse-qkv and --fuse-gate-up-exps do."""
    for name in list(tensors):
        for first, parts, fused, axis in (
            ("attn_q.", ("attn_q.", "attn_k.", "attn_v."), "attn_qkv.", 0),
            ("gate_exps", ("gate_exps", "up_exps"), "gate_up_exps", 1),
        ):
            if first in name:
                data, kinds = zip(
                    *(tensors.pop(name.replace(first, p)) for p in parts), strict=True
                )
                tensors[name.replace(first, fused)] = np.concatenate(data, axis), kinds[0]
    return tensors


def _weights(model):
    for name, weight in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.data.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), weight.data


def _quantize(values, kind):
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:  # the package cannot make K types: draw blocks with small values
        size = gguf.GGML_QUANT_SIZES[kind][1]
        blocks = np.random.default_rng(0).integers(0, 256, (values.size // 256, size), np.uint8)
        at = slice(-2, None) if kind == Kind.Q6_K else slice(0, 4)
        blocks[:, at].view(np.float16)[:] = 1e-4 if kind == Kind.Q4_K else 4e-5
        return blocks.reshape(len(values), -1)


def _describe(writer, model, head_dim):
    c = model.config
    writer.add_vocab_size(c.vocab_size)
    writer.add_block_count(c.num_hidden_layers)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    rope = c.rope_parameters.get("full_attention", c.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        if length := rope.get("original_max_position_embeddings"):
            writer.add_rope_scaling_orig_ctx_len(length)
    if hasattr(c, "num_experts_per_tok"):
        writer.add_expert_count(getattr(c, "num_local_experts", None) or c.num_experts)
        writer.add_expert_used_count(c.num_experts_per_tok)
    if c.model_type in ("gemma2", "gemma3_text"):
        writer.add_sliding_window(c.sliding_window)
    if c.model_type == "gemma2":
        writer.add_attn_logit_softcapping(c.attn_logit_softcapping)
        writer.add_final_logit_softcapping(c.final_logit_softcapping)


def add_byte_level(writer, tokenizer, pre, bos, eos, template=None):
    """From a `tokenizers` tokenizer."""
    tokens = [tokenizer.id_to_token(i) for i in range(tokenizer.get_vocab_size())]
    added = tokenizer.get_added_tokens_decoder()
    kinds = {
        i: TokenType.CONTROL if t.special else TokenType.USER_DEFINED for i, t in added.items()
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(i, TokenType.NORMAL) for i in range(len(tokens))])
    writer.add_token_merges(
        [" ".join(m) for m in json.loads(tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(bos)
    writer.add_eos_token_id(eos)
    writer.add_add_bos_token(tokenizer.encode("").ids == [bos])
    if template:
        writer.add_chat_template(template)


def add_sentencepiece(writer, processor, space_prefix):
    ids = range(processor.vocab_size())
    tests = {
        TokenType.UNKNOWN: processor.is_unknown,
        TokenType.CONTROL: processor.is_control,
        TokenType.BYTE: processor.is_byte,
        TokenType.NORMAL: lambda i: True,
    }
    writer.add_tokenizer_model("llama")
    writer.add_token_list([processor.id_to_piece(i) for i in ids])
    writer.add_token_scores([processor.get_score(i) for i in ids])
    writer.add_token_types([next(kind for kind, test in tests.items() if test(i)) for i in ids])
    writer.add_bos_token_id(processor.bos_id())
    writer.add_eos_token_id(processor.eos_id())
    writer.add_add_space_prefix(space_prefix)
