"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "unpadded_vocab_size": 90,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["hybrid_sliding", "hybrid"],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 16,
    "sliding_window_size": 8,
    "d_rel": 4,
    "rel_extent": 12,
    "log_scaling_n_floor": 6,
    "log_scaling_alpha": 0.3,
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "route_scale": 1.5,
}

MTP = {"num_mtp_layers": 1, "chain_hidden_post_norm": True, "mtp_local_layer_ids": [0]}
INKLING = [TINY | MTP | {"intermediate_size": 96, "mlp_layer_types": ["dense", "sparse"]}]
INKLING2 = [
    TINY
    | {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 2,
        "qk_l2_clip_threshold": 4.0,
        "rel_l2_clip_threshold": 1.0,
        "mlp_gate_softcap": 1.5,
        "mlp_up_softcap": 2.0,
        "final_logit_softcapping": 4.0,
    }
]
INKLING2_LOOP = [
    INKLING2[0]
    | {
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 1,
        # In 16 bits, one other choice of experts would move the rest of a sequence by 30%, on
        # either side. The router does choose in Inkling 2's example, and in the check `keys`.
        "num_experts_per_tok": 6,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "loop_num_passes": 2,
        "loop_gate_rank": 12,
    }
]
