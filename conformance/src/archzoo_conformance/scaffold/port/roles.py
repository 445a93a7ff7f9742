"""What a config key is for, going by the words in its name.

These are guesses. They propose tiny sizes, which transformers then has to accept, and they pair two
families' names for one thing, which shapes and logits then have to bear out.
"""

import re
from typing import NamedTuple


class Role(NamedTuple):
    name: str
    pattern: str
    tiny: int | None = None
    """An integer's value in a tiny model. Widths differ, so that shapes tell tensors apart."""


_ROLES = [
    Role("vocabulary", r"(\w+_)?vocab_size\w*", 97),
    Role("width", r"hidden_size|n_embd|d_model|embedding_dim|word_embed_proj_dim", 64),
    Role("depth", r"(n|num)_(hidden_)?(layer|block)s?", 2),
    Role("length", r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length", 256),
    Role("heads", r"((n|num)_)?(attention_)?heads?", 4),
    Role("KV heads", r"num_(key_value|kv)_heads", 2),
    Role("head size", r"head_dim|kv_channels", 16),
    Role("value size", r"v_head_dim", 16),
    Role("experts per token", r"\w*experts_per_tok\w*|moe_(top)?_?k|top_k_experts", 2),
    Role("shared experts", r"(moe_)?(n|num)_shared_experts", 1),
    Role("experts", r"(moe_)?(n|num)_(local_|routed_)?experts|\w+_expert_num", 8),
    Role("expert groups", r"n_group", 2),
    Role("groups per token", r"topk_group", 1),
    Role("shared width", r"\w*shared_\w*intermediate_size", 80),
    Role("expert width", r"(moe|expert)_\w*(intermediate|ffn)\w*_size", 48),
    Role("MLP width", r"\w*intermediate_size\w*|ffn_(dim|hidden_size)|dff|n_inner", 96),
    Role("dense blocks", r"first_k_dense_replace|num_dense_\w+|moe_layer_start_index", 1),
    Role("window", r"(sliding|attention)_window(_size)?|window_size|local_attention", 8),
    Role("epsilon", r"\w*norm_eps(ilon)?|eps"),
    Role("activation", r"(mlp_)?hidden_act(ivation)?|activation(_function)?|afn"),
    Role("QK norm", r"(use_)?qk_(layer)?norm"),
    Role("attention bias", r"(use_)?(attention|qkv)_bias"),
    Role("MLP bias", r"(use_)?mlp_bias"),
    Role("bias", r"(use_|enable_)?bias"),
    Role("routing scale", r"\w*rout(ed?|er)_scal\w+"),
    Role("normalised routing", r"norm_topk_prob|route_norm"),
    Role("", r"\w*(rope_head|rotary)_dim", 8),
    Role("", r"\w*_heads|\w*_n_heads", 4),
    Role("", r"\w*head_dim|\w*_d_head|\w*state(_size)?", 16),
    Role("", r"kv_\w*rank", 32),
    Role("", r"\w*(period|pattern|interval|every\w*|group_size)|n_?groups|\w+_n_?groups", 2),
    Role("", r"\w*_offset|\w*_layers|\w*_index_start", 1),
    Role("", r"\w*_index_end", 2),
    Role("", r"\w*(topk|budget|chunk_?size|block_size|window_size|_tokens|_floor|floor_scale)", 8),
    Role("", r"\w*rank", 24),
]
_TRAINING = re.compile(
    r"drop|initiali[sz]er|_init_|init_(std|device)|_token_id|use_cache|_loss|loss_|jitter|"
    r"pretraining_tp|output_router_logits|logits_to_keep|summary_|classifier_"
)
_NOT_CAUSAL = re.compile(r"cross_attention|bidirectional|is_decoder|is_causal|prefix_lm")
_SMALL = 8


def role_of(key: str) -> Role:
    name = key.rpartition(".")[2]
    return next((role for role in _ROLES if re.fullmatch(role.pattern, name)), Role("", ""))


def stands_for(key: str, other: str) -> bool:
    """Whether `key` may be another family's name for `other`. One switch may set all biases."""
    ours, theirs = role_of(key).name, role_of(other).name
    return bool(ours) and (ours == theirs or (ours == "bias" and theirs.endswith("bias")))


def shrunk(key: str, value: int) -> int:
    """A count that has no role stays if it is small. Zero and below are switches."""
    role = role_of(key)
    if value <= 0:
        return value
    if role.tiny is None:
        return value if value <= _SMALL else 32
    return role.tiny if role.name else min(value, role.tiny)


def is_not_causal(key: str) -> bool:
    """Whether it would make something else of a causal decoder. A plugin can only refuse it."""
    return _NOT_CAUSAL.search(key) is not None


def is_for_training(key: str) -> bool:
    """Or for other heads, or for generation: nothing that a plugin reads."""
    return _TRAINING.search(key) is not None
