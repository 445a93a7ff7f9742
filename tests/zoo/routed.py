"""The published config keys of DeepSeek-V3 and GLM-4.5, at tiny sizes."""

from zoo import kit

ROUTED = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_group": 3,
    "n_routed_experts": 9,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 3,
    "num_nextn_predict_layers": 1,
    "routed_scaling_factor": 2.5,
    "topk_group": 2,
}
GLM = kit.SIZES | ROUTED | {"head_dim": 24, "partial_rotary_factor": 0.5, "use_qk_norm": True}
DEEPSEEK = (kit.SIZES | ROUTED) | {
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    "ep_size": 1,
    "kv_lora_rank": 32,
    "max_position_embeddings": 640,
    "moe_layer_freq": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "rms_norm_eps": 0.01,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 16,
        "type": "yarn",
    },
    "rope_theta": 100,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "v_head_dim": 20,
}
