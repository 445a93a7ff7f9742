"""More families for test_native.py: a class, and its own spelling of keys at tiny sizes."""

from zoo.kit import SIZES

PLAIN = SIZES | {"rope_theta": 100.0, "max_position_embeddings": 64}
HEADS = PLAIN | {"head_dim": 16}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7}
TOP = {"moe_intermediate_size": 24, "num_experts_per_tok": 3}
EXPERTS = TOP | {"num_experts": 6}
ROUTED = TOP | {"n_routed_experts": 6, "n_shared_experts": 2}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 40}
LATENT = PLAIN | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
YARN = {
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0}
TYPED = (
    SIZES
    | WINDOWS
    | {
        "head_dim": 16,
        "rope_parameters": {
            "sliding_attention": ROPE,
            "full_attention": ROPE | {"rope_theta": 900.0},
        },
    }
)
UNROTATED = {"rope_parameters": {"sliding_attention": ROPE, "full_attention": None}}
GRANITE = PLAIN | {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 12.0,
    "logits_scaling": 1.5,
    "residual_multiplier": 0.22,
}
GRANITE_MOE = GRANITE | {"num_local_experts": 5, "shared_intermediate_size": 40}
SHORT = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 64, "vocab_size": 97}
BARE = {"vocab_size": 97, "hidden_size": 64, "num_hidden_layers": 2}
OLD = BARE | {"num_attention_heads": 4}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "high_freq_factor": 4.0,
    "low_freq_factor": 1.0,
    "original_max_position_embeddings": 32,
}
ALPHA = {
    "rope_scaling": {
        "type": "dynamic",
        "alpha": 1000.0,
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "use_qk_norm": True,
    "use_cla": False,
}
MAMBA2 = PLAIN | {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}
SARVAM = (
    HEADS
    | EXPERTS
    | {
        "num_shared_experts": 2,
        "score_function": "sigmoid",
        "use_bias": False,
        "use_qkv_bias": False,
    }
)
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 96}
INDEXED = {"index_topk": 9, "index_n_heads": 24, "index_head_dim": 16}  # few heads tie at zero
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}

KEYS = {
    "afmoe": (
        "AfmoeForCausalLM",
        HEADS
        | EXPERTS
        | WINDOWS
        | {"mup_enabled": True, "route_norm": True, "route_scale": 2.826, "score_func": "sigmoid"},
    ),
    "apertus": ("ApertusForCausalLM", PLAIN | {"rope_scaling": LLAMA3}),
    "apertus1p5_text": ("Apertus1p5TextForCausalLM", PLAIN | {"rope_scaling": LLAMA3}),
    "arcee": ("ArceeForCausalLM", HEADS),
    "aria_text": ("AriaTextForCausalLM", PLAIN | {"moe_num_experts": 5, "moe_topk": 3}),
    "axk1": ("AXK1ForCausalLM", LATENT | ROUTED | {"n_group": 3, "topk_group": 2}),
    "axk2": (
        "AXK2ForCausalLM",
        LATENT | ROUTED | INDEXED | {"rope_scaling": YARN | {"type": "yarn"}},
    ),
    "bamba": ("BambaForCausalLM", MAMBA2 | {"attn_layer_indices": [1]}),
    "beam": (
        "BeamForCausalLM",
        TYPED
        | UNROTATED
        | EXPERTS
        | {"n_group": 3, "topk_group": 2, "mlp_layer_types": ["dense", "sparse"]},
    ),
    "biogpt": ("BioGptForCausalLM", OLD | {"intermediate_size": 96}),
    "bitnet": ("BitNetForCausalLM", PLAIN),
    "bloom": (
        "BloomForCausalLM",
        {"vocab_size": 97, "n_embed": 96, "n_layer": 2, "num_attention_heads": 6},
    ),
    "codegen": ("CodeGenForCausalLM", SHORT | {"rotary_dim": 8}),
    "cohere2_moe": (
        "Cohere2MoeForCausalLM",
        HEADS | WINDOWS | {"expert_selection_fn": "sigmoid", "num_shared_experts": 2},
    ),
    "cohere_compass_text": ("CohereCompassForCausalLM", TYPED | UNROTATED),
    "ctrl": ("CTRLLMHeadModel", SHORT | {"dff": 96}),
    "cwm": ("CwmForCausalLM", HEADS | WINDOWS | IDS | {"rope_scaling": LLAMA3}),
    "deepseek_v2": (
        "DeepseekV2ForCausalLM",
        LATENT
        | ROUTED
        | {
            "rope_scaling": YARN | {"type": "yarn"},
            "first_k_dense_replace": 1,
            "scoring_func": "softmax",
            "topk_method": "group_limited_greedy",
            "n_group": 3,
            "topk_group": 2,
        },
    ),
    "diffllama": ("DiffLlamaForCausalLM", PLAIN | {"head_dim": 8}),
    "doge": (
        "DogeForCausalLM",
        PLAIN | {"keep_window_size": 64, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "dory": (
        "DoryForCausalLM",
        TYPED
        | {
            "num_hidden_layers": 8,
            "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2,
            "n_input_layers": 2,
            "n_recurrent_layers": 4,
            "n_output_layers": 2,
            "n_recurrent_loops": 3,
            "initializer_range": 0.7,
            "ngpt_alpha_init": 0.3,
        },
    ),
    "dots1": (
        "Dots1ForCausalLM",
        PLAIN | ROUTED | {"sliding_window": None, "norm_topk_prob": True},
    ),
    "dots3_note_text": (
        "Dots3NoteForCausalLM",
        LATENT
        | ROUTED
        | INDEXED
        | {
            "num_hidden_layers": 3,
            "moe_shared_expert_intermediate_size": 40,
            "sliding_window_size": 7,
            "swa_num_attention_heads": 2,
            "swa_num_key_value_heads": 2,
            "swa_q_lora_rank": 16,
            "swa_kv_lora_rank": 40,
            "swa_head_dim": 28,
            "swa_qk_nope_head_dim": 24,
            "swa_v_head_dim": 12,
            "swa_rope_theta": 30.0,
        },
    ),
    "ergo": (
        "ErgoForCausalLM",
        PLAIN
        | EXPERTS
        | {
            "first_dense_intermediate_size": 96,
            "shared_intermediate_size": 40,
            "local_attention_window": 7,
            "global_attention_every_n_layers": 2,
        },
    ),
    "ernie4_5": ("Ernie4_5ForCausalLM", HEADS),
    "ernie4_5_moe": (
        "Ernie4_5_MoeForCausalLM",
        PLAIN | {"moe_intermediate_size": 24, "moe_k": 3, "moe_num_experts": 6},
    ),
    "exaone_moe": (
        "ExaoneMoEForCausalLM",
        HEADS | EXPERTS | WINDOWS | {"sliding_window_pattern": "LG"},
    ),
    "falcon": (
        "FalconForCausalLM",
        OLD | {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    ),
    "falcon_h1": (
        "FalconH1ForCausalLM",
        MAMBA2
        | {
            "mamba_d_ssm": 128,
            "key_multiplier": 0.39,
            "mlp_multipliers": [0.88, 0.59],
            "ssm_multipliers": [0.35, 0.25, 0.35, 0.5, 0.35],
        },
    ),
    "falcon_mamba": ("FalconMambaForCausalLM", BARE | {"expand": 16, "intermediate_size": 128}),
    "flex_olmo": ("FlexOlmoForCausalLM", PLAIN),
    "flint": ("FlintForCausalLM", HEADS | SHARED | WINDOWS | {"mlp_only_layers": [0]}),
    "gemma3n_text": (
        "Gemma3nForCausalLM",
        HEADS
        | WINDOWS
        | {"intermediate_size": [96, 96], "activation_sparsity_pattern": [0.95, 0.0]}
        | {"vocab_size_per_layer_input": 90, "hidden_size_per_layer_input": 16}
        | {"laurel_rank": 16, "num_kv_shared_layers": 0, "rope_local_base_freq": 50.0},
    ),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        {
            "vocab_size": 97,
            "hidden_size": 64,
            "num_layers": 2,
            "num_heads": 8,
            "window_size": 7,
            "attention_types": [[["global", "local"], 1]],
        },
    ),
    "gpt_neox_japanese": (
        "GPTNeoXJapaneseForCausalLM",
        OLD | {"rotary_emb_base": 100, "rotary_pct": 1.0},
    ),
    "granite_swa": ("GraniteSWAForCausalLM", GRANITE | WINDOWS),
    "granitemoe_swa": ("GraniteMoeSWAForCausalLM", GRANITE_MOE | WINDOWS),
    "granitemoeshared": ("GraniteMoeSharedForCausalLM", GRANITE_MOE),
    "helium": ("HeliumForCausalLM", HEADS),
    "hunyuan_v1_dense": ("HunYuanDenseV1ForCausalLM", HEADS | ALPHA),
    "hunyuan_v1_moe": (
        "HunYuanMoEV1ForCausalLM",
        HEADS | ALPHA | {"num_experts": 5, "moe_topk": [3, 3]},
    ),
    "hyperclovax": ("HyperCLOVAXForCausalLM", GRANITE),
    "jais2": ("Jais2ForCausalLM", PLAIN),
    "jamba": (
        "JambaForCausalLM",
        SIZES
        | {
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 4,
            "use_mamba_kernels": False,
        },
    ),
    "jetmoe": (
        "JetMoeForCausalLM",
        BARE
        | {
            "intermediate_size": 40,
            "num_key_value_heads": 2,
            "kv_channels": 16,
            "rms_norm_eps": 1e-5,
        },
    ),
    "kolibri1": ("Kolibri1ForCausalLM", HEADS | SHARED | WINDOWS),
    "kolibri1_1": (
        "Kolibri1_1ForCausalLM",
        HEADS
        | SHARED
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", *["indexed_attention"] * 3],
            "sliding_window": 7,
            "index_layers": [1, 3],
            "kv_source_layers": [0, 1, 2, 1],
            "mlp_only_intermediate_size": 80,
            "index_topk": 4,
            "index_pool_size": 16,
            "index_compression": 4,
            "index_num_heads": 2,
            "index_num_local_tokens": 3,
            "index_num_sink_tokens": 1,
        },
    ),
    "laguna": ("LagunaForCausalLM", TYPED | SHARED | {"num_attention_heads_per_layer": [6, 4]}),
    "lara_mini": (
        "LaraMiniForCausalLM",
        HEADS
        | SHARED
        | {"sliding_window": 7, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
    "lfm2_moe": (
        "Lfm2MoeForCausalLM",
        PLAIN | EXPERTS | {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    ),
    "lfm3": ("Lfm3ForCausalLM", TYPED | {"layer_types": ["conv", "sliding_attention"]}),
    "llama4_text": (
        "Llama4ForCausalLM",
        HEADS
        | {
            "intermediate_size_mlp": 40,
            "interleave_moe_layer_step": 2,
            "num_local_experts": 4,
            "attention_chunk_size": 7,
            "floor_scale": 7,
            "no_rope_layers": [1, 0],
        },
    ),
    "longcat_flash": (
        "LongcatFlashForCausalLM",
        {k: v for k, v in LATENT.items() if k not in ("intermediate_size", "num_hidden_layers")}
        | {
            "num_layers": 1,
            "head_dim": 8,
            "ffn_hidden_size": 96,
            "expert_ffn_hidden_size": 24,
            "n_routed_experts": 6,
            "zero_expert_num": 3,
            "moe_topk": 3,
        },
    ),
    "mamba": ("MambaForCausalLM", BARE | {"expand": 2, "intermediate_size": 96}),
    "mamba2": (
        "Mamba2ForCausalLM",
        BARE | {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 16},
    ),
    "mellum": ("MellumForCausalLM", TYPED | EXPERTS),
    "minicpm3": ("MiniCPM3ForCausalLM", LATENT | {"dim_model_base": 32}),
    "minicpm5_moe": ("MiniCPM5MoEForCausalLM", HEADS | ROUTED),
    "minimax": (
        "MiniMaxForCausalLM",
        HEADS
        | {
            "full_attn_alpha_factor": 3.5565588200778455,
            "layer_types": ["linear_attention", "linear_attention", "full_attention"],
            "linear_attn_alpha_factor": 3.5565588200778455,
            "mlp_alpha_factor": 3.5565588200778455,
            "num_hidden_layers": 3,
            "num_local_experts": 5,
            "postnorm": True,
            "shared_intermediate_size": 0,
            "shared_moe_mode": "sigmoid",
        },
    ),
    "modernbert-decoder": (
        "ModernBertDecoderForCausalLM",
        OLD
        | IDS
        | {
            "intermediate_size": 96,
            "local_attention": 14,
            "global_rope_theta": 900.0,
            "local_rope_theta": 100.0,
        },
    ),
    "mpt": (
        "MPTForCausalLM",
        {
            "vocab_size": 97,
            "d_model": 96,
            "n_heads": 6,
            "n_layers": 2,
            "attn_config": {"alibi": True, "alibi_bias_max": 8, "clip_qkv": 2.0},
        },
    ),
    "nanochat": ("NanoChatForCausalLM", PLAIN),
    "nemotron": ("NemotronForCausalLM", PLAIN | {"partial_rotary_factor": 0.5}),
    "olmo": ("OlmoForCausalLM", PLAIN | {"clip_qkv": 2.0}),
    "olmo_hybrid": (
        "OlmoHybridForCausalLM",
        SIZES
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_allow_neg_eigval": True,
            "linear_key_head_dim": 12,
            "linear_value_head_dim": 24,
            "rope_parameters": {"rope_theta": None},
        },
    ),
    "openai-gpt": ("OpenAIGPTLMHeadModel", SHORT | {"afn": "gelu"}),
    "opt": ("OPTForCausalLM", OLD | {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    "param2moe": ("Param2MoEForCausalLM", SARVAM),
    "persimmon": ("PersimmonForCausalLM", OLD | {"intermediate_size": 96, "rope_theta": 100.0}),
    "phi": ("PhiForCausalLM", PLAIN | {"num_key_value_heads": None, "partial_rotary_factor": 0.4}),
    "phi4_multimodal": (
        "Phi4MultimodalForCausalLM",
        PLAIN
        | {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 48,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.5] * 6,
                "long_factor": [3.0] * 6,
            },
            "vision_config": TOWER | {"num_hidden_layers": 1, "image_size": 28, "crop_size": 28},
            "audio_config": TOWER
            | {
                "num_blocks": 1,
                "nemo_conv_channels": 16,
                "ext_pw_out_channel": 16,
                "depthwise_separable_out_channel": 16,
            },
        },
    ),
    "recurrent_gemma": (
        "RecurrentGemmaForCausalLM",
        PLAIN | {"num_hidden_layers": 3, "attention_window_size": 7, "num_key_value_heads": 1},
    ),
    "rwkv": ("RwkvForCausalLM", BARE | {"context_length": 64}),
    "sarvam_mla": (
        "SarvamMLAForCausalLM",
        LATENT
        | EXPERTS
        | {"head_dim": 24, "q_head_dim": 20, "rope_scaling": YARN | {"type": "deepseek_yarn"}},
    ),
    "sarvam_moe": ("SarvamMoEForCausalLM", SARVAM),
    "seed_oss": ("SeedOssForCausalLM", HEADS | {"rope_scaling": {"rope_type": "default"}}),
    "solar_open": ("SolarOpenForCausalLM", HEADS | ROUTED | {"first_k_dense_replace": 0}),
    "stablelm": ("StableLmForCausalLM", PLAIN | {"use_qkv_bias": True}),
    "starcoder2": (
        "Starcoder2ForCausalLM",
        PLAIN | {"sliding_window": 7, "mlp_type": "default", "norm_type": "layer_norm"},
    ),
    "vaultgemma": ("VaultGemmaForCausalLM", HEADS | WINDOWS),
    "xglm": (
        "XGLMForCausalLM",
        {"vocab_size": 97, "d_model": 64, "ffn_dim": 96, "num_layers": 2, "attention_heads": 4},
    ),
    "xlstm": (
        "xLSTMForCausalLM",
        BARE | {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "num_heads": 2},
    ),
    "youtu": ("YoutuForCausalLM", LATENT),
    "zamba": (
        "ZambaForCausalLM",
        SIZES | {"attn_layer_offset": 0, "hidden_size": 32, "num_hidden_layers": 4},
    ),
    "zamba2": (
        "Zamba2ForCausalLM",
        OLD
        | {
            "adapter_rank": 8,
            "hidden_size": 32,
            "layers_block_type": ["mamba", "hybrid", "hybrid", "hybrid"],
            "mamba_d_state": 16,
            "mamba_ngroups": 2,
            "num_hidden_layers": 4,
            "num_mem_blocks": 2,
            "rope_theta": 100.0,
            "use_mem_rope": True,
            "use_shared_attention_adapter": True,
        },
    ),
    "zaya": (
        "ZayaForCausalLM",
        SIZES | {"head_dim": 16, "moe_intermediate_size": 32, "router_hidden_size": 32},
    ),
}

MUSE = HEADS | {"num_hidden_layers": 5, "sliding_window": 7, "qk_scale_factor": 1.2}
WRAPPED = {
    "glm5_next_text": (
        "glm5_next",
        SIZES
        | ROUTED
        | INDEXED
        | {
            "num_hidden_layers": 4,
            "num_key_value_heads": 4,
            "q_lora_rank": 24,
            "kv_lora_rank": 16,
            "qk_nope_head_dim": 12,
            "v_head_dim": 20,
            "index_kpool": 3,
            "swiglu_limit": 1.0,
            "linear_attn_config": {"num_heads": 2, "head_dim": 16, "gate_lower_bound": None},
        },
    ),
    "mistral_large4_text": (
        "mistral_large4",
        LATENT
        | ROUTED
        | INDEXED
        | {
            "num_hidden_layers": 4,
            "no_rope_layer_interval": 2,
            "kv_source_layers": [0, 1, 0, 1],
            "index_topk_pattern": "FFSF",
        },
    ),
    "molmo2_text": (
        "molmo2",
        HEADS | {"additional_vocab_size": 5, "qkv_bias": True, "layer_norm_eps": 1e-3},
    ),
    "molmo3_text": ("molmo3", HEADS),
    "muse_glimmer_text": ("muse_glimmer", MUSE),
    "muse_spark_text": ("muse_spark", MUSE | TOP | {"num_local_experts": 6, "moe_hidden_size": 40}),
    "step3p5": (
        "step3p7",
        BARE
        | {
            "intermediate_size": 96,
            "head_dim": 16,
            "num_attention_heads": 4,
            "num_attention_groups": 2,
            "attention_other_setting": {"num_attention_heads": 6},
            "num_nextn_predict_layers": 1,
            "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
            "sliding_window": 7,
            "rope_theta": [900.0, 100.0, 100.0],
            "partial_rotary_factors": [0.5, 1.0, 1.0],
            "rope_scaling": LLAMA3,
            "moe_layers_enum": "1",
            "moe_num_experts": 6,
            "moe_top_k": 3,
            "moe_intermediate_size": 24,
            "share_expert_dim": 40,
            "moe_router_scaling_factor": 3.0,
            "swiglu_limits": [0, 1, 0],
            "swiglu_limits_shared": [0, 2, 0],
        },
    ),
}
"""Language models that transformers has only inside a wrapper: that wrapper, and the keys."""
