"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

from archzoo_deepseek.examples import INDEXED, TINY, YARN

AXK1 = [
    TINY | {"num_key_value_heads": 4},
    TINY
    | {
        "num_key_value_heads": 4,
        "mlp_layer_types": ["sparse", "dense"],
        "rope_interleave": False,
        "attention_bias": True,
    },
]
AXK2 = [
    INDEXED | {"gated_norm_rank": 12, "max_position_embeddings": 64, "rope_scaling": YARN},
    INDEXED
    | {
        "n_group": None,
        "topk_group": None,
        "mlp_layer_types": ["sparse", "dense"],
        "attention_bias": True,
    },
]
