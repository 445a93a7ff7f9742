"""InternLM2 as a twin in transformers' Llama, and transformers' known faults."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import KnownFault, Twin

Raw = Mapping[str, Any]
Tensors = Mapping[str, Tensor]


def native(config: Raw, tensors: Tensors) -> None:
    """transformers' own class, with `KNOWN_FAULTS`."""


def _with_head_dim(config: Raw) -> dict[str, Any]:
    size = config.get("hidden_size", 4096) // config.get("num_attention_heads", 32)
    return {**config, "head_dim": size}


KNOWN_FAULTS = [
    KnownFault(
        "mistral",
        "with layer_types, it fails unless head_dim is given",
        versions=">=5",
        when=lambda c: "layer_types" in c and not c.get("head_dim"),
        mend=_with_head_dim,
    )
]


def internlm2(config: Raw, tensors: Tensors) -> Twin:
    heads, biased = config["num_attention_heads"], config.get("bias", True)
    groups, size = config.get("num_key_value_heads") or heads, config["hidden_size"] // heads
    twin = {
        "model.embed_tokens.weight": tensors["model.tok_embeddings.weight"],
        "model.norm.weight": tensors["model.norm.weight"],
    }
    if not config.get("tie_word_embeddings", False):
        twin["lm_head.weight"] = tensors["output.weight"]
    renamed = {
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }
    for i in range(config["num_hidden_layers"]):
        layer = f"model.layers.{i}"
        for new, old in renamed.items():
            twin[f"{layer}.{new}.weight"] = tensors[f"{layer}.{old}.weight"]
        for kind in ("weight", "bias") if biased else ("weight",):
            # A group holds its query heads, then its key head, then its value head.
            packed = tensors[f"{layer}.attention.wqkv.{kind}"].unflatten(0, (groups, -1, size))
            twin[f"{layer}.self_attn.q_proj.{kind}"] = packed[:, :-2].flatten(0, 2)
            twin[f"{layer}.self_attn.k_proj.{kind}"] = packed[:, -2].flatten(0, 1)
            twin[f"{layer}.self_attn.v_proj.{kind}"] = packed[:, -1].flatten(0, 1)
            twin[f"{layer}.self_attn.o_proj.{kind}"] = tensors[f"{layer}.attention.wo.{kind}"]
    return Twin(_as_llama({**config, "attention_bias": biased}), twin)


def _as_llama(config: Raw) -> dict[str, Any]:
    own = ("architectures", "auto_map", "attn_implementation")
    return {name: value for name, value in config.items() if name not in own} | {
        "model_type": "llama"
    }
