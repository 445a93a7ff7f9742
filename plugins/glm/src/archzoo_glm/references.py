"""ChatGLM 2, 3 and 4 as a twin in transformers' `glm`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin, Unsupported


def chatglm(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    heads, size = config["num_attention_heads"], config.get("kv_channels", 128)
    grouped, biased = config.get("multi_query_attention", False), config.get("add_qkv_bias", False)
    kv_heads = config.get("multi_query_group_num", 1) if grouped else heads
    twin = {
        "model_type": "glm",
        "vocab_size": config["padded_vocab_size"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["ffn_hidden_size"],
        "num_hidden_layers": config["num_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "attention_bias": biased,
        "rms_norm_eps": config.get("layernorm_epsilon", 1e-5),
        "rope_parameters": _rotary(config) | {"partial_rotary_factor": 0.5},
        "pad_token_id": None,
    }
    found = {
        "model.embed_tokens.weight": tensors["transformer.embedding.word_embeddings.weight"],
        "model.norm.weight": tensors["transformer.encoder.final_layernorm.weight"],
        "lm_head.weight": tensors["transformer.output_layer.weight"],
    }
    renamed = {
        "input_layernorm": "input_layernorm",
        "post_attention_layernorm": "post_attention_layernorm",
        "self_attn.o_proj": "self_attention.dense",
        "mlp.gate_up_proj": "mlp.dense_h_to_4h",
        "mlp.down_proj": "mlp.dense_4h_to_h",
    }
    for i in range(config["num_layers"]):
        new, old = f"model.layers.{i}", f"transformer.encoder.layers.{i}"
        for ours, theirs in renamed.items():
            found[f"{new}.{ours}.weight"] = tensors[f"{old}.{theirs}.weight"]
        for kind in ("weight", "bias") if biased else ("weight",):
            packed = tensors[f"{old}.self_attention.query_key_value.{kind}"]
            if grouped:
                parts = packed.split([heads * size, kv_heads * size, kv_heads * size])
            else:  # q, k and v are interleaved, head by head
                parts = packed.unflatten(0, (heads, 3, size)).transpose(0, 1).flatten(1, 2).unbind()
            for part, rows in zip("qkv", parts, strict=True):
                found[f"{new}.self_attn.{part}_proj.{kind}"] = rows
    return Twin(twin, found)


def _rotary(config: Mapping[str, Any]) -> dict[str, Any]:
    ratio, scales = config.get("rope_ratio", 1), config.get("rope_ratio_scales")
    name = config.get("_name_or_path", "").lower().rpartition("/")[2]
    if scales == "positions" or (scales is None and "chatglm2" in name):
        return {"rope_type": "linear", "rope_theta": 10000.0, "factor": float(ratio)}
    later = "chatglm3" in name or "glm-4" in name or config["padded_vocab_size"] >= 151552
    if ratio != 1 and scales != "base" and not later:
        raise Unsupported("the config does not say which meaning its rope_ratio has")
    return {"rope_type": "default", "rope_theta": 10000.0 * ratio}
