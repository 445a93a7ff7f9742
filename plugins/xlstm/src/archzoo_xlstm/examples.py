"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_heads": 4,
    "ffn_proj_factor": 0.7,
    "ffn_round_up_to_multiple_of": 32,
    "chunk_size": 512,  # without a cache, transformers runs whole chunks only in float32
}
CAPS = {"gate_soft_cap": 2.0, "output_logit_soft_cap": 3.0}
XLSTM = [TINY, TINY | CAPS | {"use_bias": True, "weight_mode": "fused", "eps": 0.1}]
