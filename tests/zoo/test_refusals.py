"""A known key with a value that an architecture cannot honour is refused, by name."""

import pytest

import archzoo
from zoo import kit

FIRST_CHATGLM = {"inner_hidden_size": 16384, "position_encoding_2d": True, "vocab_size": 130528}
REFUSED = [
    ("chatglm", FIRST_CHATGLM, "first ChatGLM-6B"),
    ("chatglm", {"rmsnorm": False}, "rmsnorm"),
    ("chatglm", {"post_layer_norm": False}, "post_layer_norm"),
    ("chatglm", {"original_rope": False}, "original_rope"),
    ("chatglm", {"add_bias_linear": True}, "add_bias_linear"),
    ("chatglm", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
    ("chatglm", {"quantization_bit": 4}, "quantization_bit"),
    ("chatglm", {"pre_seq_len": 128}, "pre_seq_len"),
    ("chatglm", {"rope_ratio": 0}, "rope_ratio"),
    ("chatglm", {"rope_ratio": 16, "_name_or_path": "runs/7"}, "rope_ratio_scales"),
    ("qwen", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
    ("qwen", {"seq_length": 1}, "seq_length"),
    ("qwen", {"rotary_pct": 0}, "rotary_pct"),
    ("iquestcoder", {"clip_qkv": 8.0}, "clip_qkv"),
    ("iquestcoder", {"use_sliding_window": True}, "use_sliding_window"),
    ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ("llama", {"rope_scaling": {"type": "su", "factor": 2.0}}, "rope_type='su'"),
    ("llama", {"hidden_act": "xielu"}, "xielu"),
    ("mistral", {"attention_bias": True}, "attention_bias"),
    ("mistral", {"sliding_window": 0}, "sliding window"),
    ("ministral3", {"mlp_bias": True}, "mlp_bias"),
    ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types has 1 entries"),
    ("hy_v3", {"route_norm": False}, "route_norm"),
    ("hy_v3", {"mlp_layer_types": ["moe"] * 80}, "mlp_layer_types"),
    ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
    ("minimax_m2", {"rotary_dim": 0}, "rotary_dim"),
    ("phi3", {"rope_scaling": {"type": "longrope", "short_mscale": 1.2}}, "short_mscale"),
    ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ("qwen2", {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
    ("qwen3", {"layer_types": ["linear_attention"] * 32}, "linear_attention"),
    ("exaone4", {"sliding_window_pattern": "LLX"}, "sliding_window_pattern"),
    ("olmo3", {"sliding_window": None}, "sliding_window"),
    ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gemma2", {"query_pre_attn_scalar": -1}, "query_pre_attn_scalar"),
    ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern"),
    ("gemma3_text", {"text_config": 3}, "text_config"),
    ("gemma3_text", {"text_config": {}, "quantization_config": {"bits": 4}}, "quant_method"),
    ("gemma3_text", {"text_config": {"quantization_config": {"bits": 4}}}, "quant_method"),
    ("cohere2", {"use_qk_norm": True}, "use_qk_norm"),
    ("cohere2", {"sliding_window_pattern": 0}, "sliding_window_pattern"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("granite", {"logits_scaling": 0}, "logits_scaling"),
    ("granitemoe", {"logits_scaling": 0}, "logits_scaling"),
    ("mixtral", {"num_experts_per_tok": 9}, "9 of 8 experts"),
    ("dbrx", {"tie_word_embeddings": True}, "tie_word_embeddings"),
    ("dbrx", {"attn_config": {"rope_theta": -1}}, "attn_config.rope_theta"),
    ("grok-1", {"residual_moe": True}, "residual_moe"),
    ("grok-1", {"router_logit_softcapping": 30.0}, "router_logit_softcapping"),
    ("baichuan", {"tie_word_embeddings": True}, "tie_word_embeddings"),
    ("baichuan", {"position_embedding": "learned"}, "position_embedding"),
    ("phi3small", {"hidden_act": "silu"}, "hidden_act"),
    ("phi3small", {"ff_dim_multiplier": 4}, "ff_dim_multiplier"),
    ("phi3small", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling"),
]


@pytest.mark.parametrize("model_type, keys, cause", REFUSED)
def test_refused(tmp_path, model_type, keys, cause):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{cause}"):
        archzoo.load(kit.write(tmp_path, {"model_type": model_type} | keys))


@pytest.mark.sample(8)
@pytest.mark.parametrize("name", kit.shipped())
def test_no_value_of_any_key_gives_a_traceback(name):
    """Each key in turn is made zero, negative, null or text: the model builds, or is refused."""
    architecture = archzoo.architectures()[name]
    example, refusals = dict(architecture.examples[0]), 0
    for key in sorted({*example, *architecture.config.model_fields}):
        for value in 0, -1, None, "x":
            try:
                config = architecture.config._parse(example | {key: value})
                architecture._build(config)
                architecture._weight_map(config)
            except archzoo.ArchzooError:
                refusals += 1
    assert refusals > len(example)
