"""Each family's config and tensor names, from llama.cpp's to transformers'."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gguf import dequantize

from archzoo import BadCheckpoint, Unsupported
from archzoo_gguf.container import Contents, decimal

ROPE_DIVISORS = "rope_freqs.weight"
_REQUIRED = object()
_PATTERN = "attention.sliding_window_pattern"
_BLOCK = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.{{e}}.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}
_SANDWICH = _BLOCK | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MIXTRAL = _BLOCK | {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{e}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{e}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{e}.w3",
}


class Keys:
    """The metadata under the architecture's prefix."""

    def __init__(self, model: Contents) -> None:
        self.model, self.prefix = model, model.metadata.get("general.architecture")

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.model.metadata.get(f"{self.prefix}.{key}", default)
        if value is _REQUIRED:
            raise BadCheckpoint(f"the GGUF file lacks {self.prefix}.{key}")
        if isinstance(value, list):
            raise Unsupported(f"{self.prefix}.{key} differs by layer, which is not supported")
        return decimal(value)

    def require(self, key: str, value: Any) -> None:
        """Refuses a key that is present with any other value."""
        if (stated := self(key, value)) != value:
            raise Unsupported(f"{self.prefix}.{key} is {stated!r:.80}; only {value} is supported")

    def has(self, tensor: str) -> bool:
        return tensor in self.model.entries

    def shape(self, tensor: str) -> tuple[int, ...]:
        if not self.has(tensor):
            raise BadCheckpoint(f"the GGUF file lacks {tensor}")
        return self.model.entries[tensor].shape

    @property
    def head_dim(self) -> int:
        usual = self("embedding_length") // max(self("attention.head_count"), 1)
        return int(self("attention.key_length", usual))


def _biases(keys: Keys) -> dict[str, Any]:
    return {"attention_bias": keys.has("blk.0.attn_q.bias") or keys.has("blk.0.attn_qkv.bias")}


def _llama(keys: Keys) -> dict[str, Any]:
    return _biases(keys) | {"mlp_bias": keys.has("blk.0.ffn_up.bias")}


def _mixtral(keys: Keys) -> dict[str, Any]:
    return {
        "num_local_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
    }


def _qwen3_moe(keys: Keys) -> dict[str, Any]:
    return {
        "num_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys.shape("blk.0.ffn_down_exps.weight")[-1],
        "norm_topk_prob": True,
    }


def _qwen2_moe(keys: Keys) -> dict[str, Any]:
    shared = keys.shape("blk.0.ffn_down_shexp.weight")[-1]
    return _qwen3_moe(keys) | {"shared_expert_intermediate_size": shared, "norm_topk_prob": False}


def _gemma2(keys: Keys) -> dict[str, Any]:
    keys.require("rope.freq_base_swa", keys("rope.freq_base", 10000.0))
    if (types := _layer_types(keys)) is None:
        keys.require(_PATTERN, 2)
    return _query_scale(keys, layers_of_27b=46) | {
        "layer_types": types,
        "sliding_window": keys("attention.sliding_window", 4096),
        "attn_logit_softcapping": keys("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: Keys) -> dict[str, Any]:
    window = keys("attention.sliding_window", 0)
    types = _layer_types(keys) if window else None
    return _query_scale(keys, layers_of_27b=62) | {
        "layer_types": types,
        "sliding_window": window or keys("context_length"),
        "sliding_window_pattern": keys(_PATTERN, 6) if window and types is None else 1,
        "rope_local_base_freq": keys("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def _layer_types(keys: Keys) -> list[str] | None:
    """The pattern of sliding windows, if it is a flag for each layer rather than a period."""
    flags = keys.model.metadata.get(f"{keys.prefix}.{_PATTERN}")
    if not isinstance(flags, list):
        return None
    return ["sliding_attention" if slides else "full_attention" for slides in flags]


def _query_scale(keys: Keys, layers_of_27b: int) -> dict[str, Any]:
    """The file does not say. Like llama.cpp, this knows the one exception by its depth."""
    if keys("block_count") != layers_of_27b:
        return {"query_pre_attn_scalar": keys.head_dim}
    return {"query_pre_attn_scalar": keys("embedding_length") // keys("attention.head_count")}


class Family(NamedTuple):
    model_type: str
    class_name: str
    own_keys: Callable[[Keys], dict[str, Any]] = lambda keys: {}
    block: Mapping[str, str] = _BLOCK
    interleaved: bool = False
    """The rows of each query and key head are stored in interleaved RoPE pairs."""
    norm_offset: int = 0
    """What has been added to the gains of norms."""


_FAMILIES = {
    "llama": Family("llama", "LlamaForCausalLM", _llama, interleaved=True),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM", _biases),
    "qwen2moe": Family("qwen2_moe", "Qwen2MoeForCausalLM", _qwen2_moe),
    "qwen3moe": Family("qwen3_moe", "Qwen3MoeForCausalLM", _qwen3_moe),
    "gemma": Family("gemma", "GemmaForCausalLM", norm_offset=1),
    "gemma2": Family("gemma2", "Gemma2ForCausalLM", _gemma2, _SANDWICH, norm_offset=1),
    "gemma3": Family("gemma3_text", "Gemma3ForCausalLM", _gemma3, _SANDWICH, norm_offset=1),
}


def family_of(model: Contents) -> Family:
    keys = Keys(model)
    if (kind := model.metadata.get("general.type", "model")) != "model":
        raise Unsupported(f"this GGUF file holds no model: its general.type is {kind!r:.80}")
    if keys.prefix == "llama" and keys("expert_count", 0):
        return Family("mixtral", "MixtralForCausalLM", _mixtral, _MIXTRAL, interleaved=True)
    if not isinstance(keys.prefix, str) or keys.prefix not in _FAMILIES:
        raise Unsupported(
            f"GGUF files of the architecture {keys.prefix!r:.80} are not supported, only those of "
            f"{', '.join(_FAMILIES)}; use the model's safetensors"
        )
    return _FAMILIES[keys.prefix]


def config(model: Contents) -> dict[str, Any]:
    family, keys = family_of(model), Keys(model)
    heads = keys("attention.head_count")
    for key in "rope.dimension_count", "rope.dimension_count_swa", "attention.value_length":
        keys.require(key, keys.head_dim)
    return {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": keys.shape("token_embd.weight")[0],
        "hidden_size": keys("embedding_length"),
        "intermediate_size": keys("feed_forward_length"),
        "num_hidden_layers": keys("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys("attention.head_count_kv", heads),
        "head_dim": keys.head_dim,
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(keys),
        "tie_word_embeddings": not keys.has("output.weight"),
        "is_causal": keys("attention.causal", True),
        "bos_token_id": model.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": model.metadata.get("tokenizer.ggml.eos_token_id"),
    } | family.own_keys(keys)


def _rope_scaling(keys: Keys) -> dict[str, Any] | None:
    factor = keys("rope.scaling.factor", keys("rope.scale_linear", 0)) or 1.0
    kind = keys("rope.scaling.type", "linear")
    if kind != "yarn":
        keys.require("rope.scaling.attn_factor", 1)
    if kind == "none" or (kind == "linear" and factor == 1):
        return _from_divisors(keys) if keys.has(ROPE_DIVISORS) else None
    if keys.has(ROPE_DIVISORS) or kind not in ("linear", "yarn"):
        raise Unsupported(f"this file's {keys.prefix}.rope.scaling ({kind}) is not supported")
    return {"rope_type": kind, "factor": factor} | (_yarn(keys, factor) if kind == "yarn" else {})


def _yarn(keys: Keys, factor: float) -> dict[str, Any]:
    keys.require("rope.scaling.yarn_log_multiplier", 0)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    gain = keys("rope.scaling.yarn_attn_factor", usual)
    # The converter writes `attention_factor` here, or else `attn_factor`, which multiplies the
    # usual gain. A value that cancels that gain can only be the second.
    if math.isclose(gain * usual, 1, rel_tol=1e-4):
        gain = 1.0
    gain *= keys("rope.scaling.attn_factor", 1)
    length = keys("rope.scaling.original_context_length", 0) or keys("context_length")
    found = {
        "original_max_position_embeddings": length,
        "beta_fast": keys("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys("rope.scaling.yarn_truncate", True),
        "attention_factor": gain,
    }
    extrapolation = keys("rope.scaling.yarn_ext_factor", 1)  # negative means unset
    return found | ({"extrapolation_factor": extrapolation} if 0 <= extrapolation != 1 else {})


def _from_divisors(keys: Keys) -> dict[str, Any]:
    """Llama 3's scaling is stored as one divisor for each frequency."""
    entry = keys.model.entries[ROPE_DIVISORS]
    divisors = dequantize(entry.data, entry.kind).ravel()
    factor, low, high, length = float(divisors.max()), 1.0, 4.0, 8192
    frequencies = keys("rope.freq_base", 10000.0) ** -(np.arange(len(divisors)) / len(divisors))
    kept = ((length * frequencies / math.tau - low) / (high - low)).clip(0, 1)
    if factor > 0 and np.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-5):
        return {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low,
            "high_freq_factor": high,
            "original_max_position_embeddings": length,
        }
    # LongRoPE with one table and no gain can state any divisors.
    return {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": keys("context_length"),
    }
